"""kvloft-bench and the demo, run as a user runs them."""

import contextlib
import json
import os
import pty
import signal
import subprocess
from collections import OrderedDict
from pathlib import Path

import pytest
from daemon import BIN_DIR, ROOT, wait_until

import kvloft

BENCH = BIN_DIR / "kvloft-bench"
DEMO = ROOT / "bench" / "demo.sh"
CHUNK_BYTES = 16384


def run(*command, **options):
    return subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
        **options,
    )


def replay_command(trace, address, *flags):
    return [str(word) for word in (BENCH, "replay", "--trace", trace, "--address", address, *flags)]


def replay(trace, address, *flags):
    result = run(*replay_command(trace, address, "--json", *flags))
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["wrong_chunks"] == 0
    return report


@contextlib.contextmanager
def started(command, **options):
    """In a process group of its own, as a shell starts it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def generate(path, *flags):
    assert run(BENCH, "generate", "--output", path, *flags).returncode == 0
    return path


def write_trace(path, *chains):
    lines = (json.dumps({"input_length": 512 * len(ids), "hash_ids": list(ids)}) for ids in chains)
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def trace(tmp_path):
    return generate(tmp_path / "chat.jsonl")


def lru_hit_rate(trace, capacity):
    """A cache of `capacity` chunks that evicts the tail of the least recently used prompt."""
    held = OrderedDict()
    hits = tokens = 0
    for request in map(json.loads, trace.read_text().splitlines()):
        ids = request["hash_ids"][: request["input_length"] // 512]
        hits += next((i for i, chunk in enumerate(ids) if chunk not in held), len(ids))
        tokens += request["input_length"]
        for chunk in reversed(ids):
            held[chunk] = True
            held.move_to_end(chunk)
        while len(held) > capacity:
            held.popitem(last=False)
    return 512 * hits / tokens


@pytest.mark.parametrize("transport", ["address", "tcp_address"])
@pytest.mark.parametrize("chunks", [128, 320])
def test_the_hit_rate_is_that_of_an_lru_model(start_daemon, trace, chunks, transport):
    daemon = start_daemon("--policy", "lru", memory=str(chunks * CHUNK_BYTES), tcp=True)
    report = replay(trace, getattr(daemon, transport), "--chunk-bytes", CHUNK_BYTES)
    expected = lru_hit_rate(trace, chunks)
    assert 0.05 < expected < lru_hit_rate(trace, 10**6) - 0.05
    assert report["requests"] == 256
    assert report["hit_rate"] == pytest.approx(expected)
    assert report["hit_tokens"] == daemon.status()["hit_tokens"]


def simulate(trace, chunks, *flags):
    result = run(BENCH, "simulate", "--trace", trace, "--chunks", chunks, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_simulate_agrees_with_an_lru_model_and_is_adaptive_by_default(trace):
    lru = simulate(trace, 200, "--policy", "lru")
    assert (lru["requests"], lru["hit_rate"]) == (256, pytest.approx(lru_hit_rate(trace, 200)))
    default = simulate(trace, 200)
    assert default["policy"] == "adaptive"
    assert default["hit_rate"] > lru["hit_rate"] + 0.02
    table = run(BENCH, "simulate", "--trace", trace, "--chunks", 200).stdout
    assert f"Simulated hit rate: {default['hit_rate']:.2%}" in table


def test_a_pool_adds_its_size_to_an_engines_cache(start_daemon, tmp_path):
    trace = generate(tmp_path / "chat.jsonl", "--conversations", 100)
    daemon = start_daemon(memory=str(300 * CHUNK_BYTES))
    flags = "--chunk-bytes", CHUNK_BYTES, "--engine-chunks", 300
    report = replay(trace, daemon.address, *flags)
    either, both = (simulate(trace, chunks)["hit_rate"] for chunks in (300, 600))
    assert both > either + 0.1
    assert report["engine_hit_rate"] == pytest.approx(either, abs=0.06)
    assert report["hit_rate"] > either + 0.6 * (both - either)
    simulated = simulate(trace, 300, "--engine-chunks", 300)
    assert report["hit_rate"] == pytest.approx(simulated["hit_rate"], abs=0.03)
    assert 0 < daemon.status()["tiers"][0]["offered_bytes"] <= report["offered_bytes"]


def test_an_engine_that_stops_offers_what_the_pool_had_no_room_for(start_daemon, tmp_path):
    daemon = start_daemon("--policy", "lru", memory=str(8 * CHUNK_BYTES))
    flags = "--chunk-bytes", CHUNK_BYTES
    replay(write_trace(tmp_path / "old.jsonl", range(8)), daemon.address, *flags)
    new = write_trace(tmp_path / "new.jsonl", range(100, 104))
    assert replay(new, daemon.address, *flags, "--engine-chunks", 100)["stored_bytes"] == 0
    assert replay(new, daemon.address, *flags)["hit_rate"] == 1


def test_a_pool_with_room_keeps_copies_and_needs_no_offers(start_daemon, trace):
    daemon = start_daemon(memory=str(4000 * CHUNK_BYTES))
    flags = "--chunk-bytes", CHUNK_BYTES, "--engine-chunks", 4000, "--concurrency", 4
    first = replay(trace, daemon.address, *flags)
    assert first["dropped_chunks"] == 0
    assert daemon.status()["tiers"][0]["offered_bytes"] == 0
    assert replay(trace, daemon.address, *flags)["stored_bytes"] == 0


def test_an_engine_that_is_smaller_than_a_prompt_holds_its_head(tmp_path):
    trace = write_trace(tmp_path / "long.jsonl", range(10), range(10))
    report = simulate(trace, 20, "--engine-chunks", 4)
    assert (report["engine_hit_rate"], report["hit_rate"]) == (0.2, 0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs --chunks N"),
        ("--chunks 0", "'0' is no whole number from 1"),
        ("--chunks 9 --policy fifo", "use one of: adaptive, lru, arc"),
    ],
)
def test_simulate_names_a_bad_argument(trace, flags, message):
    result = run(BENCH, "simulate", "--trace", trace, *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("policy", ["adaptive", "lru", "arc"])
def test_the_daemon_and_its_curve_agree_with_the_simulator(start_daemon, tmp_path, policy):
    chunks = 400
    trace = generate(tmp_path / "chat.jsonl", "--conversations", 100)
    daemon = start_daemon("--policy", policy, memory=str(chunks * CHUNK_BYTES))
    report = replay(trace, daemon.address)
    expected = simulate(trace, chunks, "--policy", policy)
    assert report["hit_rate"] == pytest.approx(expected["hit_rate"], abs=0.01)

    looked_up = daemon.status()["lookup_tokens"]  # Only whole chunks reach the daemon.
    curve = daemon.tier("memory")["hit_rate_curve"]
    assert [point["scale"] for point in curve] == [0.5, 1, 2, 4, 8]
    for point in curve:
        full = simulate(trace, point["capacity_bytes"] // CHUNK_BYTES, "--policy", policy)
        assert point["hit_rate"] == pytest.approx(full["hit_tokens"] / looked_up, abs=0.02)
    gauge = daemon.metrics()['kvloft_tier_estimated_hit_ratio{tier="memory",scale="2"}']
    assert gauge == pytest.approx(curve[2]["hit_rate"])
    table = run(BIN_DIR / "kvloft", "status", "--address", daemon.address).stdout
    assert f"{curve[2]['hit_rate']:.1%} at 12.5 MiB" in table


def test_hits_and_bandwidth_are_given_for_each_tier(start_daemon, trace):
    daemon = start_daemon(memory=str(256 * CHUNK_BYTES), disk="64MiB")
    report = replay(trace, daemon.address)
    assert [tier["type"] for tier in report["tiers"]] == ["memory", "disk"]
    for tier in report["tiers"]:
        assert tier["hit_tokens"] == daemon.tier(tier["type"])["hit_tokens"] > 0
        assert tier["load_bytes_per_second"] > 0
    assert sum(tier["hit_rate"] for tier in report["tiers"]) == pytest.approx(report["hit_rate"])


def test_concurrent_requests_are_each_played_once(daemon, trace):
    report = replay(trace, daemon.address, "--concurrency", 8)
    assert report["requests"] == 256
    assert 0.5 < report["hit_rate"] <= lru_hit_rate(trace, 10**6)
    assert report["hit_tokens"] == daemon.status()["hit_tokens"]


def test_another_run_verifies_what_the_first_stored(daemon, tmp_path):
    trace = write_trace(tmp_path / "t.jsonl", [1, 2], [3, 4, 5])
    assert replay(trace, daemon.address, "--read-only")["hit_rate"] == 0
    assert replay(trace, daemon.address, "--last", 1)["hit_rate"] == 0
    assert replay(trace, daemon.address, "--read-only")["hit_rate"] == pytest.approx(3 / 5)
    assert replay(trace, daemon.address, "--namespace", "other")["hit_rate"] == 0


@pytest.mark.parametrize("transport", ["address", "tcp_address"])
def test_a_prompt_larger_than_the_window_moves_in_parts(start_daemon, tmp_path, transport):
    daemon = start_daemon(tcp=True)
    trace = write_trace(tmp_path / "t.jsonl", range(19))
    # Each of 256 players gets a window of 1 MiB.
    flags = ["--concurrency", 256, "--chunk-bytes", 250_001]
    assert replay(trace, getattr(daemon, transport), *flags)["stored_bytes"] == 19 * 250_001
    assert replay(trace, getattr(daemon, transport), *flags)["hit_rate"] == 1


@pytest.mark.parametrize("transport", ["address", "tcp_address"])
def test_one_wrong_bit_fails_the_run(start_daemon, tmp_path, transport):
    daemon = start_daemon(tcp=True)
    trace = write_trace(tmp_path / "t.jsonl", [5, 6, 7])
    replay(trace, daemon.address)
    with kvloft.connect(daemon.address, timeout=20) as client:
        keys = client.open("keys", chunk_bytes=4096, chunk_tokens=2).keys([5, 0, 6, 0, 7, 0])
        good = client.open("kvloft-bench", chunk_bytes=CHUNK_BYTES, chunk_tokens=512).get(keys)
        good[1] = good[1][:-1] + bytes([good[1][-1] ^ 1])
        assert client.open("bad", chunk_bytes=CHUNK_BYTES, chunk_tokens=512).put(keys, good) == 3
    result = run(*replay_command(trace, getattr(daemon, transport), "--json", "--namespace", "bad"))
    assert result.returncode == 1
    assert json.loads(result.stdout)["wrong_chunks"] == 1
    assert "wrong bytes" in result.stderr


@pytest.fixture
def long_trace(tmp_path):
    return generate(tmp_path / "long.jsonl", "--conversations", 600)


def test_a_replay_goes_on_after_the_daemon_is_killed(start_daemon, long_trace):
    daemon = start_daemon(disk="256MiB")
    with started(replay_command(long_trace, daemon.address, "--json")) as bench:
        wait_until(lambda: daemon.status()["hit_tokens"])
        daemon.kill()
        assert "lost the daemon" in bench.stderr.readline()
        daemon.start()
        report = json.loads(bench.communicate(timeout=200)[0])
    assert bench.returncode == 0
    assert (report["requests"], report["wrong_chunks"]) == (4800, 0)
    assert report["interrupted_requests"] == 1
    assert report["hit_rate"] == pytest.approx(lru_hit_rate(long_trace, 10**6), abs=0.02)


def test_a_replay_gives_up_on_a_daemon_that_stays_away(daemon, long_trace):
    with started(replay_command(long_trace, daemon.address, "--timeout", "2s")) as bench:
        wait_until(lambda: daemon.status()["hit_tokens"])
        daemon.kill()
        errors = bench.communicate(timeout=60)[1]
    assert bench.returncode == 1
    assert "of 4800 requests" in errors
    assert daemon.address in errors


def test_progress_shows_on_a_terminal_only(daemon, tmp_path):
    command = replay_command(write_trace(tmp_path / "t.jsonl", [1], [1]), daemon.address)
    piped = run(*command)
    assert piped.stderr == ""
    assert "50.00%" in piped.stdout
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=stderr, timeout=60, check=True)
        os.write(terminal, b"end")
        assert b"1/2" in shown.read(4096)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("", 2, "subcommand"),
        ("replay", 2, "--trace"),
        ("replay --trace none.jsonl", 2, "none.jsonl: No such file"),
        ("replay --trace bad.jsonl", 2, "bad.jsonl:2: hash_ids is missing"),
        ("replay --trace good.jsonl --chunk-bytes 100", 2, "4 KiB to 256 MiB"),
        ("replay --trace good.jsonl --chunk-bytes big", 2, "--chunk-bytes"),
        ("replay --trace good.jsonl --concurrency 0", 2, "--concurrency"),
        ("replay --trace good.jsonl --timeout soon", 2, "--timeout"),
        ("replay --trace good.jsonl --address nowhere", 2, "HOST:PORT"),
        ("replay --trace good.jsonl --jsn", 2, "'--jsn'"),
        ("replay --trace good.jsonl", 1, "none.sock"),
        ("generate --output none/t.jsonl", 2, "none/t.jsonl"),
        ("transfer --size 1MiB", 2, "--size"),
        ("transfer --only nothing", 2, "--only"),
        ("transfer --disk-path none", 2, "--disk-path none"),
    ],
)
def test_bad_input_gets_its_cause_and_exit_status(tmp_path, arguments, status, cause):
    good = write_trace(tmp_path / "good.jsonl", [1])
    (tmp_path / "bad.jsonl").write_text(good.read_text() + '\n{"input_length": 5}')
    env = os.environ | {"KVLOFT_ADDRESS": "unix://none.sock"}
    result = run(BENCH, *arguments.split(), cwd=tmp_path, env=env)
    assert (result.returncode, result.stdout) == (status, "")
    assert cause in result.stderr


def tables(output):
    """The hit rates of each table that the demo printed, by tier."""
    rows = [line.split() for line in output.splitlines()]
    rates = [(row[0], float(row[1][:-1])) for row in rows if len(row) > 1 and row[1].endswith("%")]
    return dict(rates[:3]), dict(rates[3:])


def test_the_demo_shows_hits_on_both_tiers_before_and_after_a_crash(tmp_path):
    result = run(DEMO, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert (result.returncode, result.stderr) == (0, "")
    before, after = tables(result.stdout)
    assert min(before["memory"], before["disk"], after["memory"], after["disk"]) > 0
    assert after["total"] > 90
    assert list(tmp_path.iterdir()) == []


def test_the_demo_reports_a_bad_trace_and_cleans_up(tmp_path):
    trace = tmp_path / "bad.jsonl"
    trace.write_text("not a trace")
    result = run(DEMO, "--trace", trace, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert result.returncode == 2
    assert "bad.jsonl:1: not JSON" in result.stderr
    assert list(tmp_path.iterdir()) == [trace]


def test_an_interrupted_demo_leaves_no_process_or_folder(tmp_path, long_trace):
    with started([DEMO, "--trace", long_trace], env=os.environ | {"TMPDIR": str(tmp_path)}) as demo:
        assert any(line.startswith("2. ") for line in demo.stdout)
        children = Path(f"/proc/{demo.pid}/task/{demo.pid}/children").read_text().split()
        daemon = Path(f"/proc/{children[0]}")
        words = (daemon / "cmdline").read_text().split("\0")
        pool = Path(words[words.index("--memory-path") + 1])
        assert pool.exists()
        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(60) == 130
    assert not daemon.exists()
    assert not pool.exists()
    assert list(tmp_path.iterdir()) == [long_trace]
