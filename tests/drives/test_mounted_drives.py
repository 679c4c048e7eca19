"""Drives that are real file systems on loop devices. `./dev test-drives` runs these as root, in a
mount namespace of their own."""

import contextlib
import fcntl
import os
import shutil
import struct
import subprocess

import pytest
from daemon import BIN_DIR, wait_until

from e2e import oracle
from e2e.oracle import KIB, MIB, chain, connect
from tier_faults import last_tier

CHUNK_BYTES = 64 * KIB
KEYS = chain("stored before the fault", 32)
FS_IOC_SHUTDOWN = 0x8004587D


def run(*command):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout


class Volume:
    """A file system in an image, and the folder of a drive in it."""

    def __init__(self, parent, name, kind="ext4", sector_bytes=512):
        self.image, self.mount_point = parent / f"{name}.img", parent / name
        self.folder = self.mount_point / "kvloft"
        self.kind, self.sector_bytes = kind, sector_bytes
        self.mount_point.mkdir()
        self.format()
        self.mount()

    def format(self):
        self.image.unlink(missing_ok=True)
        run("truncate", "--size=320M", self.image)
        blocks = ["-F", "-b", max(self.sector_bytes, 4096)] if self.kind == "ext4" else []
        run(f"mkfs.{self.kind}", "-q", *blocks, self.image)

    def mount(self):
        device = run("losetup", "-f", "--show", "-b", self.sector_bytes, self.image).strip()
        try:
            run("mount", device, self.mount_point)
        finally:
            run("losetup", "-d", device)  # It goes with its mount.

    def unmount(self, *flags):
        command = ["umount", *flags, self.mount_point]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def shut_down(self):
        """Every call fails with EIO from now on, as after a fatal error of the device."""
        folder = os.open(self.mount_point, os.O_RDONLY)
        fcntl.ioctl(folder, FS_IOC_SHUTDOWN, struct.pack("I", 0))
        os.close(folder)

    def chunks_on_device(self, cache, keys):
        """How many of the chunks have bytes in the image."""
        run("sync", "-f", self.mount_point)
        image = self.image.read_bytes()
        ends = ((data[:64], data[-64:]) for data in (oracle.content(cache, key) for key in keys))
        sectors = range(0, len(image), 4096)
        found = {image[at : at + 64] for at in sectors} | {image[at - 64 : at] for at in sectors}
        return sum(head in found or tail in found for head, tail in ends)


@pytest.fixture
def make_volume(tmp_path):
    volumes = []

    def make(name, **options):
        volumes.append(Volume(tmp_path.resolve(), name, **options))
        return volumes[-1]

    yield make
    for volume in volumes:
        volume.unmount("--lazy")
        volume.image.unlink()


def tier(*volumes, size="16MiB"):
    paths = ",".join(f"path={volume.folder}" for volume in volumes)
    return ["--tier", f"type=disk,{paths},size={size},admit=all,timeout=1s"]


