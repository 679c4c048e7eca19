#!/usr/bin/env bash
# Runs the tests in this folder with the newest vLLM, and with the older ones at which support
# changes. Arguments go to pytest. KVLOFT_TEST_VLLM_VERSIONS names fewer: versions, or "newest".
# The daemon must be built: in build/bin, or in $KVLOFT_BIN_DIR.
set -euo pipefail

NEWEST=0.36.0
# The others are the oldest supported one, and the first with which hybrid models are served.
declare -A WHEEL_SHA256=(
  [0.24.0]=2d2831aeba311292250df0132dbc4d8e9f42c654536eaec48e6fe58acb1822cf
  [0.30.0]=ef52ee58c410ead0b8afb190838fa4cbcb52075596f67862a03859d984966ac4
  [0.36.0]=5c3646be753395bb16f0f393ff9d9c4b2200037fa76ecf3438d0cbc8d08ca675
)

cd "$(dirname "${BASH_SOURCE[0]}")/../../.."
python=build/vllm/bin/python

# The makers' wheel is built for CUDA, and these tests need only its Python.
install_wheel() {
  local folder=build/vllm-$1
  [[ ! -d $folder ]] || return 0
  if [[ -z ${WHEEL_SHA256[$1]:-} ]]; then
    echo "run.sh: vLLM $1 is none of ${!WHEEL_SHA256[*]}" >&2
    exit 2
  fi
  rm -rf "$folder.partial"
  "$python" -m pip install --quiet --root-user-action=ignore --no-deps --no-compile \
    --target "$folder.partial" -r <(echo "vllm==$1 --hash=sha256:${WHEEL_SHA256[$1]}")
  find "$folder.partial" -name '*.so' -delete
  mv "$folder.partial" "$folder"
}

tests/vllm/install.sh --no-kernels build/vllm
read -ra versions <<<"${KVLOFT_TEST_VLLM_VERSIONS:-${!WHEEL_SHA256[*]}}"
versions=("${versions[@]/newest/$NEWEST}")
older=()
for version in "${versions[@]}"; do
  install_wheel "$version"
  if [[ $version != "$NEWEST" ]]; then older+=("$PWD/build/vllm-$version"); fi
done

export KVLOFT_TEST_VLLM=1
status=0
for version in "${versions[@]}"; do
  upgrades_from=
  if [[ $version == "$NEWEST" ]]; then upgrades_from=$(IFS=: && echo "${older[*]}"); fi
  KVLOFT_TEST_OLDER_VLLM=$upgrades_from \
    PYTHONPATH=$PWD/build/vllm-$version:$PWD/client/python${PYTHONPATH:+:$PYTHONPATH} \
    "$python" -m pytest -o testpaths=tests/vllm/scheduled "$@" || status=1
done
exit $status
