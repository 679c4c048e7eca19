"""The real Dockerfile, built by buildah on a debootstrap base. No registry is asked, and the images
are kept apart from the machine's own. A read-only chroot stands in for the container runtime."""

import json
import os
import shutil
import sys

import pytest
from daemon import ROOT
from installed import InstalledDaemon, run_main_job
from roots import Root, call, minimal_debian

BASE = "debian:12-slim"
OPENSHIFT_USER = "1000650000:0"

FIND_PLUGIN = """
import importlib.metadata, kvloft
package = importlib.metadata.distribution("kvloft")
(plugin,) = package.entry_points.select(group="vllm.general_plugins")
print(kvloft.__file__, package.locate_file(""), plugin.value)
"""


class Image:
    def __init__(self, root, config):
        self.root = root
        self.config = config

    def prefix(self, folder, user):
        writable = self.config["Volumes"]
        return [*self.root.prefix(folder, *user.split(":"), writable), "env", *self.config["Env"]]


def build_options():
    """Lends the build this machine's compiler cache, and its way to PyPI."""
    lent = {
        call("ccache", "--get-config", "cache_dir").strip(): "/root/.cache/ccache",
        "/etc/ssl/certs/ca-certificates.crt": "/usr/local/share/ca-certificates/host.crt:ro",
        "/etc/pip.conf": "/etc/pip.conf:ro",
    }
    return [f"--volume={path}:{inside}" for path, inside in lent.items() if os.path.exists(path)]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    buildah = ["buildah", "--root", folder / "storage", "--runroot", folder / "run"]
    base = call(*buildah, "from", "scratch").strip()
    call(*buildah, "copy", base, minimal_debian().path, "/")
    if "LANG" in os.environ:  # It is part of ccache's keys.
        call(*buildah, "config", f"--env=LANG={os.environ['LANG']}", base)
    call(*buildah, "commit", "--rm", base, BASE)
    build = ["build", "--isolation=chroot", "--pull-never", "--format=docker", "--tag=kvloft"]
    print(call(*buildah, *build, *build_options(), ROOT))

    config = json.loads(call(*buildah, "inspect", "--type=image", "kvloft"))["Docker"]["config"]
    container = call(*buildah, "from", "--pull-never", "kvloft").strip()
    try:
        root = Root(call(*buildah, "mount", container).strip()).copy_to(folder / "root")
    finally:
        call(*buildah, "rm", container)
    yield Image(root, config)
    shutil.rmtree(folder)


@pytest.mark.parametrize("user", ["10001:10001", OPENSHIFT_USER])
def test_its_daemon_serves_the_connector_that_it_carries(image, user):
    def program(daemon):
        return [*image.prefix(daemon.folder, user), *image.config["Entrypoint"]]

    with InstalledDaemon(program, uid=int(user.split(":")[0])) as daemon:
        inside, target = image.prefix(daemon.folder, user), daemon.folder / "python"
        assert "Read-only" in call(*inside, "sh", "-c", "! touch /tmp/file 2>&1")
        call(*inside, "cp", "-R", "/usr/local/share/kvloft/python/.", target)
        python = ["env", f"PYTHONPATH={target}", sys.executable]
        assert call(*python, "-c", FIND_PLUGIN).split() == [
            f"{target}/kvloft/__init__.py",
            str(target),
            "kvloft._vllm_plugin:register",
        ]
        run_main_job(daemon, python)


def test_it_serves_with_no_argument_in_docker_s_small_shared_memory(image, tmp_path):
    apart = ["unshare", "--net", "--mount", "--pid", "--fork", "sh", "-ec"]
    apart += ['mount -t tmpfs -o size=64m tmpfs /dev/shm; exec "$@"', "sh"]
    healthy = " ".join(image.config["Healthcheck"]["Test"][1:])
    job = f"""
        "$@" &
        timeout 60 sh -c 'until {healthy} >/dev/null; do sleep 0.1; done'
        kvloft-bench generate --conversations 2 --turns 3 --output /dev/shm/trace.jsonl
        kvloft-bench replay --trace /dev/shm/trace.jsonl --json"""
    command = [*image.config["Entrypoint"], *image.config["Cmd"]]
    inside = image.prefix(tmp_path, OPENSHIFT_USER)
    result = json.loads(call(*apart, *inside, "sh", "-ec", job, "sh", *command))
    assert result["hit_rate"] > 0
    assert result["wrong_chunks"] == 0


def test_it_is_not_root_and_has_no_python_and_no_compiler(image):
    assert image.config["User"] == "10001:10001"
    programs = {path.name for path in image.root.path.glob("usr/**/bin/*")}
    assert {"kvloft", "kvloft-bench", "kvloft-sidecar"} <= programs
    assert not any(name.startswith(("python", "pip", "gcc", "g++")) for name in programs)
