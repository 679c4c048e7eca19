#!/usr/bin/env bash
# Runs one part of the GPU bundle, and exits with 0 if all its checks pass, whatever their speed.
#
#   run.sh [CHECK...]              on a machine with an NVIDIA GPU
#   run.sh --stand-in [CHECK...]   a rehearsal without one, which proves nothing about a GPU
#
# The results go to one archive in $OUT, or else in the current folder. $PYTHON names the
# interpreter. The part unpacks itself in $TMPDIR, or else /var/tmp, and keeps its disk tier there.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
out=$(realpath -m "${OUT:-.}")
mkdir -p "$out"

export TMPDIR=${TMPDIR:-/var/tmp}
root=$(mktemp -d "$TMPDIR/kvloft-XXXX")
trap 'rm -rf "$root"' EXIT
for archive in "$here"/*.tar.gz; do tar -xzf "$archive" -C "$root"; done
chmod 755 "$root" # Some checks run as other users.

if [[ ${1:-} == --stand-in ]]; then
  shift
  export KVLOFT_BUNDLE_STAND_IN=1
  export LD_LIBRARY_PATH=$root/bin/cuda-stand-in${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
export KVLOFT_BIN_DIR=$root/bin PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1
export PYTHONPATH=$root/tests/cuda/bundle:$root/tests/cuda:$root/tests:$root/packages
# Nothing is to find a daemon that the machine may already have.
export KVLOFT_ADDRESS=unix://$root/no-daemon

"$python" "$root/tests/cuda/bundle/run_part.py" "$(<"$here/part")" "$out" "$SECONDS" "$@"
