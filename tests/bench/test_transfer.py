"""The data path's benchmark at toy size: what it runs and checks, and never how fast."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from daemon import BIN_DIR, wait_until

BENCH = BIN_DIR / "kvloft-bench"
SMALLEST = "Qwen3-8B, 16-token chunks"
DRIVE_MOVES = ["disk load", "bare read", "disk store", "bare write"]


def transfer(folder, *flags):
    small = ["--size", "3MiB", "--prefix", "41MiB", "--threads", "2", "--disk-path", str(folder)]
    return [str(BENCH), "transfer", *small, *flags]


def run(command, **options):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=240, check=False, **options
    )


def rows_of(command):
    result = run([*command, "--json"])
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def drive(tmp_path):
    if run(["stat", "-f", "-c", "%T", tmp_path]).stdout.strip() == "tmpfs":
        pytest.skip("the temporary folder is in memory, and these moves need a drive")
    return tmp_path


def test_each_row_has_its_rounds_beside_its_baseline(drive):
    parts = "pool,disk,least,stream,cascade,saturated,behind,idle"
    all_rows = rows_of(transfer(drive, "--rounds", "2", "--only", parts))
    assert list(drive.iterdir()) == []
    rows = {row["name"]: row for row in all_rows if row["case"] == SMALLEST}
    for name in ("pool load", "pool store", "disk load", "disk load, small pool", "cascade"):
        assert rows[name]["at_least"] > 0
    for row in rows.values():
        assert len(row["ours"]) >= 2, row
        assert len(row["baseline"]) == (2 if row["baseline_name"] else 0), row
    assert len(rows) == 17
    assert bool(rows["disk load"]["beside"]) == bool(shutil.which("fio"))
    assert min(rows["bytes written per byte"]["ours"]) >= 1
    assert all("larger than" in row["note"] for row in all_rows if row["case"] != SMALLEST)


def test_many_clients_share_one_prefix(tmp_path):
    flags = ["--prefix", "288MiB", "--rounds", "1", "--only", "clients", "--memory-path", tmp_path]
    (row,) = rows_of([BENCH, "transfer", *flags])
    assert (row["name"], len(row["ours"]), len(row["control"])) == ("64 clients", 1, 1)


def test_memory_is_not_passed_off_as_a_drive():
    result = run(transfer("/dev/shm", "--rounds", "1", "--only", "pool,disk"))
    assert result.returncode == 0, result.stderr
    assert "memcpy" in result.stdout
    assert "io_uring" not in result.stdout
    assert "/dev/shm is in memory" in result.stdout


def test_an_interrupted_run_cleans_up(tmp_path):
    command = transfer(tmp_path, "--rounds", "10000", "--memory-path", str(tmp_path))
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as bench:
        try:
            wait_until(lambda: list(tmp_path.glob("*/*")), "the pool")
            os.killpg(bench.pid, signal.SIGINT)
            assert b"interrupted" in bench.communicate(timeout=60)[1]
        finally:
            bench.kill()
    assert list(tmp_path.iterdir()) == []


def test_a_dead_daemon_is_not_passed_off_as_idle(drive):
    command = transfer(drive, "--rounds", "3", "--only", "idle")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as bench:
        try:
            children = Path(f"/proc/{bench.pid}/task/{bench.pid}/children")
            daemon = int(wait_until(children.read_text, "the daemon"))

            def has_loaded():
                words = Path(f"/proc/{daemon}/cmdline").read_text().split("\0")
                flags = [w.replace("listen", "address") for w in words if w.startswith("--listen=")]
                status = flags and run([BIN_DIR / "kvloft", "status", "--json", *flags]).stdout
                return status and json.loads(status)["hit_tokens"]

            wait_until(has_loaded, "the load before the idle seconds")
            os.kill(daemon, signal.SIGKILL)
            output = bench.communicate(timeout=60)[0]
        finally:
            bench.kill()
    assert (bench.returncode, output) == (1, b"")


def test_contend_answers_moves_in_any_order_and_refuses_others(drive):
    moves = [*DRIVE_MOVES, "memcpy store", "pool store", "lookup", "pool load", "memcpy load"]
    moves += reversed(moves.copy())
    shape = ["--layers", "3", "--block-bytes", "8KiB", "--blocks-per-chunk", "2", "--chunks", "5"]
    lines = "".join(move + "\n" for move in [*moves, "rest"])
    result = run([BENCH, "contend", *shape, "--disk-path", drive], input=lines)
    ready, *seconds = result.stdout.split()
    assert (ready, len(seconds)) == ("ready", len(moves)), result.stderr
    assert all(float(time) > 0 for time in seconds)
    assert (result.returncode, "'rest' names no move" in result.stderr) == (2, True)
    assert list(drive.iterdir()) == []
