# shellcheck shell=bash
# What a virtual machine boots from: one of Debian's kernels, and a disk made from the host image.

VM_PACKAGES=(kmod openssh-server busybox-static secilc)
# What the kernel needs before it has a root: the disk, the network and the shared directories.
BOOT_MODULES=(virtio_pci virtio_blk virtio_net crc32c_generic ext4 9pnet_virtio 9p)
declare -A KERNEL_SUITE=([6.12]=trixie [6.1]=bookworm [selinux]=trixie)

# within ROOT CMD...: runs CMD in a tree that is being built, with this machine's name servers.
within() {
  # shellcheck disable=SC2016
  unshare --mount --pid --kill-child --mount-proc="$1/proc" sh -ec '
    for file in /etc/hosts /etc/resolv.conf; do mount -o bind,ro "$file" "$0$file"; done
    exec chroot "$0" "$@"' "$1" env -u TMPDIR PATH=/usr/sbin:/usr/bin LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive "${@:2}"
}

bootstrap_vm() {
  local root=$1
  cp -a --reflink=auto "$HOST" "$root"
  printf '#!/bin/sh\nexit 101\n' | install -m755 /dev/stdin "$root/usr/sbin/policy-rc.d"
  within "$root" apt-get update -q
  within "$root" apt-get install -qy --no-install-recommends -o Dpkg::Use-Pty=0 "${VM_PACKAGES[@]}"
  rm -rf "$root"/var/cache/apt/{*.bin,archives/*.deb} "$root"/var/lib/apt/lists/*
  # Under emulation each of these would add seconds to a boot.
  touch "$root"/{etc,var}/.updated
  within "$root" systemctl -q mask ssh.service ssh.socket sshd-keygen.service serial-getty@.service getty.target \
    dev-{hugepages,mqueue}.mount sys-kernel-{debug,tracing}.mount
}

# fetch_kernel SUITE DIRECTORY: leaves there `vmlinuz`, `modules` to be /lib/modules, and `boot-modules`, a list in
# the order of loading.
fetch_kernel() {
  local suite=$1 out=$2 root=$2/root package version
  mkdir "$out"
  cp -a --reflink=auto "$VM_TREE" "$root"
  echo "deb $MIRROR $suite main" >"$root/etc/apt/sources.list"
  within "$root" apt-get update -q
  package=$(within "$root" apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
  version=${package#linux-image-}
  within "$root" apt-get download -q "$package"
  dpkg-deb --fsys-tarfile "$root/$package"_*.deb | tar -x --keep-directory-symlink -C "$root"
  within "$root" depmod "$version"
  within "$root" modprobe --set-version="$version" --show-depends --all "${BOOT_MODULES[@]}" |
    awk '$1 == "insmod" && !seen[$2]++ { sub(".*/lib/modules/", "", $2); print $2 }' >"$out/boot-modules"
  mv "$root/boot/vmlinuz-$version" "$out/vmlinuz"
  mv "$root/usr/lib/modules" "$out/modules"
  rm -rf --one-file-system "$root"
}

# Importing the container image would take minutes under emulation, so an ordinary host does it.
pack_disk() {
  local root=$1.tree other=(env -u TESTBED_KERNEL "TESTBED_NAME=import-$$" "$HERE/testbed")
  if [[ ! -e $STORE ]]; then
    "${other[@]}" up a || true
    "${other[@]}" down
  fi
  rm -rf --one-file-system "$root"
  cp -al "$VM_TREE" "$root"
  chroot --userspec=1000:1000 "$root" mkdir -p -m700 "/$STORAGE"
  copy_store "$STORE" "$root/$STORAGE"
  mkdir -p "$root/usr/lib/modules"
  mkfs.ext4 -q -E lazy_itable_init=0 -d "$root" "$1" 8G
  rm -rf --one-file-system "$root"
}

VM_TREE=$IMAGES/vm-$(recipe "${HOST##*/}" "${VM_PACKAGES[@]}" "$(declare -f bootstrap_vm)")
VM_DISK=$IMAGES/disk-$(recipe "${VM_TREE##*/}" "${APPS##*/}" "$(declare -f pack_disk)")

kernel_directory() {
  echo "$IMAGES/linux-${KERNEL_SUITE[$1]}-$(recipe "${BOOT_MODULES[@]}" "$(declare -f fetch_kernel)")"
}

# build_vm_images KERNEL
build_vm_images() {
  local kernel
  kernel=$(kernel_directory "$1")
  [[ $(uname -m) == x86_64 ]] || die "the virtual machines run this machine's programs, and exist only for x86-64"
  "$HERE/../setup" vm >&2
  cached "$VM_TREE" "the virtual machines' programs" bootstrap_vm
  cached "$kernel" "the kernel of Debian ${KERNEL_SUITE[$1]}" fetch_kernel "${KERNEL_SUITE[$1]}"
  cached "$VM_DISK" "the virtual machines' disk" pack_disk
}
