"""The Python client's CUDA registration, on a GPU if there is one and on the stand-in if not."""

import json
import os
import subprocess
import sys
from pathlib import Path

from daemon import BIN_DIR

import kvloft

FOLDER = Path(__file__).parent


def has_gpu():
    doctor = subprocess.run(
        [BIN_DIR / "kvloft", "doctor", "--json", "--address", f"unix://{FOLDER}/no-daemon"],
        capture_output=True,
        check=False,
    )
    findings = json.loads(doctor.stdout)["findings"]
    return any(each["check"] == "driver" and each["severity"] == "ok" for each in findings)


def run(script, on_stand_in):
    """In a process of its own, which is what loads the driver."""
    environment = os.environ | {"PYTHONPATH": f"{FOLDER.parent}:{Path(kvloft.__file__).parents[1]}"}
    if on_stand_in:
        environment["LD_LIBRARY_PATH"] = str(BIN_DIR / "cuda-stand-in")
        environment.pop("CUDA_VISIBLE_DEVICES", None)
    result = subprocess.run(
        [sys.executable, FOLDER / script],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_device_pointers_come_back_exactly():
    assert "5 chunks came back exactly" in run("driver_round_trip.py", not has_gpu())


def test_virtual_memory_comes_back_exactly_and_is_freed_by_a_sleep():
    assert "sleep freed the memory" in run("vmm_round_trip.py", not has_gpu())


def test_memory_that_one_tenant_has_registered_is_refused_to_another():
    assert "only for its tenant" in run("foreign_handle.py", not has_gpu())


def test_a_failed_gpu_fails_the_health_check_and_turns_the_client_to_staging():
    assert "served again" in run("sticky_error.py", on_stand_in=True)


def test_a_lack_of_threads_costs_only_that_registration():
    said = run("out_of_threads.py", on_stand_in=True)
    assert "cannot start a thread" in said
    assert "registered afterwards" in said


def test_the_gpu_rows_say_why_they_cannot_run():
    def bench(*flags):
        return subprocess.run(
            [sys.executable, FOLDER / "gpu_bench.py", *flags],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            capture_output=True,
            text=True,
            check=False,
        )

    rows = json.loads(bench().stdout)
    assert len(rows) == 3
    assert all(row["ours"] == [] and "NVIDIA driver" in row["note"] for row in rows)
    assert "cannot run" in bench("--required").stderr
