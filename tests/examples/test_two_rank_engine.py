"""examples/two_rank_engine.py, run as its docstring says."""

import importlib.util
import os
import subprocess
import sys

import pytest
from daemon import ROOT

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch"), reason="it needs torch; ./dev test-vllm runs it"
)


def run_engine(daemon):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/two_rank_engine.py"],
        env=os.environ | {"KVLOFT_ADDRESS": daemon.address, "GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=300,
    )
    loaded, logits = output.split("; logits")
    return loaded, [float(logit) for logit in logits.split()]


def test_a_second_run_loads_the_prompt_and_predicts_the_same(daemon):
    loaded, computed = run_engine(daemon)
    assert loaded == "loaded 0 of 200 tokens"
    loaded, restored = run_engine(daemon)
    assert loaded == "loaded 192 of 200 tokens"
    assert daemon.status()["hit_tokens"] == 192
    assert restored == pytest.approx(computed, abs=1e-3)
