"""The drives of one disk tier fail and return one by one. tests/drives has the real mounts."""

import json
import os
import shutil
import time

import oracle
import pytest
from daemon import wait_until
from oracle import KIB, MIB, chain, connect
from test_confinement import WithMounts
from test_disk_faults import Drive

from tier_faults import last_tier

CHUNK_BYTES = 16 * KIB
BEFORE = chain("stored before the fault", 64)
# Only tests that wait for a hang to be noticed have it, since a sound drive may stall too.
HASTY = "timeout=3s"


@pytest.fixture
def faulty(tmp_path):
    drive = Drive(tmp_path.resolve() / "faulty")
    with drive.lock:
        yield drive


@pytest.fixture
def node(start_daemon, faulty):
    """Three drives, of which the second can be made to fail. They alone hold BEFORE."""
    folders = [faulty.folder.with_name("first"), faulty.folder, faulty.folder.with_name("third")]
    paths = ",".join(f"path={folder}" for folder in folders)
    tier = f"type=disk,{paths},size=48MiB,admit=all,io=threads"
    daemon = start_daemon("--tier", tier, memory="4MiB", env=faulty.env)
    with connect(daemon) as client:
        oracle.store_on_every_tier(client, client.open("model", CHUNK_BYTES), BEFORE)
    oracle.reboot(daemon)
    return daemon


def restart_with(daemon, keys):
    daemon.flags[-1] += f",{keys}"
    oracle.reboot(daemon)


def health(daemon):
    return [drive["healthy"] for drive in last_tier(daemon)["drives"]]


def write(daemon, name):
    """Stores a new prompt, and returns how many of its 64 chunks the tier has taken."""
    before = last_tier(daemon)["written_bytes"]
    with connect(daemon) as client:
        oracle.store_on_every_tier(client, client.open("model", CHUNK_BYTES), chain(name, 64))
    return (last_tier(daemon)["written_bytes"] - before) // CHUNK_BYTES


def load(daemon, keys):
    with connect(daemon) as client:
        return oracle.load(client.open("model", CHUNK_BYTES), keys)


def load_from_disk(daemon, keys):
    """Has other chunks push these out of the pool first."""
    for number in range(5):
        write(daemon, f"flood {number} at {time.monotonic()}")
    return load(daemon, keys)


def assert_rejoins(daemon, faulty):
    faulty.heal()
    wait_until(lambda: all(health(daemon)), "the drive to rejoin")
    assert load(daemon, BEFORE) == len(BEFORE)


def test_no_write_is_lost_to_a_drive_that_begins_to_fail(node, faulty):
    faulty.fail()
    assert write(node, "during") == 64
    assert health(node) == [True, False, True]
    assert load_from_disk(node, chain("during", 64)) == 64
    tier = last_tier(node)
    assert (tier["healthy"], tier["breaker_trips"]) == (True, 0)
    assert tier["capacity_bytes"] == 32 * oracle.MIB
    assert_rejoins(node, faulty)
    assert load_from_disk(node, chain("during", 64)) == 64


@pytest.mark.parametrize("fault", ["fail", "hang"])
def test_reads_that_fail_or_hang_on_one_drive_leave_the_breaker_closed(node, faulty, fault):
    if fault == "hang":
        restart_with(node, HASTY)
    getattr(faulty, fault)()
    wait_until(lambda: load(node, BEFORE) < len(BEFORE) and not health(node)[1])
    assert write(node, "during") == 64
    assert health(node) == [True, False, True]
    assert last_tier(node)["breaker_trips"] == 0
    assert_rejoins(node, faulty)


def test_writes_that_hang_on_one_drive_do_not_stop_the_others(node, faulty):
    restart_with(node, HASTY)
    faulty.hang()
    write(node, "finds the fault")
    assert write(node, "during") == 64
    assert last_tier(node)["breaker_trips"] == 0
    began = time.monotonic()
    assert node.terminate() == 0
    assert time.monotonic() - began < 8


@pytest.mark.parametrize("fault", ["fail", "hang"])
def test_a_daemon_starts_without_one_drive_and_takes_it_in_later(node, faulty, fault):
    node.kill()
    getattr(faulty, fault)()
    node.storage_hangs = fault == "hang"
    node.start()
    wait_until(lambda: health(node) == [True, False, True], "the sound drives to open")
    assert write(node, "during") == 64
    assert_rejoins(node, faulty)


