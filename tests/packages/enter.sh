#!/bin/sh
# enter.sh ROOT USER:GROUP FOLDER WRITABLE COMMAND...: runs COMMAND in ROOT with a bare environment.
# FOLDER and /dev are shared with this machine. Of the rest, only the folders in the list WRITABLE
# can be written. The mounts are in a namespace that ends with the command.
set -eu
[ -n "${KVLOFT_ENTERED:-}" ] || KVLOFT_ENTERED=1 exec unshare --mount "$0" "$@"
root=$1 user=$2 folder=$3 writable=$4
shift 4

mkdir -p "$root/dev" "$root/proc" "$root/sys" "$root$folder"
mount --bind -o ro "$root" "$root"
for path in $writable; do
  mount --bind "$root$path" "$root$path"
  mount -o remount,bind,rw "$root$path"
done
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
mount -t sysfs -o ro sysfs "$root/sys"
mount --bind "$folder" "$root$folder"
exec env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin HOME="$folder" \
  chroot --userspec="$user" --groups= "$root" "$@"
