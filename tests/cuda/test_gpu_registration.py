"""The Python client's CUDA registration, on a GPU if there is one and on the stand-in if not."""

import json
import os
import subprocess
import sys
from pathlib import Path

from daemon import BIN_DIR

FOLDER = Path(__file__).parent


def has_gpu():
    doctor = subprocess.run(
        [BIN_DIR / "kvloft", "doctor", "--json"], capture_output=True, check=True
    )
    return json.loads(doctor.stdout)["cuda"].startswith("driver for CUDA")


def test_device_pointers_come_back_exactly():
    environment = os.environ | {"PYTHONPATH": str(FOLDER.parent)}
    if not has_gpu():
        environment["LD_LIBRARY_PATH"] = str(BIN_DIR / "cuda-stand-in")
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    result = subprocess.run(
        [sys.executable, FOLDER / "driver_round_trip.py"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert "5 chunks came back exactly" in result.stdout
