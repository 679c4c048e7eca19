#!/usr/bin/env bash
# Shows that the simulation catches each planted bug, and then runs it on the code as it is.
#
#   run.sh BIN_FOLDER SEEDS JOBS
set -euo pipefail

bin=$1 seeds=$2 jobs=$3

for patch in "$(dirname -- "$0")"/planted/*.patch; do
  bug=$(basename -- "$patch" .patch)
  if output=$("$bin/kvloft-simulation-$bug" 1 40000 2>&1) || [[ $output != *Seed* ]]; then
    printf 'The planted bug "%s" was not caught:\n%s\n' "$bug" "$output" >&2
    exit 1
  fi
  printf '%-9s %s: %s\n' "$bug" "$(grep -o 'Seed [0-9]*' <<<"$output")" "${output#*violation: }" |
    sed -n 1p
done
exec "$bin/kvloft-simulation" 1 "$seeds" "$jobs"
