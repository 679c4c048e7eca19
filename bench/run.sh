#!/usr/bin/env bash
# `./dev bench`: the table, or with a first word of vllm, restart or shared, that measurement.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
module=suite
case ${1:-} in
  restart | shared) exec "${KVLOFT_BIN_DIR:-$root/build/bin}/kvloft-bench" "$@" ;;
  vllm) module=suite.serving && shift ;;
esac
PYTHONPATH=$root/bench exec "$root/build/venv/bin/python" -m "$module" "$@"
