"""Runs the scheduled vLLM tests on the GPU, and then those that failed once more, one at a time.

Many engines and daemons share the GPU in the first run, which may be too slow for a test's
timeouts. The second run helps to tell that from a fault, and does not change the exit status.
"""

import os
import subprocess
import sys
from pathlib import Path

from findings import STAND_IN

ROOT = Path(__file__).parents[3]
TESTS_FAILED = 1  # An exit status of pytest's.


def _pytest(workers: int, *options: str) -> int:
    environment = os.environ | {
        "PYTHONPATH": f"{ROOT / 'vllm-packages'}:{os.environ['PYTHONPATH']}",
        "KVLOFT_TEST_VLLM": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "VLLM_CACHE_ROOT": str(ROOT / "vllm-cache"),
        "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",  # Or an import would compile C++.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-o", "testpaths=tests/vllm/scheduled"]
    command += ["-p", "kv_on_device", "-p", "xdist.plugin", f"--numprocesses={workers}"]
    command += ["-p", "pytest_timeout", f"--timeout={600 if STAND_IN else 100}"]
    # The first has no KV cache, and the second simulates a GPU's memory of its own.
    command += [f"--ignore-glob=*/test_scheduled_{name}.py" for name in ("inputs", "capacity")]
    command += ["--maxschedchunk=1", "--quiet", "--show-capture=no", "--tb=short", *options]
    return subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode


if __name__ == "__main__":
    # Each worker has a daemon, and each of the two has a CUDA context.
    status = _pytest(min(len(os.sched_getaffinity(0)), 8))
    if status == TESTS_FAILED:
        _pytest(1, "--last-failed")
    sys.exit(status)