@pytest.mark.parametrize("first_fault", ["hang", "loss"])
def test_calls_stuck_on_one_drive_do_not_keep_a_repaired_one_out(start_daemon, faulty, first_fault):
    other = faulty.folder.with_name("other")
    tier = f"type=disk,path={faulty.folder},path={other},size=32MiB,admit=all,io=threads,{HASTY}"
    daemon = start_daemon("--tier", tier, memory="4MiB", env=faulty.env)

    def hang():
        faulty.hang()
        with connect(daemon) as client:
            oracle.store_on_every_tier(client, client.open("large", 384 * KIB), chain("stuck", 8))
        assert last_tier(daemon)["stuck_bytes"] > 4 * MIB / 16

    def lose_the_other():
        daemon.freeze()
        shutil.rmtree(other)
        other.touch()
        daemon.thaw()
        write(daemon, "finds the loss")

    for fault in (hang, lose_the_other) if first_fault == "hang" else (lose_the_other, hang):
        fault()
    assert last_tier(daemon)["breaker"] != "closed"
    other.unlink()
    wait_until(lambda: last_tier(daemon)["breaker"] == "closed", "the breaker to close")
    assert write(daemon, "after") == 64
    assert health(daemon) == [False, True]


def test_an_unused_folder_is_made_once_the_drives_that_may_know_it_have_answered(node, faulty):
    added = faulty.folder.with_name("added")
    node.kill()
    node.flags[-1] += f",path={added}"
    faulty.hang()
    node.storage_hangs = True
    node.start()
    wait_until(lambda: health(node) == [True, False, True, False], "the sound drives to open")
    assert str(faulty.folder) in last_tier(node)["drives"][3]["last_error"]
    assert not added.exists()
    faulty.heal()
    wait_until(lambda: all(health(node)), "both drives to join")


def test_a_path_that_has_become_a_file_costs_one_drive_also_at_a_start(node, faulty):
    shutil.rmtree(faulty.folder)
    faulty.folder.touch()
    assert write(node, "running") == 64
    oracle.reboot(node)
    assert health(node) == [True, False, True]
    assert load(node, chain("running", 64)) == write(node, "after the start") == 64
    faulty.folder.unlink()
    wait_until(lambda: all(health(node)), "the folder to be made again")


def test_a_returning_drive_drops_what_the_others_have_taken_since(node, faulty):
    faulty.fail()
    write(node, "finds the fault")
    with connect(node) as client:
        oracle.store_on_every_tier(client, client.open("model", CHUNK_BYTES), BEFORE)
    assert_rejoins(node, faulty)
    assert last_tier(node)["chunks"] == 2 * 64


def test_a_purge_names_every_drive_that_is_away_and_holds_when_they_return(node, faulty):
    third = faulty.folder.with_name("third")
    third.rename(third.with_name("aside"))
    third.touch()
    faulty.fail()
    write(node, "finds the faults")
    assert health(node) == [True, False, False]
    purge = node.run("purge", "--all")
    assert purge.returncode == 1
    assert str(faulty.folder) in purge.stderr
    assert str(third) in purge.stderr

    node.freeze()
    third.unlink()
    third.with_name("aside").rename(third)
    node.thaw()
    faulty.heal()
    wait_until(lambda: not last_tier(node)["purge_pending"], "the purge to end")
    assert last_tier(node)["chunks"] == 0
    for folder in (faulty.folder, third):
        assert not (folder / "kvloft.data").read_bytes().strip(b"\0")


def test_a_purge_ends_and_names_a_drive_that_hangs(node, faulty):
    restart_with(node, "timeout=1s")  # A purge waits for four of these.
    faulty.hang()
    purge = node.run("purge", "--all", "--timeout", "60s")
    assert purge.returncode == 1
    assert f"{faulty.folder}: erasing has made no progress" in purge.stderr
    faulty.heal()
    wait_until(lambda: not last_tier(node)["purge_pending"], "the purge to end")


def test_misses_are_put_down_to_a_drive_that_is_away_and_not_to_eviction(node, faulty):
    write(node, "prompt")
    faulty.fail()
    assert load_from_disk(node, chain("prompt", 64)) < 64
    missed = node.status()["missed_tokens"]
    assert (missed["tier_down"] > 0, missed["evicted"]) == (True, 0)


