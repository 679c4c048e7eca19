#!/usr/bin/env bash
# kvloft-sidecar FLAG...: runs `kvloft serve FLAG...` in an engine's pod, until SIGTERM.
#
# Kubernetes takes a pod out of service while any of its containers is down. So this container never
# ends by itself, and does in its place what the kubelet would: it restarts a daemon that has died or
# fails /healthz. It also drains, because a sidecar's preStop hook runs before the engine has stopped.
set -u

readonly DRAIN_LIMIT=60s FAILURES_ALLOWED=3 LONGEST_PAUSE_S=32
daemon='' watcher='' settings=''

# setting KEY: its value in the daemon's settings.
setting() { sed -n "s/^$1: //p" <<<"$settings"; }

warn() {
  local format='%s warning: %s\n'
  if [[ $(setting log-format) == json ]]; then
    format='{"time":"%s","level":"warning","message":"%s"}\n'
  fi
  # shellcheck disable=SC2059
  printf "$format" "$(date +%Y-%m-%dT%H:%M:%S.%3N%:z)" "kvloft-sidecar: $*" >&2
}

# healthy HOST:PORT
healthy() (
  exec 2>/dev/null 3<>"/dev/tcp/${1%:*}/${1##*:}" &&
    printf 'GET /healthz HTTP/1.0\r\n\r\n' >&3 && read -r -t 3 _ code _ <&3 && [[ $code == 200 ]]
)

kill_when_unhealthy() {
  local address failures=0
  address=$(setting metrics)
  [[ $address =~ :[1-9][0-9]*$ ]] || return
  while ((failures < FAILURES_ALLOWED)); do
    sleep 2
    if healthy "$address"; then failures=0; else failures=$((failures + 1)); fi
  done
  warn "the daemon has failed /healthz $failures times in a row, and is killed"
  kill -KILL "$daemon"
}

run_daemon() {
  settings=$(kvloft serve "$@" --check 2>/dev/null)
  kvloft serve "$@" &
  daemon=$!
  kill_when_unhealthy &
  watcher=$!
  wait "$daemon" 2>/dev/null
  local status=$?
  daemon=''
  kill "$watcher" 2>/dev/null
  return $status
}

stop() {
  trap '' TERM INT
  [[ -n $daemon ]] || exit 0
  kill "$watcher" 2>/dev/null
  kvloft drain --timeout $DRAIN_LIMIT 2>/dev/null || warn "stopping before the tiers are drained"
  kill -TERM "$daemon"
  wait "$daemon"
  exit
}

trap '' HUP USR1 USR2
trap stop TERM INT
for ((pause_s = 1; ; pause_s = pause_s < LONGEST_PAUSE_S ? 2 * pause_s : pause_s)); do
  SECONDS=0
  run_daemon "$@"
  status=$?
  ((SECONDS < 60)) || pause_s=1
  warn "the daemon ended with status $status, and starts again in $pause_s s"
  # In the background, so that a signal need not wait for it.
  sleep "$pause_s" &
  wait $!
done
