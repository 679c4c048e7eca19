#!/usr/bin/env bash
# Runs the tests in this folder with the newest vLLM, and with the older ones at which support
# changes. Arguments go to pytest. tests/vllm/run.sh installs the newest, and then calls this.
set -euo pipefail

# The oldest supported version, and the first that survives a failed load of several groups.
declare -A WHEEL_SHA256=(
  [0.24.0]=2d2831aeba311292250df0132dbc4d8e9f42c654536eaec48e6fe58acb1822cf
  [0.30.0]=ef52ee58c410ead0b8afb190838fa4cbcb52075596f67862a03859d984966ac4
)

cd "$(dirname "${BASH_SOURCE[0]}")/../../.."
python=build/vllm/bin/python

# The makers' wheel is built for CUDA, and these tests need only its Python.
install_older() {
  local folder=build/vllm-$1
  [[ ! -d $folder ]] || return 0
  rm -rf "$folder.partial"
  "$python" -m pip install --quiet --root-user-action=ignore --no-deps --no-compile \
    --target "$folder.partial" -r <(echo "vllm==$1 --hash=sha256:${WHEEL_SHA256[$1]}")
  find "$folder.partial" -name '*.so' -delete
  mv "$folder.partial" "$folder"
}

older=()
for version in "${!WHEEL_SHA256[@]}"; do
  install_older "$version"
  older+=("$PWD/build/vllm-$version")
done

export KVLOFT_TEST_VLLM=1
status=0
KVLOFT_TEST_OLDER_VLLM=$(IFS=: && echo "${older[*]}") \
  "$python" -m pytest -o testpaths=tests/vllm/scheduled "$@" || status=1
for folder in "${older[@]}"; do
  PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} \
    "$python" -m pytest -o testpaths=tests/vllm/scheduled "$@" || status=1
done
exit $status
