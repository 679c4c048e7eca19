"""What lies beneath the mount point of an `fs` tier never passes for the tier."""

import contextlib
import shlex
import shutil
import subprocess

import pytest
from daemon import Daemon, wait_until

import kvloft
from e2e import oracle
from e2e.oracle import chain
from shared.nodes import Node

KEYS = chain("prompt", 8)
UNSHARE = ("unshare", "--mount", "--map-root-user")


class OnAVolume(Daemon):
    """It has a mount namespace of its own, where `volume` may be mounted at `mount_point`."""

    def __init__(self, scratch):
        self.volume, self.mount_point = scratch / "volume", scratch / "mount-point"
        self.volume.mkdir()
        self.mount_point.mkdir()
        self.mount = ["mount", "--bind", str(self.volume), str(self.mount_point)]
        self.before_start = shlex.join(self.mount)
        if not shutil.which("unshare") or subprocess.run([*UNSHARE, *self.mount]).returncode != 0:
            pytest.skip("this process may not mount in a namespace of its own")
        super().__init__("--tier", f"type=fs,path={self.mount_point}/tier,size=32MiB,poll=20ms")

    def command(self):
        return [*UNSHARE, "sh", "-c", f'{self.before_start} && exec "$@"', "sh", *super().command()]

    def beside(self, *command):
        enter = ["nsenter", f"--target={self.pid}", "--user", "--mount", "--preserve-credentials"]
        subprocess.run([*enter, *command], check=True)


@pytest.mark.parametrize("beneath", ["nothing", "another tier"])
def test_a_lost_mount_is_not_written_beneath_and_fails_a_purge(tmp_path, start_daemon, beneath):
    daemon = OnAVolume(tmp_path)
    if beneath == "another tier":
        other = start_daemon(*daemon.flags)
        with contextlib.closing((node := Node(other)).client):
            node.store(chain("other", 8))
        other.kill()
    before = sorted(daemon.mount_point.rglob("*"))
    with daemon, contextlib.closing((node := Node(daemon)).client):
        node.store(KEYS)
        daemon.beside("umount", "--lazy", daemon.mount_point)
        wait_until(lambda: "another volume" in node.tier()["last_error"], "the loss to show")
        node.store(chain("later", 8))
        with pytest.raises(kvloft.Error, match="another volume"):
            node.client.purge(namespace="other")
        assert sorted(daemon.mount_point.rglob("*")) == before

        daemon.beside(*daemon.mount)
        wait_until(lambda: node.tier()["healthy"], "the tier to be healthy", 60)
        assert node.tier()["chunks"] == len(KEYS)


def test_a_tier_whose_volume_is_missing_at_the_start_opens_once_it_is_mounted(tmp_path):
    daemon = OnAVolume(tmp_path)
    fstab = tmp_path / "fstab"
    fstab.write_text(f"{daemon.volume} {daemon.mount_point} none bind\n")
    daemon.before_start = f"mount --bind {fstab} /etc/fstab"
    with daemon, contextlib.closing((node := Node(daemon)).client):
        assert not node.tier()["healthy"]
        assert "is not mounted" in node.tier()["last_error"]
        assert oracle.put(node.cache, KEYS) == len(KEYS)
        daemon.beside(*daemon.mount)
        wait_until(lambda: node.tier()["healthy"], "the tier to open", 60)
        wait_until(lambda: node.store(KEYS) or node.tier()["chunks"] == len(KEYS), "a write")
    assert list(daemon.volume.rglob("*.pack"))
    assert not list(daemon.mount_point.iterdir())
