"""`kvloft plan` against vLLM: its KV cache specs, and a run with and without kvloft."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from daemon import ROOT
from vllm_server import BLOCK_TOKENS, MODEL, VllmServer

from model_shapes import MODELS
from planner import plan, play, write_model, write_trace

CASES = [(name, 1, "auto") for name in MODELS] + [
    ("llama-70b", 4, "fp8"),
    ("llama-70b", 16, "auto"),
    ("mla", 8, "auto"),
    ("uneven-heads", 8, "auto"),
    ("linear-attention", 4, "auto"),
    ("mamba", 2, "auto"),
    ("per-layer", 8, "auto"),
]


@pytest.fixture(scope="module")
def specs(tmp_path_factory):
    output = tmp_path_factory.mktemp("specs") / "specs.json"
    command = [sys.executable, Path(__file__).with_name("kv_specs.py"), json.dumps(CASES), output]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}, check=True)
    return dict(zip(CASES, json.loads(output.read_text()), strict=True))


@pytest.mark.parametrize(("name", "ranks", "kv_dtype"), CASES)
def test_sizes_are_those_of_vllms_own_specs(specs, tmp_path, name, ranks, kv_dtype):
    rank = specs[name, ranks, kv_dtype]
    sized = plan(write_model(tmp_path, MODELS[name]), "--tp", ranks, "--kv-dtype", kv_dtype)
    assert sized["block_bytes"] == 16 * rank["bytes_per_token"]
    assert sized["state_bytes"] == ranks * rank["state_bytes"]
    if ranks == 1:
        assert sized["bytes_per_token"] == rank["bytes_per_token"]
        assert {str(w["tokens"]): w["bytes_per_token"] for w in sized["windows"]} == rank["windows"]


def conversations():
    """Six of three turns each, in random order. vLLM's own cache holds about half of them."""
    rng = random.Random(5)
    order, turns = [user for user in range(6) for _ in range(3)], [0] * 6
    rng.shuffle(order)
    for user in order:
        turns[user] += 1
        yield [10 * user + chunk for chunk in range(turns[user])], rng.randrange(100, 400)


def test_a_run_is_as_predicted_with_and_without_kvloft(start_daemon, tmp_path, record_property):
    trace = write_trace(tmp_path / "trace.jsonl", conversations())
    # On the CPU a request is nearly all prefill, so even a modest load makes them queue.
    pace = ["--load", 0.4, "--sample", 5, "--sample-concurrency", 2]
    with VllmServer() as server:
        url = f"http://127.0.0.1:{server.port}"
        planned = plan(
            *(MODEL, "--kv-dtype", "fp32", "--block-tokens", BLOCK_TOKENS, "--gpu-kv", "256MiB"),
            *("--memory", "1GiB", "--server", url, "--trace", trace),
        )
        runs = [play(trace, url, *pace)]
        print(planned, runs, flush=True)
    with VllmServer(start_daemon(memory="1GiB")) as server:
        runs.append(play(trace, f"http://127.0.0.1:{server.port}", *pace))
    pairs = list(zip(planned["scenarios"], runs, strict=True))
    for predicted, measured in pairs:
        record_property(
            "ttft",
            f"plan, {predicted['name']}: hit rate {predicted['hit_rate']:.1%} predicted and "
            f"{measured['hit_rate']:.1%} measured; mean {predicted['mean_ttft_seconds']:.3f} s "
            f"predicted and {measured['mean_ttft_seconds']:.3f} s measured, of which "
            f"{measured['queued_share']:.0%} queued",
        )
    assert runs[1]["hit_rate"] > runs[0]["hit_rate"] + 0.1, "the workload must need kvloft"
    for predicted, measured in pairs:
        assert predicted["hit_rate"] == pytest.approx(measured["hit_rate"], abs=0.03)
        assert predicted["mean_ttft_seconds"] == pytest.approx(
            measured["mean_ttft_seconds"], rel=0.2
        )
