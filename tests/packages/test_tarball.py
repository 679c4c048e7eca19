"""The tarball, on a glibc that is older than the build's, and in shells."""

import os
import pty
import select
import shutil
import subprocess

import pytest
from daemon import wait_until
from installed import daemon_in, run_main_job
from roots import call, old_glibc, package

from minio import ACCESS_KEY, MISSING, PROGRAM, SECRET_KEY, Minio

needs_micromamba = pytest.mark.skipif(
    not shutil.which("micromamba"), reason="there is no micromamba to install an old glibc with"
)


def unpack(prefix):
    prefix.mkdir(parents=True)
    call("tar", "-xf", package("*.tar.gz"), "-C", prefix, "--strip-components=1")
    return prefix


@pytest.fixture
def old_root(tmp_path):
    root = old_glibc().copy_to(tmp_path / "root")
    assert "version 2.34" in root.call("/lib64/libc.so.6")
    unpack(root.path / "usr/local")
    return root


@needs_micromamba
def test_it_runs_the_main_job_on_an_older_glibc(old_root):
    with daemon_in(old_root, ["kvloft"], uid=1000) as daemon:
        run_main_job(daemon)
    assert old_root.call("kvloft-bench", "generate")


@needs_micromamba
@pytest.mark.skipif(PROGRAM is None, reason=MISSING)
def test_it_trusts_the_authorities_of_red_hat_and_suse(old_root):
    with Minio(tls=True) as server:
        tier = f"type=s3,url=s3://{server.new_bucket()}/x,endpoint={server.endpoint},size=64MiB"

        def new_daemon():
            daemon = daemon_in(old_root, ["kvloft"], "--tier", tier, disk=None)
            (daemon.folder / ".aws").mkdir()
            (daemon.folder / ".aws/credentials").write_text(
                f"[default]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n"
            )
            return daemon

        for path in ("etc/pki/tls/certs/ca-bundle.crt", "etc/ssl/ca-bundle.pem"):
            (bundle := old_root.path / path).parent.mkdir(parents=True)
            shutil.copy(server.ca_file, bundle)
            with new_daemon() as daemon:
                run_main_job(daemon, tier="s3")
            bundle.unlink()


def test_every_bundled_library_has_its_licence(tmp_path):
    prefix = unpack(tmp_path / "prefix")
    licences = prefix / "share/doc/kvloft/third-party"
    names = [path.stem for path in licences.glob("*.copyright")]
    owned = {os.path.basename(path) for path in call("dpkg-query", "-L", *names).splitlines()}
    bundled = {path.name for path in (prefix / "libexec/kvloft").iterdir()}
    assert "libcrypto.so.3" in bundled
    assert bundled <= owned
    assert all(f"\n{name} " in (licences / "README").read_text() for name in names)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_shell_finds_its_completion_and_completes(tmp_path, shell):
    """Types with tabs at a terminal. The kvloft on PATH only notes its arguments."""
    share = unpack(tmp_path / "prefix") / "share"
    # Or fish would read every manual page in the background.
    (tmp_path / ".local/share/fish/generated_completions").mkdir(parents=True)
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder.yaml").touch()
    (tmp_path / "settings.yaml").touch()
    (tmp_path / "kvloft").write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/typed\n')
    (tmp_path / "kvloft").chmod(0o755)
    command, setup = {
        "bash": (["bash", "--norc"], ". /usr/share/bash-completion/bash_completion"),
        "zsh": (
            ["zsh", "-f"],
            f"fpath+={share}/zsh/site-functions; autoload compinit; compinit -u",
        ),
        "fish": (["fish", "--private"], "true"),
    }[shell]
    env = {
        "HOME": tmp_path,
        "PATH": f"{tmp_path}:/usr/bin",
        "XDG_DATA_DIRS": share,
        "TERM": "xterm",
    }
    keys = "kvloft ser\t--pol\tad\t--config se\t--memory-path fol\tx --che\t"
    if shell != "bash":  # They end a flag that takes a value in their own ways.
        keys = keys.replace("--pol\t", "--policy ")

    ours, theirs = pty.openpty()
    options = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "cwd": tmp_path, "env": env}
    process = subprocess.Popen(["setsid", "--ctty", *command], **options)

    def has_written(name):
        while select.select([ours], [], [], 0)[0]:
            print(os.read(ours, 4096))
        return (tmp_path / name).exists() and (tmp_path / name).read_text()

    try:
        os.write(ours, f"{setup}; echo yes >ready\r".encode())
        wait_until(lambda: has_written("ready"), "the shell")
        os.write(ours, f"{keys}\r".encode())
        typed = wait_until(lambda: has_written("typed"), "the command")
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    assert (
        typed == "serve --policy adaptive --config settings.yaml --memory-path folder/x --check\n"
    )
