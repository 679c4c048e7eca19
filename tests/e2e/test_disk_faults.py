"""A drive that hangs, fails, fills or loses its folder, and folders that are not the daemon's."""

import contextlib
import fcntl
import os
import shutil
import subprocess
from pathlib import Path

import oracle
import pytest
from daemon import BIN_DIR, Daemon, wait_until
from oracle import KIB, MIB, chain, connect
from test_confinement import WithMounts

import tier_faults
from tier_faults import CHUNK_BYTES, KEYS, last_tier


class Drive:
    """A folder under the library in tests/cli/hanging_drive."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"LD_PRELOAD": str(BIN_DIR / "libhanging_drive.so")}
        self.env["KVLOFT_TEST_DRIVE"] = str(folder)
        self.lock = folder.with_suffix(".hang").open("w")

    def tier(self, **keys):
        keys = {"type": "disk", "path": self.folder, "io": "threads"} | keys
        return ",".join(f"{key}={value}" for key, value in keys.items())

    def hang(self):
        fcntl.flock(self.lock, fcntl.LOCK_EX)

    def fail(self):
        self.folder.with_suffix(".fail").touch()

    def heal(self):
        fcntl.flock(self.lock, fcntl.LOCK_UN)
        self.folder.with_suffix(".fail").unlink(missing_ok=True)

    def files(self):
        return {path.name: path.stat().st_blocks * 512 for path in self.folder.iterdir()}

    def erase(self):
        shutil.rmtree(self.folder)


@pytest.fixture
def storage(tmp_path):
    drive = Drive(tmp_path.resolve() / "drive")
    with drive.lock:
        yield drive


class TestDisk(
    tier_faults.HangingOrFailing, tier_faults.WrittenForLong, tier_faults.ErasedUnderTheDaemon
):
    def shows_loss(self, daemon):
        errors = daemon.metrics()['kvloft_tier_io_errors_total{tier="disk"}']
        return errors > 0 and "deleted" in last_tier(daemon)["last_error"]


def open_deleted_files(daemon):
    paths = []
    for descriptor in Path(f"/proc/{daemon.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            paths += [os.readlink(descriptor)] if descriptor.is_file() else []
    return [path for path in paths if str(daemon.disk_path) in path and "deleted" in path]


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize("name", ["kvloft.data", "kvloft.table", ""])
def test_the_first_store_after_a_deletion_survives_a_restart_and_a_purge_holds(start_daemon, name):
    daemon = start_daemon(memory="8MiB", disk="16MiB")
    with connect(daemon) as client:
        cache = client.open("model", CHUNK_BYTES)
        assert daemon.run("purge", "--all").returncode == 0
        oracle.store_on_every_tier(client, cache, KEYS)
        (daemon.disk_path / name).unlink() if name else shutil.rmtree(daemon.disk_path)
        oracle.store_on_every_tier(client, cache, chain("after", 8))
        wait_until((daemon.disk_path / "kvloft.purges").exists, "the ledger to be written again")
        wait_until(lambda: not open_deleted_files(daemon), "the deleted files to be closed")
        oracle.reboot(daemon)
        assert oracle.load(cache, chain("after", 8)) == 8
        assert oracle.load(cache, KEYS) == 0
    assert daemon.tier("disk")["checksum_failures"] == 0


def test_a_folder_that_another_has_taken_since_its_deletion_is_left_alone(start_daemon):
    daemon = start_daemon(disk="16MiB")
    daemon.freeze()
    shutil.rmtree(daemon.disk_path)
    daemon.disk_path.mkdir()
    (daemon.disk_path / "thesis.tex").touch()
    daemon.thaw()
    wait_until(lambda: "is not kvloft's" in last_tier(daemon)["last_error"])
    assert not last_tier(daemon)["healthy"]
    assert os.listdir(daemon.disk_path) == ["thesis.tex"]
    (daemon.disk_path / "thesis.tex").unlink()
    with connect(daemon) as client:
        tier_faults.assert_writing_resumes(daemon, client, client.open("model", CHUNK_BYTES))


def test_a_full_file_system_stops_writes_but_not_reads_until_there_is_room(start_daemon, tmp_path):
    mount = tmp_path / "drive"
    mount.mkdir()
    daemon = WithMounts(f"mount -t tmpfs -o size=8m tmpfs {mount}", memory="256KiB")
    daemon.flags = ["--tier", f"type=disk,path={mount},size=4MiB,admit=all,timeout=1h"]
    with daemon, connect(daemon) as client:
        cache = client.open("model", 4 * KIB)
        oracle.store_on_every_tier(client, cache, KEYS)
        drive = Path(f"/proc/{daemon.pid}/root{mount}")
        with (drive / "filler").open("wb", 0) as file, pytest.raises(OSError, match="No space"):
            for _ in range(8 * MIB // 4096):
                file.write(bytes(4096))

        # The data file has its space already, so it is the table that cannot grow.
        for number in range(12):
            oracle.store_on_every_tier(client, cache, chain(number, 16), step=16)
        wait_until(lambda: daemon.metrics()['kvloft_tier_breaker_state{tier="disk"}'] == 1)
        assert daemon.metrics()['kvloft_tier_healthy{tier="disk"}'] == 0
        assert "No space" in last_tier(daemon)["last_error"]
        assert oracle.load(cache, KEYS) == len(KEYS)
        assert last_tier(daemon)["hit_tokens"] > 0

        (drive / "filler").unlink()
        wait_until(lambda: last_tier(daemon)["healthy"], "a probe to succeed")
        oracle.store_on_every_tier(client, cache, chain("after", 48))
        # The mount ends with its daemon, so the restart is on a copy.
        daemon.freeze()
        shutil.copytree(drive, tmp_path / "copy")
        daemon.kill()
    restarted = start_daemon("--tier", f"type=disk,path={tmp_path}/copy,size=4MiB")
    with connect(restarted) as client:
        assert oracle.load(client.open("model", 4 * KIB), chain("after", 48)) == 48
    assert restarted.tier("disk")["checksum_failures"] == 0


def test_read_only_tiers_share_a_folder_serve_it_and_change_nothing(start_daemon, storage):
    first = tier_faults.start_with_keys_only_in_the_tier(start_daemon, storage, read_only="true")
    with (storage.folder / "kvloft.data").open("r+b") as data:
        data.seek(20 * CHUNK_BYTES)
        data.write(b"damage")
    before = snapshot(storage.folder)
    second = start_daemon(*tier_faults.flags(storage, size="1MiB", read_only="true"))
    for daemon in (first, second):
        with connect(daemon) as client:
            cache = client.open("model", CHUNK_BYTES)
            assert oracle.load(cache, KEYS) == 20
            oracle.store_on_every_tier(client, cache, chain("new", 8))
        tier = last_tier(daemon)
        assert (tier["read_only"], tier["healthy"], tier["io_errors"]) == (True, True, 0)
        assert not oracle.nonzero(tier["dropped_chunks"])
    purge = second.run("purge", "--all")
    assert purge.returncode == 1
    assert "only hidden" in purge.stderr
    with connect(second) as client:
        assert oracle.held(client.open("model", CHUNK_BYTES), KEYS) == 0
    assert first.terminate() == second.terminate() == 0
    assert snapshot(storage.folder) == before


@pytest.mark.parametrize("attribute", ["disk_path", "memory_path"])
def test_a_folder_of_somebody_elses_is_refused_but_a_new_mount_is_not(attribute):
    daemon = Daemon(disk="16MiB")
    try:
        folder = getattr(daemon, attribute)
        (folder / "lost+found").mkdir(parents=True)
        (folder / "thesis.tex").write_text("years of work")
        result = subprocess.run(daemon.command(), capture_output=True, text=True, timeout=60)
        assert result.returncode == 2
        assert f"{folder} is not kvloft's: it holds 'thesis.tex'" in result.stderr
        assert sorted(os.listdir(folder)) == ["lost+found", "thesis.tex"]
        (folder / "thesis.tex").unlink()
        daemon.start()
    finally:
        daemon.close()
