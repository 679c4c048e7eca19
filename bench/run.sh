#!/usr/bin/env bash
# Prints kvloft's bandwidth beside the hardware's, its time to restart, and a shared tier's figures.
# With options, which are those of `kvloft-bench transfer`, it prints the bandwidth alone.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bench=${KVLOFT_BIN_DIR:-$root/build/bin}/kvloft-bench
if (($# > 0)); then exec "$bench" transfer "$@"; fi

"$bench" transfer
for chunks in 100000 1000000; do
  echo
  if (($(df --output=avail -k /dev/shm | tail -1) < chunks * 5)); then
    echo "No restart with $chunks chunks: it needs $((chunks * 5 / 1024)) MiB free in /dev/shm."
  else
    "$bench" restart --chunks "$chunks"
  fi
done
echo
if (($(df --output=avail -k /dev/shm | tail -1) < 3 << 20)); then
  echo "No shared tier: it needs 3 GiB free in /dev/shm."
else
  "$bench" shared
fi
