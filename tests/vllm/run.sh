#!/usr/bin/env bash
# Installs vLLM for the CPU and runs the engine tests in it. Arguments go to pytest.
# Without any, the tests in scheduled/ follow.
# The daemon must be built: in build/bin, or in $KVLOFT_BIN_DIR.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/../.."
python=build/vllm/bin/python

tests/vllm/install.sh build/vllm
"$python" -m pip install --quiet --root-user-action=ignore --no-warn-script-location \
  --no-build-isolation --editable client/python
"$python" -m pip install --quiet --root-user-action=ignore --no-deps nixl==1.5.2 nixl-cu12==1.5.2
# AIPerf wants other versions of some of vLLM's packages.
[[ -x build/aiperf/bin/pip ]] || python3 -m venv build/aiperf
build/aiperf/bin/pip install --quiet --no-compile aiperf==0.13.0

status=0
need_torch="tests/python/test_staged_path.py tests/examples/test_two_rank_engine.py"
need_torch+=" tests/cuda/test_bad_driver.py"
KVLOFT_TEST_VLLM=1 "$python" -m pytest -o testpaths="tests/vllm $need_torch" -v "$@" || status=1
if (($# == 0)); then tests/vllm/scheduled/run.sh || status=1; fi
exit $status
