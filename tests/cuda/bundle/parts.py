"""The parts of the bundle, and the checks that each runs in order."""

import sys
from pathlib import Path
from typing import NamedTuple

from findings import STAND_IN

HERE = Path(__file__).parent
BIN = HERE.parents[2] / "bin"


class Check(NamedTuple):
    name: str
    share_s: int
    """It may take this long, and whatever the checks before it have left of their shares."""
    command: tuple[object, ...]


def _script(name: str, share_s: int, script: str, *arguments: str) -> Check:
    return Check(name, share_s, (sys.executable, HERE / script, *arguments))


# It runs first in each part, so its share pays for a cold start.
_TORCH = _script("torch", 30, "device.py")
_FORCED_WAYS = ("batch", "strided-batch", "2d", "single")
_BENCH = ("--device", "cpu", "--chunks", "1") if STAND_IN else ("--required",)
_DOCTOR = ("--gpu", "--json", "--size", "16MiB" if STAND_IN else "256MiB")

PARTS = {
    "driver": [
        _TORCH,
        # The tests would turn to the stand-in by themselves, so this is what fails without a GPU.
        Check("doctor", 20, (BIN / "kvloft", "doctor", *_DOCTOR)),
        _script("driver-round-trip", 8, "../driver_round_trip.py"),
        _script("vmm-round-trip", 12, "../vmm_round_trip.py"),
        _script("torch-round-trip", 15, "torch_round_trip.py"),
        _script("driver-without-context", 8, "without_context.py", "driver_round_trip"),
        _script("vmm-without-context", 12, "without_context.py", "vmm_round_trip"),
        _script("torch-without-context", 15, "without_context.py", "torch_round_trip"),
        _script("other-users", 30, "other_users.py"),
        _script("row-widths", 25, "driver_questions.py", "widths"),
        _script("background-pinning", 10, "driver_questions.py", "pinning"),
        _script("overlap-flag", 20, "driver_questions.py", "overlap"),
        _script("bench", 30, "../gpu_bench.py", "--rounds", "1" if STAND_IN else "3", *_BENCH),
        Check("cuda_faults_test", 20, (BIN / "cuda_faults_test", "--gtest_brief=1")),
        Check("cuda_test", 45, (BIN / "cuda_test", "--gtest_brief=1")),
        # It goes last, because it may leave the GPU hanging.
        _script("repeated-batches", 15, "driver_questions.py", "batches"),
    ],
    "speed": [
        _TORCH,
        _script("copies-auto", 115, "copy_speeds.py", "auto"),
        _script("first-token", 115, "first_token.py"),
        *(_script(f"copies-{way}", 40, "copy_speeds.py", way) for way in _FORCED_WAYS),
        _script("copies-staged", 50, "copy_speeds.py", "staged"),
    ],
    "vllm": [_TORCH, _script("scheduled", 375, "scheduled.py")],
}
