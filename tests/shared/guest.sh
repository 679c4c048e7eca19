#!/usr/bin/env bash
# Runs a command on Debian's own kernel under QEMU, for file systems that the host's may lack.
#
#   guest.sh UNPACKED "MODULE..." COMMAND [ARGUMENT...]
#
# UNPACKED is the folder that QEMU, the kernel, BusyBox and kmod are unpacked in. The guest sees the
# host's files, and its changes to them stay in its memory. /dev/vda holds an empty ext4, whose
# small inodes have timestamps of whole seconds. There is no network, unless $KVLOFT_GUEST_NIC gives
# QEMU's -nic.
set -euo pipefail

unpacked=$(realpath -- "${1:?name the folder that the guest is unpacked in}")
read -r -a modules <<<"virtio_pci virtio_blk 9pnet_virtio 9p overlay $2"
shift 2
[[ $(uname -m) == x86_64 ]] || { echo "the guest needs an x86-64 host" >&2 && exit 1; }

kernel=$(basename "$unpacked"/lib/modules/*)
libraries=$unpacked/usr/lib/x86_64-linux-gnu
export PATH=$PATH:/usr/sbin:/sbin:$unpacked/usr/bin:$unpacked/usr/sbin:$unpacked/sbin:$unpacked/bin

folder=$(mktemp -d /tmp/kvloft-guest-XXXXXX)
trap 'rm -rf "$folder"' EXIT
mkdir -p "$folder"/initramfs/{host,changes,root}
mke2fs -q -t ext4 -I 128 -O ^has_journal "$folder/disk" 4G >/dev/null

# kmod does what it is called as, and its package's links to it lead out of the folder.
kmod_as() { (exec -a "$1" kmod "${@:2}"); }

[[ -e $unpacked/lib/modules/$kernel/modules.dep ]] || kmod_as depmod --basedir "$unpacked" "$kernel"
mapfile -t files < <(kmod_as modprobe --dirname "$unpacked" --set-version "$kernel" --show-depends \
  --all "${modules[@]}" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
cp "$unpacked/bin/busybox" "${files[@]}" "$folder/initramfs"

{
  for name in PATH PYTHONPATH "${!KVLOFT_@}"; do declare -p "$name" 2>/dev/null || true; done
  echo "export KVLOFT_IN_GUEST=1 HOME=/root TMPDIR=/run/tmp LANG=C.UTF-8 && cd ${PWD@Q} && exec ${*@Q}"
} >"$folder/initramfs/command"

# A module for a feature that the emulated processor lacks does not load, and another stands in.
cat >"$folder/initramfs/init" <<INIT
#!/busybox sh
for module in ${files[*]##*/}; do /busybox insmod /\$module 2>/dev/null; done
set -e
/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
/busybox mount -t tmpfs tmpfs /changes
/busybox mkdir /changes/upper /changes/work
/busybox mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /root
/busybox mount -t proc proc /root/proc
/busybox mount -t sysfs sysfs /root/sys
/busybox mount -t devtmpfs devtmpfs /root/dev
/busybox mount -t tmpfs -o size=90% tmpfs /root/run
/busybox mkdir /root/dev/shm /root/run/tmp
/busybox mount -t tmpfs tmpfs /root/dev/shm
/busybox ln -s /proc/self/fd /root/dev/fd
/busybox ip link set lo up
/busybox cp /command /busybox /root/run
exec /busybox switch_root /root /bin/bash -c \
  'bash /run/command 2>&1 | cat; echo \${PIPESTATUS[0]} >/dev/ttyS1; /run/busybox poweroff -fn'
INIT
chmod +x "$folder/initramfs/init"
(cd "$folder/initramfs" && find . | "$unpacked/bin/busybox" cpio -o -H newc 2>/dev/null) \
  >"$folder/initrd"

# With fixed addresses, QEMU translates a program once and not for each process.
LD_LIBRARY_PATH=$libraries:${libraries/usr\/lib/lib} QEMU_MODULE_DIR=$libraries/qemu \
  timeout --foreground 1h qemu-system-x86_64 -accel tcg -cpu Nehalem -smp 1 -m 2G \
  -nodefaults -no-user-config -no-reboot -display none -nic "${KVLOFT_GUEST_NIC:-none}" \
  -L "$unpacked/usr/share/qemu" -L "$unpacked/usr/share/seabios" -L "$unpacked/usr/lib/ipxe/qemu" \
  -serial stdio -serial "file:$folder/status" \
  -drive "file=$folder/disk,format=raw,if=virtio,cache=unsafe" \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  -kernel "$unpacked/boot/vmlinuz-$kernel" -initrd "$folder/initrd" \
  -append "console=ttyS0 quiet panic=-1 mitigations=off norandmaps init_on_alloc=0 cryptomgr.notests" \
  </dev/null
[[ $(<"$folder/status") == 0$'\r' ]]
