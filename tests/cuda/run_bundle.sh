#!/usr/bin/env bash
# The run.sh of a GPU bundle: runs every GPU check, and exits 0 if all pass.
#
#   ./run.sh              on a machine with an NVIDIA GPU
#   ./run.sh --stand-in   a rehearsal without one, which proves nothing about a GPU
#
# $OUT names a folder for the results. $PYTHON names an interpreter that has torch and grpcio.
set -uo pipefail

root=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
torch_device=cuda
size_mib=256
bench=(--required)
case "$*" in
  "") ;;
  --stand-in)
    export LD_LIBRARY_PATH=$root/bin/cuda-stand-in${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
    torch_device=cpu
    size_mib=16
    bench=(--device cpu --chunks 1 --rounds 1)
    ;;
  *)
    echo "usage: [OUT=FOLDER] [PYTHON=INTERPRETER] $0 [--stand-in]" >&2
    exit 2
    ;;
esac

export KVLOFT_BIN_DIR=$root/bin PYTHONPATH=$root/python${PYTHONPATH:+:$PYTHONPATH}
export PYTHONDONTWRITEBYTECODE=1 PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=python

out=${OUT:-}
if [[ -z $out ]]; then
  out=$(mktemp -d) || exit 1
  trap 'rm -rf "$out"' EXIT
fi
mkdir -p "$out" || exit 1

# The doctor's pool is twice its transfers, and a container's /dev/shm may be small.
room_mib=$(($(stat -f -c '%a * %S' /dev/shm) >> 20))
((room_mib >= 4 * size_mib)) || size_mib=$((room_mib / 4))

summary=""
failed=0

# check FILE SECONDS COMMAND...: keeps the command's output in FILE.
check() {
  local file=$1 limit=$2 start=$SECONDS verdict=passed
  shift 2
  echo "== $file"
  if ! timeout --kill-after=5 "$limit" "$@" | tee "$out/$file"; then
    verdict=FAILED
    failed=1
  fi
  summary+="$verdict  $file ($((SECONDS - start)) s of at most $limit)"$'\n'
}

{
  uname -srm
  "$root/bin/kvloft" --version
  "$root/bin/kvloft" doctor
  if command -v nvidia-smi >/dev/null; then timeout 20 nvidia-smi; fi
} 2>&1 | tee "$out/machine.txt"

# The tests would turn to the stand-in by themselves, so this is what fails where there is no GPU.
check doctor.json 120 "$root/bin/kvloft" doctor --gpu --json --size "${size_mib}MiB"
logged=(sh -c 'exec "$@" 2>&1' sh)
check cuda_test.log 150 "${logged[@]}" "$root/bin/cuda_test" --gtest_brief=1
check cuda_faults_test.log 90 "${logged[@]}" "$root/bin/cuda_faults_test" --gtest_brief=1
check python.log 60 "${logged[@]}" "$python" "$root/python/driver_round_trip.py"
check vmm.log 90 "${logged[@]}" "$python" "$root/python/vmm_round_trip.py"
check torch.log 90 "${logged[@]}" "$python" "$root/python/torch_round_trip.py" "$torch_device"
check bench.json 240 "$python" "$root/python/gpu_bench.py" "${bench[@]}"

echo "== summary.txt"
{
  grep '^cuda ' "$out/machine.txt"
  printf '%s' "$summary"
} | tee "$out/summary.txt"
exit "$failed"
