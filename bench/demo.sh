#!/usr/bin/env bash
# Runs a workload through a daemon, kills the daemon, and shows that the cache has survived.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=${KVLOFT_BIN_DIR:-$root/build/bin}
usage="usage: demo.sh [--trace FILE]"
recent_requests=64
trace=
daemon=
bench=
folders=()

fail() {
  echo "demo: $2" >&2
  exit "$1"
}

step() {
  if [[ -t 1 ]]; then printf '\n\e[1m%s\e[0m\n' "$1"; else printf '\n%s\n' "$1"; fi
}

# Keeps the shell's own report of the kill off the screen.
kill_child() {
  [[ -z $1 ]] || { kill -9 "$1" && wait "$1"; } 2>/dev/null || true
}

clean_up() {
  trap '' INT TERM HUP
  kill_child "$bench"
  kill_child "$daemon"
  ((${#folders[@]} == 0)) || rm -rf "${folders[@]}"
}

# Sets the variable $1 to a new folder inside $2.
make_folder() {
  printf -v "$1" %s "$(mktemp -d "$2/kvloft-demo-XXXXXX")"
  [[ -n ${!1} ]] || fail 1 "cannot create a folder in $2"
  folders+=("${!1}")
}

free_kib() {
  local available=0
  [[ -w $1 ]] && { read -r _ && read -r _ _ _ available _; } < <(df -Pk "$1")
  echo "$available"
}

read_arguments() {
  while (($# > 0)); do
    case $1 in
      --trace=?*) trace=${1#*=} ;;
      --trace)
        [[ -n ${2:-} ]] || fail 2 "--trace needs a file; $usage"
        trace=$2
        shift
        ;;
      -h | --help) echo "$usage" && exit 0 ;;
      *) fail 2 "unknown argument '$1'; $usage" ;;
    esac
    shift
  done
  [[ -z $trace || -r $trace ]] || fail 2 "cannot read the trace $trace"
  [[ -x $bin/kvloft && -x $bin/kvloft-bench ]] || fail 1 "$bin lacks the binaries; run ./dev build"
}

# The pool is smaller than the conversations in play, so that the disk tier has work to do.
choose_sizes() {
  local shm_kib
  shm_kib=$(free_kib /dev/shm)
  if [[ -n $trace ]]; then
    chunk_kib=16 pool_chunks=4000 disk_chunks=16000
  else
    chunk_kib=512 pool_chunks=256 disk_chunks=1024
    ((shm_kib > 2 * chunk_kib * pool_chunks)) || chunk_kib=128
  fi
  # A folder on a drive is not as fast as tmpfs, but it outlives the daemon just as well.
  pool_parent=$work
  ((shm_kib < chunk_kib * pool_chunks * 5 / 4)) || pool_parent=/dev/shm
}

start_daemon() {
  "$bin/kvloft" serve --listen "$address" --metrics off \
    --memory "$((chunk_kib * pool_chunks))KiB" --memory-path "$pool" \
    --tier "type=disk,path=$work/disk,size=$((chunk_kib * disk_chunks))KiB" >"$work/log" 2>&1 &
  daemon=$!
  local deadline=$((SECONDS + 60))
  until "$bin/kvloft" status --address "$address" >/dev/null 2>&1; do
    if ! kill -0 "$daemon" 2>/dev/null || ((SECONDS > deadline)); then
      fail 1 "the daemon did not start:"$'\n'"$(<"$work/log")"
    fi
    sleep 0.05
  done
}

# In the background, because the shell runs no trap while it waits for a foreground command.
replay() {
  "$bin/kvloft-bench" replay --trace "$trace" --address "$address" \
    --chunk-bytes "${chunk_kib}KiB" "$@" &
  bench=$!
  local status=0
  wait "$bench" || status=$?
  bench=
  ((status == 0)) || exit "$status"
}

read_arguments "$@"
trap clean_up EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP
work='' pool='' sockets=''
# /var/tmp is on a drive even where /tmp is in memory, and /tmp is short enough for a socket's path.
[[ -w /var/tmp ]] && drive=/var/tmp || drive=/tmp
make_folder work "${TMPDIR:-$drive}"
make_folder sockets /tmp
address=unix://$sockets/kvloft.sock
choose_sizes
make_folder pool "$pool_parent"

step "1. Start a daemon"
echo "A memory pool of $((chunk_kib * pool_chunks / 1024)) MiB, and a disk tier of" \
  "$((chunk_kib * disk_chunks / 1024)) MiB behind it."
start_daemon

if [[ -z $trace ]]; then
  step "2. Serve 32 made-up conversations of 8 turns"
  trace=$work/conversations.jsonl
  "$bin/kvloft-bench" generate --conversations 32 --turns 8 --output "$trace"
else
  step "2. Serve the requests of $trace"
  # A pipe can be read only once.
  [[ ! -p $trace ]] || { cat "$trace" >"$work/trace.jsonl" && trace=$work/trace.jsonl; }
fi
echo "Each request loads the prefix that is cached and stores the rest."
replay
"$bin/kvloft" drain --address "$address" >/dev/null

step "3. Kill the daemon with SIGKILL, and start another"
kill_child "$daemon"
killed=$daemon
start_daemon
echo "Process $killed is gone. Process $daemon has adopted its pool and its disk tier."

step "4. Ask for the most recent prompts again"
echo "Nothing is stored this time, so every hit has outlived the crash."
replay --last "$recent_requests" --read-only

step "Done"
echo "The demo's daemon and files are removed. To run your own: $bin/kvloft serve"
