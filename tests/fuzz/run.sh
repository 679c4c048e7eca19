#!/usr/bin/env bash
# Runs fuzzers side by side, and prints a row for each.
#
#   run.sh BIN_FOLDER WORK_FOLDER SECONDS TARGET...
#
# WORK_FOLDER keeps each target's corpus for the next run, its log, and any input that fails.
set -euo pipefail

bin=$1 work=$2 seconds=$3
shift 3

fuzz() {
  local name=$1 log=$work/$1.log TIMEFORMAT='time %0R %0U %0S' result=clean
  mkdir -p "$work/$name"
  {
    time "$bin/fuzz-$name" -max_total_time="$seconds" -timeout=60 -print_final_stats=1 \
      -entropic_scale_per_exec_time=1 \
      -artifact_prefix="$work/$name-" "$work/$name"
  } >"$log" 2>&1 || result="FAILED: see $log"
  awk -v name="$name" -v result="$result" '
    $3 == "cov:" { edges = $4 }
    $1 == "stat::number_of_executed_units:" { runs = $2 }
    $1 == "time" { wall = $2; cpu = $3 + $4 }
    END { printf "%-12s %7d %7d %11d %7d  %s\n", name, wall, cpu, runs, edges, result }' "$log"
  [[ $result == clean ]]
}

printf '%-12s %7s %7s %11s %7s  %s\n' target 'wall s' 'CPU s' inputs edges result
jobs=() status=0
for name; do
  fuzz "$name" &
  jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job" || status=1; done
exit $status
