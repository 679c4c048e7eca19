"""Measuring storage and prefill, and playing a trace against a server."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
from daemon import BIN_DIR, free_port, wait_until

from completions_server import running_engine
from model_shapes import MODELS
from planner import plan, play, run, write_model, write_trace

QUICK = ["--probe-size", "36MiB", "--probe-time", "100ms"]


@pytest.fixture
def engine():
    with running_engine() as server:
        yield server


@pytest.fixture
def trace(tmp_path):
    """Of 3,500 tokens, 1,536 of which come twice."""
    return write_trace(tmp_path / "t", [([1], 0), ([1, 2], 404), ([1, 2, 3], 0), ([], 24)])


def test_a_folder_is_measured_and_left_as_it_was(qwen):
    planned = plan(qwen, "--tier", f"type=disk,path={qwen}/new/kvloft", *QUICK)
    assert planned["notes"] == [f"{qwen}/new/kvloft does not exist, so {qwen} was measured."]
    (disk,) = planned["tiers"][1:]
    assert disk["source"] == "measured"
    assert 0 < disk["p50_seconds"] <= disk["p99_seconds"]
    assert disk["read_bytes_per_second"] > 0
    assert os.listdir(qwen) == ["config.json"]


def scratch_flags(pid, folder):
    flags = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(fd).startswith(f"{folder}/"):
                flags.append(int(Path(f"/proc/{pid}/fdinfo/{fd.name}").read_text().split()[3], 8))
    return flags


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_probe_leaves_nothing(qwen, tmp_path, how):
    folder = tmp_path / "drive"
    folder.mkdir()
    command = [BIN_DIR / "kvloft", "plan", "--model", qwen, "--tier", f"type=disk,path={folder}"]
    with subprocess.Popen([*command, "--probe-size", "36MiB", "--probe-time", "60s"]) as probe:
        try:
            wait_until(
                lambda: (
                    [f & os.O_DIRECT for f in scratch_flags(probe.pid, folder)]
                    == [os.O_DIRECT] * 16
                ),
                "16 files with direct I/O",
            )
        finally:
            probe.send_signal(how)
    assert os.listdir(folder) == []


def test_a_bucket_is_measured_and_left_empty_even_if_interrupted(tmp_path, minio):
    bucket = minio.new_bucket()
    model = write_model(tmp_path, MODELS["qwen3-8b"] | {"num_hidden_layers": 1})
    flags = ["--tier", f"type=s3,url=s3://{bucket}/kv,endpoint={minio.endpoint},size=1GB"]
    flags += ["--probe-size", "2MiB", "--probe-time"]
    s3 = plan(model, *flags, "100ms", env=minio.env)["tiers"][1]
    assert (s3["source"], s3["p99_seconds"] > 0, minio.sizes(bucket)) == ("measured", True, {})
    command = [BIN_DIR / "kvloft", "plan", "--model", model, *flags, "60s"]
    with subprocess.Popen(command, env=os.environ | minio.env) as probe:
        try:
            wait_until(lambda: minio.sizes(bucket), "scratch objects")
        finally:
            probe.terminate()
    assert (probe.returncode, minio.sizes(bucket)) == (1, {})


def test_a_bucket_is_measured_to_the_end_under_nohup(tmp_path, minio):
    bucket = minio.new_bucket()
    model = write_model(tmp_path, MODELS["qwen3-8b"] | {"num_hidden_layers": 1})
    command = ["nohup", BIN_DIR / "kvloft", "plan", "--model", model, "--probe-size", "2MiB"]
    command += ["--tier", f"type=s3,url=s3://{bucket}/kv,endpoint={minio.endpoint},size=1GB"]
    command += ["--probe-time", "2s"]
    with subprocess.Popen(command, env=os.environ | minio.env, stdout=subprocess.DEVNULL) as probe:
        wait_until(lambda: probe.poll() is not None or minio.sizes(bucket), "scratch objects")
        probe.send_signal(signal.SIGHUP)
    assert (probe.returncode, minio.sizes(bucket)) == (0, {})


def test_prefill_is_measured_on_prompts_that_no_cache_has(qwen, engine):
    engine.seconds_per_token = 2e-5
    points = plan(qwen, "--server", engine.url + "/v1/")["prefill"]
    assert [point["tokens"] for point in points] == [16, 512, 1024, 2048]
    assert all(p["source"] == "measured" and p["seconds"] > 2e-5 * p["tokens"] for p in points)
    assert {cached for _, cached in engine.prompts} == {0}


def test_a_prompt_that_the_server_would_refuse_gets_a_note(qwen, engine):
    def noted(*flags):
        notes = plan(qwen, "--server", engine.url, *flags)["notes"]
        return any("its max_model_len is 2049" in note for note in notes)

    workload = ["--gpu-kv", "1GB", "--users", 2, "--context"]
    assert (noted(), noted(*workload, 2048), noted(*workload, 2049)) == (False, False, True)


def test_a_server_that_refuses_is_quoted(qwen, engine, tmp_path):
    def error(*flags, env=None):
        return run("kvloft", "plan", "--model", qwen, *flags, env=env).stderr

    assert "check that the server runs" in error("--server", f"127.0.0.1:{free_port()}")
    assert "lists no model named x" in error("--server", engine.url, "--served-model", "x")
    for tokens, message in [(13, "answered 400: .*unlucky"), (3000, "the server takes 2049")]:
        path = write_trace(tmp_path / "t", [([7] * (tokens // 512), tokens % 512)])
        with pytest.raises(AssertionError, match=message):
            play(path, engine.url)
    engine.key = "secret"
    assert "$KVLOFT_SERVER_API_KEY" in error("--server", engine.url)
    assert error("--server", engine.url, env={"KVLOFT_SERVER_API_KEY": "secret"}) == ""


def test_a_trace_is_played_with_its_prefixes_at_a_share_of_the_service_rate(engine, trace):
    engine.seconds_per_token = 5e-5
    played = play(trace, engine.url, "--load", 0.5)
    assert played["service_rate"] < 4 / (1964 * 5e-5)
    assert played["rate"] == pytest.approx(played["service_rate"] / 2)
    assert sorted(length for length, _ in engine.prompts[4:]) == [24, 512, 1428, 1536]
    assert played["hit_rate"] == pytest.approx(1536 / 3500)
    assert engine.arrivals[-1] - engine.arrivals[3] > 3 / played["rate"]


def warnings(played):
    return [warning.partition(":")[0] for warning in played["warnings"]]


def test_queueing_is_warned_of(engine, tmp_path):
    engine.seconds_per_token = 1e-4
    many = write_trace(tmp_path / "many", [([number], 0) for number in range(12)])
    assert "queueing" in warnings(play(many, engine.url, "--service-rate", 1000))
    one = write_trace(tmp_path / "one", [([1], 0)])
    assert warnings(play(one, engine.url, "--service-rate", 1000)) == []


def test_a_warm_cache_is_warned_of(engine, trace):
    flags = ["--service-rate", 10, "--seed", 1]
    assert "warm cache" not in warnings(play(trace, engine.url, *flags))
    assert "warm cache" in warnings(play(trace, engine.url, *flags))


def test_a_hit_rate_that_the_server_keeps_to_itself_is_unknown(engine, trace):
    engine.reports_hits = False
    played = play(trace, engine.url, "--service-rate", 100)
    assert played["hit_rate"] is None
    assert "--enable-prompt-tokens-details" in played["warnings"][-1]
