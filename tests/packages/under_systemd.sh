#!/bin/bash
# under_systemd.sh DEB TARBALL: the life of the service, in a booted container that is thrown away.
set -euxo pipefail
trap '(($? == 0)) || journalctl --unit kvloft --no-pager' EXIT
deb=$1 tarball=$2

refute() { if "$@"; then exit 1; fi; }
main_pid() { systemctl show --property MainPID --value kvloft; }

wait_for_daemon() {
  timeout 60 sh -c 'until kvloft status >/dev/null 2>&1; do sleep 0.1; done'
}

# replay PYTHON_CONDITION [OPTION...]: as a member of the group, at the default address.
replay() {
  runuser -u engine -- kvloft-bench replay --trace /opt/trace.jsonl --json "${@:2}" |
    python3 -c "import json, sys; r = json.load(sys.stdin); assert r['wrong_chunks'] == 0 and $1, r"
}

dpkg --install "$deb"
systemd-analyze verify /lib/systemd/system/kvloft.service 2>&1 | refute grep .
refute systemctl is-active kvloft
useradd --groups kvloft engine
kvloft-bench generate --output /opt/trace.jsonl --conversations 4 --turns 4

: The commented settings work when they are taken in.
sed -i -E 's/^#(memory|tiers|  )/\1/; s/64GiB|1TB/64MiB/' /etc/kvloft/kvloft.yaml
systemctl enable --now kvloft
wait_for_daemon
# A prompt's last, partial chunk never hits, so even a full cache stays below 1.
replay "0 < r['hit_rate'] < 0.9"
refute runuser -u nobody -- kvloft status --address unix:///run/kvloft/kvloft.sock

: It comes back from a crash with its pool.
before=$(main_pid)
systemctl kill --signal KILL kvloft
timeout 60 sh -c "while [ -e /proc/$before ]; do sleep 0.1; done"
wait_for_daemon
replay "r['tiers'][0]['hit_rate'] > 0.9" --read-only

: An upgrade restarts it, and keeps the pool and the settings.
before=$(main_pid)
dpkg --install "$deb"
wait_for_daemon
(($(main_pid) != before))
replay "r['tiers'][0]['hit_rate'] > 0.9 and len(r['tiers']) == 2"

: After a reboot, the disk tier serves.
systemctl stop kvloft
[[ $(systemctl show --property Result --value kvloft) == success ]]
rm -r /dev/shm/kvloft
systemctl start kvloft
wait_for_daemon
replay "r['hit_rate'] > 0.9" --read-only

: A mistake in the settings fails the start.
echo 'memroy: 1GiB' >>/etc/kvloft/kvloft.yaml
systemctl reset-failed kvloft
refute systemctl restart kvloft

dpkg --purge kvloft
for path in /dev/shm/kvloft /etc/kvloft /run/kvloft /var/cache/kvloft; do [[ ! -e $path ]]; done
[[ ! -L /etc/systemd/system/multi-user.target.wants/kvloft.service ]]

: The same from the tarball, as the manual has it.
userdel engine
userdel kvloft
tar -xf "$tarball" -C /usr/local --strip-components=1
useradd --system --user-group --shell /usr/sbin/nologin kvloft
install -D -m 644 /usr/local/share/doc/kvloft/kvloft.yaml /etc/kvloft/kvloft.yaml
sed -i 's/^#memory: .*/memory: 64MiB/' /etc/kvloft/kvloft.yaml
systemctl reset-failed
systemctl enable --now kvloft
wait_for_daemon

set +x
echo all is well
