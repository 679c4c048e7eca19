"""The real Dockerfile, built by buildah on a debootstrap base and run by podman. No registry is
asked, and the images are kept apart from the machine's own."""

import json
import os
import shutil
import sys

import pytest
from daemon import ROOT
from installed import InstalledDaemon, run_main_job
from roots import call, minimal_debian

BASE = "docker.io/library/debian:12-slim"
IMAGE = "localhost/kvloft"
OPENSHIFT_UID = 1000650000
# As a restricted pod. Without cgroups, podman also runs inside a container.
RUN = ["run", "--rm", "--cgroups=disabled", "--read-only", "--read-only-tmpfs=false"]
RUN += ["--cap-drop=all", "--security-opt=no-new-privileges", "--ulimit=host"]

FIND_PLUGIN = """
import importlib.metadata, kvloft
package = importlib.metadata.distribution("kvloft")
(plugin,) = package.entry_points.select(group="vllm.general_plugins")
print(kvloft.__file__, package.locate_file(""), plugin.value)
"""


def build_options():
    """Lends the build this machine's compiler cache, and its way to PyPI."""
    lent = {
        call("ccache", "--get-config", "cache_dir").strip(): "/root/.cache/ccache",
        "/etc/ssl/certs/ca-certificates.crt": "/usr/local/share/ca-certificates/host.crt:ro",
        "/etc/pip.conf": "/etc/pip.conf:ro",
    }
    return [f"--volume={path}:{inside}" for path, inside in lent.items() if os.path.exists(path)]


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    """The words that call podman, once it has the image."""
    folder = tmp_path_factory.mktemp("containers")
    storage = ["--root", folder / "root", "--runroot", folder / "run"]
    podman = ["podman", *storage, "--cgroup-manager=cgroupfs", "--events-backend=none"]
    buildah = ["buildah", *storage]
    base = call(*buildah, "from", "scratch").strip()
    call(*buildah, "copy", base, minimal_debian().path, "/")
    call(*buildah, "commit", "--rm", base, BASE)
    build = ["build", "--isolation=chroot", "--pull-never", "--format=docker", "-t", IMAGE]
    call(*buildah, *build, *build_options(), ROOT)
    yield podman
    call(*podman, "rm", "--all", "--force", "--volumes")
    shutil.rmtree(folder)


@pytest.mark.parametrize("uid", [10001, OPENSHIFT_UID])
def test_its_daemon_serves_the_connector_that_it_carries(podman, uid):
    user = [] if uid == 10001 else [f"--user={uid}:0", "--passwd=false"]

    def run(daemon, *options):
        volumes = [f"--volume={folder}:{folder}" for folder in (daemon.folder, daemon.memory_path)]
        return [*podman, *RUN, *user, *volumes, "--network=host", *options, IMAGE]

    with InstalledDaemon(run, uid=uid) as daemon:
        try:
            target = daemon.folder / "python"
            call(*run(daemon, "--entrypoint=cp"), "-R", "/usr/local/share/kvloft/python/.", target)
            python = ["env", f"PYTHONPATH={target}", sys.executable]
            found = call(*python, "-c", FIND_PLUGIN).split()
            assert found == [
                f"{target}/kvloft/__init__.py",
                str(target),
                "kvloft._vllm_plugin:register",
            ]
            run_main_job(daemon, python)
        finally:
            daemon.terminate()  # Killing podman would leave the container.


def test_it_serves_with_no_argument_and_no_volume(podman):
    user = [f"--user={OPENSHIFT_UID}:0", "--passwd=false"]
    name = call(*podman, *RUN, *user, "--detach", "--network=none", IMAGE).strip()
    job = """
        timeout 60 sh -c 'until kvloft status >/dev/null; do sleep 0.1; done'
        kvloft-bench generate --conversations 2 --turns 3 --output /dev/shm/trace.jsonl
        kvloft-bench replay --trace /dev/shm/trace.jsonl --json"""
    result = json.loads(call(*podman, "exec", name, "sh", "-ec", job))
    assert result["hit_rate"] > 0
    assert result["wrong_chunks"] == 0
    call(*podman, "healthcheck", "run", name)


def test_it_has_no_python_and_no_compiler(podman):
    find = [
        "/usr",
        "(",
        "-name",
        "python3*",
        "-o",
        "-name",
        "gcc",
        "-o",
        "-name",
        "*torch*.so",
        ")",
    ]
    assert (
        call(*podman, *RUN, "--network=none", "--entrypoint=find", IMAGE, *find, "!", "-type", "d")
        == ""
    )