def test_status_metrics_and_doctor_show_each_drive(node, faulty):
    faulty.fail()
    write(node, "finds the fault")
    first, failed, _ = last_tier(node)["drives"]
    assert (first["errors"], first["last_error"]) == (0, "")
    assert 0 < first["used_bytes"] < first["capacity_bytes"] == 16 * oracle.MIB
    assert (failed["path"], failed["capacity_bytes"]) == (str(faulty.folder), 0)
    assert failed["errors"] >= 3
    assert "Input/output error" in failed["last_error"]

    metrics = node.metrics()
    for drive in (first, failed):
        labels = f'{{tier="disk",path="{drive["path"]}"}}'
        for name in ("healthy", "capacity_bytes", "used_bytes"):
            assert metrics[f"kvloft_drive_{name}{labels}"] == drive[name]
        assert metrics[f"kvloft_drive_errors_total{labels}"] >= drive["errors"]
    rows = [line.split()[:3] for line in node.run("status").stdout.splitlines()]
    assert [str(faulty.folder), "disk", "FAILING"] in rows
    findings = json.loads(node.run("doctor", "--json").stdout)["findings"]
    (finding,) = (each for each in findings if each["check"] == "drive_unhealthy")
    assert f"kvloft retire {faulty.folder}" in json.dumps(finding)


def test_a_drive_that_opens_late_keeps_chunks_and_has_a_curve(faulty):
    faulty.folder.mkdir()
    daemon = WithMounts(f"mount -t tmpfs -o size=20m tmpfs {faulty.folder}", env=faulty.env)
    daemon.flags = ["--tier", faulty.tier()]  # Without a size, only the drive can tell it.
    faulty.hang()
    daemon.storage_hangs = True
    with daemon, connect(daemon) as client:
        assert last_tier(daemon)["capacity_bytes"] == 0
        faulty.heal()
        wait_until(lambda: last_tier(daemon)["healthy"], "the drive to open")
        capacity_bytes = last_tier(daemon)["capacity_bytes"]
        wait_until(
            lambda: last_tier(daemon)["hit_rate_curve"][1]["capacity_bytes"] == capacity_bytes,
            "the curve to be of the drive's size",
        )
        keys = chain("kept", 8)
        cache = client.open("model", CHUNK_BYTES)
        cache.put(keys, [oracle.content(cache, key) for key in keys], keep_seconds=600)
        client.drain()
        assert last_tier(daemon)["kept_bytes"] == len(keys) * CHUNK_BYTES


def test_a_quota_in_bytes_holds_on_a_drive_that_opens_late(faulty):
    faulty.folder.mkdir()
    daemon = WithMounts(f"mount -t tmpfs -o size=20m tmpfs {faulty.folder}", env=faulty.env)
    tenant = f"name=default,user={os.geteuid()},admin=true,quota=disk:1MiB"
    daemon.flags = ["--tier", faulty.tier(), "--tenant", tenant]
    faulty.hang()
    daemon.storage_hangs = True
    with daemon, connect(daemon) as client:
        faulty.heal()
        wait_until(lambda: last_tier(daemon)["healthy"], "the drive to open")
        wait_until(lambda: last_tier(daemon)["tenants"][0]["quota_bytes"] == MIB, "the quota")
        for number in range(4):
            oracle.store(client.open("model", CHUNK_BYTES), chain(number, 32))
            client.drain()
        assert 0 < last_tier(daemon)["used_bytes"] <= MIB


def assert_serves_without_errors(daemon):
    assert write(daemon, "prompt") == 64
    assert last_tier(daemon)["io_errors"] == 0
    oracle.reboot(daemon)
    assert load(daemon, chain("prompt", 64)) == 64
    assert daemon.run("purge", "--all").returncode == 0
    assert (last_tier(daemon)["healthy"], last_tier(daemon)["io_errors"]) == (True, 0)


def test_a_drive_with_large_sectors_works_through_the_page_cache(start_daemon, faulty):
    faulty.folder.with_suffix(".sectors").touch()
    daemon = start_daemon("--tier", faulty.tier(size="16MiB"), env=faulty.env)
    assert_serves_without_errors(daemon)
    assert "page cache" in last_tier(daemon)["detail"]


def test_what_io_uring_refuses_for_now_is_tried_again(start_daemon, faulty):
    env = faulty.env | {"KVLOFT_TEST_EAGAIN": "1"}
    daemon = start_daemon("--tier", faulty.tier(size="16MiB", io="auto"), env=env)
    if "io_uring" not in last_tier(daemon)["detail"]:
        pytest.skip("this kernel forbids io_uring")
    assert_serves_without_errors(daemon)
    assert "answering EAGAIN" in daemon.log()
