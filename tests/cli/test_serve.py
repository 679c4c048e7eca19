"""How `kvloft serve` starts, refuses to start, and stops."""

import contextlib
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from command_line import assert_refused, fetch, run, store, try_to_serve
from daemon import BIN_DIR, Daemon, http_get, wait_until

NOBODY = 65534


@pytest.fixture
def unstarted():
    with contextlib.closing(Daemon(disk="16MiB")) as daemon:
        yield daemon


def test_a_tier_under_a_file_is_named_and_leaves_no_pool(unstarted):
    (unstarted.folder / "file").touch()
    unstarted.flags = ["--tier", f"type=disk,path={unstarted.folder}/file/cache,size=1MiB"]
    assert_refused(try_to_serve(unstarted), 2, "tier 2 (disk): ", "file/cache", "choose a path")
    assert not list(unstarted.memory_path.glob("*"))


@pytest.mark.parametrize(
    ("attribute", "key"),
    [("memory_path", "memory-path"), ("disk_path", "tier 1 (disk)"), ("address", "listen")],
)
def test_an_unwritable_path_is_refused_with_its_key(unstarted, attribute, key):
    # Root may write anywhere, so it runs a copy of the binary as another user.
    as_user = {"user": NOBODY, "group": NOBODY} if os.geteuid() == 0 else {}
    binary = shutil.copy(BIN_DIR / "kvloft", unstarted.folder)
    unstarted.folder.chmod(0o777)
    shutil.rmtree(unstarted.memory_path, ignore_errors=True)
    unstarted.memory_path = unstarted.folder / "pool"
    locked = unstarted.folder / "locked"
    locked.mkdir(mode=0o555)
    setattr(unstarted, attribute, f"unix://{locked}/s" if key == "listen" else locked / "new")
    result = try_to_serve(unstarted, executable=binary, **as_user)
    assert_refused(result, 2, key, str(locked), "Permission denied")


@pytest.mark.parametrize(("attribute", "key"), [("memory", "memory"), ("disk", "tier 1 (disk)")])
def test_a_size_that_the_machine_lacks_is_refused_with_the_fix(unstarted, attribute, key):
    setattr(unstarted, attribute, "900TiB")
    assert_refused(try_to_serve(unstarted), 2, key, "900 TiB", "lower")


@pytest.mark.parametrize(
    ("shared", "key"),
    [
        ("address", "listen"),
        ("metrics_address", "metrics"),
        ("tcp_address", "listen"),
        ("memory_path", "memory-path"),
        ("disk_path", "tier 1 (disk)"),
    ],
)
def test_a_live_daemon_in_the_way_exits_with_1_and_is_not_harmed(
    start_daemon, unstarted, shared, key
):
    first = start_daemon(disk="32MiB", tcp=True)
    store(first, 3)
    own_pool = unstarted.memory_path
    setattr(unstarted, shared, getattr(first, shared))
    result = try_to_serve(unstarted)
    unstarted.memory_path = own_pool
    assert_refused(result, 1, key, str(getattr(first, shared)))
    assert fetch(first, 3) == 3
    if shared == "address":
        assert not list(own_pool.glob("*"))
        assert not unstarted.disk_path.exists()


def test_serves_from_a_file_on_the_socket_of_the_environment(unstarted):
    folder = unstarted.folder
    (folder / "kvloft.yaml").write_text(
        f"memory: 8 MiB\nmemory_path: {folder}/new/pool\nmetrics: 127.0.0.1:0\n"
        f"tiers:\n- {{type: disk, path: [{folder}/a, {folder}/b], size: 8Mi, io: threads}}\n"
        f"- {{type: disk, path: {folder}/c, size: 4Mi}}\n"
    )
    environment = os.environ | {"KVLOFT_ADDRESS": unstarted.address}
    with (folder / "log").open("w") as log:
        unstarted.process = subprocess.Popen(
            [BIN_DIR / "kvloft", "serve", "--config", folder / "kvloft.yaml"],
            stderr=log,
            env=environment,
        )
    wait_until(lambda: f"listening on {unstarted.address}" in unstarted.log())
    assert run("status", env=environment).returncode == 0
    tiers = [(tier["name"], tier["capacity_bytes"] >> 20) for tier in unstarted.status()["tiers"]]
    assert tiers == [("memory", 8), ("disk", 8), ("disk2", 4)]
    assert "kvloft_leases 0" in http_get(re.search(r"http://\S+", unstarted.log())[0])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_and_the_next_start_adopts_everything(start_daemon, number):
    daemon = start_daemon(disk="16MiB")
    store(daemon, 200)
    daemon.process.send_signal(number)
    assert daemon.process.wait(60) == 0
    assert not daemon.socket_path.exists()
    daemon.start()
    assert re.findall(r"info: (\w+): .*; adopted 200 chunks", daemon.log()) == ["disk", "memory"]
    assert fetch(daemon, 200) == 200


def test_the_last_line_has_the_command_that_frees_the_pool_and_nothing_else(unstarted):
    shutil.rmtree(unstarted.memory_path, ignore_errors=True)
    unstarted.memory_path = unstarted.folder / "it's a $pool *"
    unstarted.start()
    (unstarted.memory_path / "not ours").touch()
    assert unstarted.terminate() == 0
    message, command = unstarted.log().splitlines()[-1].split("run: ")
    assert "outlives the daemon" in message
    assert len(list(unstarted.memory_path.iterdir())) > 1
    subprocess.run(["sh", "-c", command], check=True, cwd=unstarted.folder)
    assert [path.name for path in unstarted.memory_path.iterdir()] == ["not ours"]


def test_raises_the_limit_on_open_files(unstarted):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        unstarted.start()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    limits = Path(f"/proc/{unstarted.pid}/limits").read_text()
    assert re.search(rf"Max open files +{hard} +{hard}", limits)


def test_outlives_the_reader_of_its_log(unstarted):
    unstarted.metrics_address = "off"  # Civetweb would ignore SIGPIPE for us.
    unstarted.process = subprocess.Popen(unstarted.command(), stderr=subprocess.PIPE)
    assert any(b"listening on" in line for line in unstarted.process.stderr)
    unstarted.process.stderr.close()
    assert unstarted.terminate() == 0


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_that_asks_for_a_reload_leaves_the_daemon_serving(daemon, number):
    store(daemon, 2)
    daemon.process.send_signal(number)
    assert fetch(daemon, 2) == 2
    assert daemon.terminate() == 0
