#!/usr/bin/env bash
# Prints kvloft's bandwidth beside the hardware's. Takes the options of `kvloft-bench transfer`.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
exec "${KVLOFT_BIN_DIR:-$root/build/bin}/kvloft-bench" transfer "$@"
