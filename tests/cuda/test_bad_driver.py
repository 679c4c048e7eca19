"""The Python client's fallbacks from direct to staged copies, against the stand-in driver."""

import importlib.util

import pytest
from test_gpu_registration import run


@pytest.mark.skipif(
    importlib.util.find_spec("torch") is None,
    reason="staged copies need torch; run ./dev test-vllm",
)
def test_transfers_survive_a_driver_that_is_slow_fails_or_hangs():
    assert "every transfer was exact" in run("bad_driver.py", on_stand_in=True)