@contextlib.contextmanager
def hanging(daemon, folder):
    """Reads and writes in `folder` hang meanwhile, for a daemon that starts in this time."""
    daemon.storage_hangs = True
    daemon.env |= {"LD_PRELOAD": str(BIN_DIR / "libhanging_drive.so")}
    daemon.env["KVLOFT_TEST_DRIVE"] = str(folder)
    with open(f"{folder}.hang", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def health(daemon):
    return [drive["healthy"] for drive in last_tier(daemon)["drives"]]


def store(daemon, keys):
    with connect(daemon) as client:
        cache = client.open("model", CHUNK_BYTES)
        oracle.store_on_every_tier(client, cache, keys)
    return cache


def load(daemon, keys):
    with connect(daemon) as client:
        return oracle.load(client.open("model", CHUNK_BYTES), keys)


def wait_until_missed(daemon, volume):
    wait_until(lambda: "is not mounted" in last_tier(daemon)["last_error"], "it to be missed")
    assert os.listdir(volume.mount_point) == []


@pytest.mark.parametrize("drives", [1, 2])
@pytest.mark.parametrize("remedy", ["repaired", "replaced"])
def test_a_failed_drive_can_be_unmounted_and_rejoins(start_daemon, make_volume, drives, remedy):
    volumes = [make_volume(f"drive{number}") for number in range(drives)]
    daemon = start_daemon(*tier(*volumes))
    store(daemon, KEYS)
    oracle.reboot(daemon)
    volumes[0].shut_down()
    wait_until(volumes[0].unmount, "the daemon to close its files")
    wait_until_missed(daemon, volumes[0])
    assert health(daemon) == [False, True][:drives]

    if remedy == "replaced":
        volumes[0].format()
    volumes[0].mount()
    wait_until(lambda: all(health(daemon)) and last_tier(daemon)["healthy"], "it to rejoin")
    assert (load(daemon, KEYS) == len(KEYS)) == (remedy == "repaired")
    store(daemon, chain("after", 32))
    assert all(drive["used_bytes"] > 0 for drive in last_tier(daemon)["drives"])
    assert "is just joining" not in daemon.log()
    assert last_tier(daemon)["drives"][0]["last_error"].startswith("before it rejoined")
    oracle.reboot(daemon)
    assert load(daemon, chain("after", 32)) == 32


@pytest.mark.parametrize("fault", ["read-only", "shut down"])
def test_a_daemon_starts_on_a_failed_drive_and_follows_its_repair(start_daemon, make_volume, fault):
    volume = make_volume("drive")
    daemon = start_daemon(*tier(volume))
    store(daemon, KEYS)
    assert daemon.terminate() == 0
    daemon.wipe_pool()
    if fault == "read-only":
        run("mount", "-o", "remount,ro", volume.mount_point)
    else:
        volume.shut_down()
    daemon.start()
    assert health(daemon) == [False]
    wait_until(volume.unmount)
    wait_until_missed(daemon, volume)
    volume.mount()
    wait_until(lambda: load(daemon, KEYS) == len(KEYS), "its chunks to hit")


def test_nothing_is_made_where_a_drive_is_pulled_from_under_the_daemon(start_daemon, make_volume):
    stays, goes = make_volume("stays"), make_volume("goes")
    daemon = start_daemon(*tier(stays, goes))
    assert goes.unmount("--lazy")
    store(daemon, KEYS)
    wait_until_missed(daemon, goes)
    assert last_tier(daemon)["chunks"] == len(KEYS)


@pytest.mark.parametrize("kind", ["disk", "fs"])
def test_nothing_is_made_where_only_a_slow_drive_knows_of_a_volume(start_daemon, make_volume, kind):
    slow, goes = make_volume("slow"), make_volume("goes")
    daemon = start_daemon(*tier(slow), "--tier", f"type={kind},path={goes.folder},size=64MiB")
    store(daemon, KEYS)
    assert daemon.terminate() == 0
    daemon.wipe_pool()
    wait_until(goes.unmount)
    with hanging(daemon, slow.folder):
        daemon.start()
        assert os.listdir(goes.mount_point) == []
    wait_until_missed(daemon, goes)
    goes.mount()
    wait_until(lambda: last_tier(daemon)["healthy"], "it to rejoin")


def test_nothing_is_made_where_a_hung_drive_is_unmounted_as_it_opens(start_daemon, make_volume):
    volume = make_volume("drive")
    volume.folder = volume.mount_point
    daemon = start_daemon(*tier(volume))
    daemon.kill()
    with hanging(daemon, volume.folder):
        daemon.start()
        assert volume.unmount("--lazy")
    wait_until_missed(daemon, volume)


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
def test_a_drive_of_most_of_its_file_system_restarts_and_grows(start_daemon, make_volume, kind):
    volume = make_volume("drive", kind=kind)
    free_mib = shutil.disk_usage(volume.mount_point).free // MIB
    daemon = start_daemon(*tier(volume, size=f"{free_mib * 6 // 10}MiB"))
    store(daemon, KEYS)
    for size_mib in (free_mib * 6 // 10, free_mib * 8 // 10):
        daemon.flags = tier(volume, size=f"{size_mib}MiB")
        oracle.reboot(daemon)
        assert load(daemon, KEYS) == len(KEYS)
        assert (volume.folder / "kvloft.data").stat().st_blocks * 512 >= size_mib * MIB


def test_a_purge_waits_for_a_drive_that_was_unmounted_before_the_start(start_daemon, make_volume):
    stays, goes = make_volume("stays"), make_volume("goes")
    daemon = start_daemon(*tier(stays, goes))
    cache = store(daemon, KEYS)
    daemon.kill()
    wait_until(goes.unmount)
    oracle.reboot(daemon)
    wait_until_missed(daemon, goes)
    pending = daemon.run("purge", "--all")
    assert pending.returncode == 1
    assert str(goes.folder) in pending.stderr
    assert daemon.run("retire", str(goes.folder)).returncode == 0
    assert daemon.run("purge", "--namespace", "other").returncode == 0

    daemon.kill()
    goes.mount()
    oracle.reboot(daemon)
    assert load(daemon, KEYS) == 0
    wait_until(lambda: not last_tier(daemon)["purge_pending"], "the drive to be erased")
    assert goes.chunks_on_device(cache, KEYS) == 0


@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_a_purge_waits_for_a_drive_that_was_swapped_for_another(start_daemon, make_volume, kind):
    volume = make_volume("drive", kind=kind)
    daemon = start_daemon(*tier(volume))
    store(daemon, KEYS)
    daemon.kill()
    wait_until(volume.unmount)
    volume.format()
    volume.mount()
    daemon.start()
    assert f"{volume.folder} is away" in daemon.run("purge", "--all").stderr
    assert daemon.run("retire", str(volume.folder)).returncode == 0
    assert daemon.run("purge", "--all").returncode == 0


@pytest.mark.parametrize("name", ["a drive", "link", "parent/a drive"])
def test_nothing_is_made_beneath_a_mount_point_of_fstab(start_daemon, make_volume, tmp_path, name):
    volume = make_volume("a drive")
    assert volume.unmount()
    (tmp_path / "link").symlink_to("a drive")
    (tmp_path / "parent").symlink_to(tmp_path)
    escaped = str(tmp_path / name).replace(" ", "\\040")
    (tmp_path / "fstab").write_text(f"/dev/absent {escaped} ext4 nofail 0 0\n")
    run("mount", "--bind", tmp_path / "fstab", "/etc/fstab")
    try:
        daemon = start_daemon(*tier(volume))
        wait_until_missed(daemon, volume)
        volume.mount()
        wait_until(lambda: all(health(daemon)), "it to join")
    finally:
        run("umount", "--lazy", "/etc/fstab")


def test_a_frozen_drive_is_left_out_until_it_thaws(start_daemon, make_volume):
    works, frozen = make_volume("works"), make_volume("frozen")
    daemon = start_daemon(*tier(works, frozen))
    run("fsfreeze", "--freeze", frozen.mount_point)
    try:
        store(daemon, chain("finds the fault", 32))
        before = last_tier(daemon)["chunks"]
        store(daemon, KEYS)
        assert last_tier(daemon)["chunks"] == before + len(KEYS)
        assert (health(daemon), last_tier(daemon)["breaker_trips"]) == ([True, False], 0)
    finally:
        run("fsfreeze", "--unfreeze", frozen.mount_point)
    wait_until(lambda: all(health(daemon)), "it to rejoin")


@pytest.mark.parametrize("kind", ["ext4", "xfs", "btrfs"])
@pytest.mark.parametrize("past", ["none", "evicted", "shrunk", "afresh", "expired"])
def test_after_a_purge_the_bytes_are_not_on_the_device(start_daemon, make_volume, kind, past):
    volume = make_volume("drive", kind=kind)
    daemon = start_daemon(*tier(volume, size="1MiB" if past == "evicted" else "16MiB"))
    cache = store(daemon, KEYS)
    assert volume.chunks_on_device(cache, KEYS) >= MIB // CHUNK_BYTES
    if past == "evicted":  # Chunks of another size leave gaps, of which a restart knows nothing.
        with connect(daemon) as client:
            oracle.store_on_every_tier(client, client.open("other", 300 * KIB), chain("other", 1))
    if past == "shrunk":
        daemon.flags = tier(volume, size="1MiB")
    if past == "afresh":
        (volume.folder / "kvloft.purges").write_text("damage")
    if past == "expired":
        daemon.flags += ["--ttl", "2s"]
    oracle.reboot(daemon)
    if past == "expired":
        wait_until(lambda: last_tier(daemon)["chunks"] == 0, "the chunks to expire")
    assert daemon.run("purge", "--all").returncode == 0
    assert volume.chunks_on_device(cache, KEYS) == 0


def test_a_purge_overwrites_only_what_was_written_and_only_once(start_daemon, make_volume):
    daemon = start_daemon(*tier(make_volume("drive"), size="200MiB"))
    store(daemon, KEYS)

    def bytes_written_by_a_purge_after_a_restart():
        oracle.reboot(daemon)
        assert daemon.run("purge", "--all").returncode == 0
        with open(f"/proc/{daemon.pid}/io") as counts:
            return int(dict(line.split(": ") for line in counts)["wchar"])

    assert 2 * MIB <= bytes_written_by_a_purge_after_a_restart() < 3 * MIB
    assert bytes_written_by_a_purge_after_a_restart() < MIB


def test_a_drive_with_sectors_of_16_kib_works(start_daemon, make_volume):
    try:
        volume = make_volume("drive", sector_bytes=16 * KIB)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"this kernel has no such drives: {error.stderr}")
    daemon = start_daemon(*tier(volume))
    keys = chain("odd", 32)
    with connect(daemon) as client:
        cache = client.open("model", 12 * KIB)
        oracle.store_on_every_tier(client, cache, keys)
        oracle.reboot(daemon)
        assert oracle.load(cache, keys) == len(keys)
    assert "sectors are larger" in daemon.log()
    assert daemon.run("purge", "--all").returncode == 0
    assert volume.chunks_on_device(cache, keys) == 0
