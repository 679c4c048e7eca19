#!/usr/bin/env bash
# Runs survey_models.py or survey_copies.py with the newest vLLM:
#   survey.sh models|copies FOLDER [--update]
# The daemon must be built: in build/bin, or in $KVLOFT_BIN_DIR.
set -euo pipefail

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
root=$(realpath "$here/../../..")

# This installs vLLM's Python, and runs no test.
KVLOFT_TEST_VLLM_VERSIONS=newest "$here/run.sh" --version >&2
newest=$(sed -n 's/^NEWEST=//p' "$here/run.sh")

export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1
export VLLM_LOGGING_LEVEL=${VLLM_LOGGING_LEVEL:-ERROR} VLLM_LOGGING_STREAM=ext://sys.stderr
export PYTHONPATH=$root/build/vllm-$newest:$root/client/python:$root/tests:$root/tests/cuda
exec "$root/build/vllm/bin/python" "$here/survey_$1.py" "${@:2}"
