# shellcheck shell=bash
# A host as a virtual machine under QEMU, with a kernel of its own. The processor is emulated, so any machine will do.
#
# Commands travel by one ssh connection, over a second link. Inside the machine that link is in a namespace of its own,
# so no change to the host's network can break it.
# Unix sockets in /share do not cross into the machine, so that connection also forwards one stream socket each way:
#
#   from /share/gateways/HOST outside    to /run/gateway/inbound in the machine
#   from /run/gateway/outside in it      to /share/gateway outside

is_vm() { [[ -e $INSTANCE/$1/kernel ]]; }
vm_is_running() { is_vm "$1" && ssh -F none -S "$INSTANCE/$1/ssh" -O check "$1" 2>/dev/null; }
refuse_vm() { ! is_vm "$1" || die "host $1 is a virtual machine, where this is not available"; }

# These two take HOST CMD..., and replace the shell.
in_vm_as_root() {
  local command=("${AS_ROOT[@]}" "${@:2}")
  exec ssh -F none -S "$INSTANCE/$1/ssh" -o ProxyCommand=false "$1" "exec ${command[*]@Q}"
}
in_vm_as_user() { in_vm_as_root "$1" setpriv --reuid=1000 --regid=1000 --clear-groups "${IN_SESSION[@]}" "${@:2}"; }

# add_policy ROOT: the kernel uses it only if it is told to use SELinux.
add_policy() {
  local to=$1/etc/selinux/testbed
  mkdir -p "$to"/{policy,contexts/files}
  # shellcheck disable=SC2016
  { cat "$HERE/policy.cil"; printf '(category c%d)' {0..1023}; echo '(categoryorder (' c{0..1023} '))'; } |
    unshare --mount sh -ec 'mount --bind "$1" "$0/mnt"; cat >"$1/policy.cil"; exec chroot "$0" /usr/bin/secilc \
      --policyvers=33 --output=/mnt/policy/policy.33 --filecontext=/mnt/contexts/files/file_contexts /mnt/policy.cil' \
      "$VM_TREE" "$to"
  printf 'SELINUX=enforcing\nSELINUXTYPE=testbed\n' >"$to/../config"
  echo __default__:system_u:s0-s0:c0.c1023 >"$to/seusers"
  echo system_r:unconfined_t:s0 >"$to/contexts/failsafe_context"
  echo '<busconfig/>' >"$to/contexts/dbus_contexts"
  printf '%s = "system_u:%s:s0"\n' process system_r:container_t file object_r:container_file_t >"$to/contexts/lxc_contexts"
  # The kernel's own log keeps only a few denials a second. They are logged without auditing, which slows every call.
  install -Dm644 /dev/stdin "$1/etc/systemd/journald.conf.d/testbed.conf" <<<$'[Journal]\nAudit=no'
  mkdir -p "$1/etc/systemd/system/sockets.target.wants"
  ln -s /usr/lib/systemd/system/systemd-journald-audit.socket "$1/etc/systemd/system/sockets.target.wants"
  install -Dm644 /dev/stdin "$1/etc/tmpfiles.d/labels.conf" <<<$'z /usr/bin/podman\nz /usr/bin/python3.*\nz /usr/sbin/sshd'
}

# add_control_channel ROOT KEY HOST
add_control_channel() {
  install -Dm600 "$2" "$1/etc/ssh/testbed"
  install -Dm644 "$2.pub" "$1/etc/ssh/testbed.pub"
  cat >"$1/etc/ssh/testbed.conf" <<END
HostKey /etc/ssh/testbed
AuthorizedKeysFile /etc/ssh/testbed.pub
MaxSessions 1000
StreamLocalBindMask 0
END
  install -D /dev/stdin "$1/usr/local/sbin/testbed-control" <<END
#!/usr/bin/env -S unshare --net sh -e
nsenter --target=1 --net ip link set eth1 netns \$\$
ip address add 169.254.${NUMBER[$3]}.2/30 dev eth1
ip link set eth1 up
exec socat TCP-LISTEN:22,nodelay 'EXEC:nsenter --target=1 --net /usr/sbin/sshd -i -f /etc/ssh/testbed.conf,nofork'
END
  install -Dm644 /dev/stdin "$1/etc/systemd/system/testbed.service" <<END
[Unit]
After=user@1000.service systemd-logind.service
[Service]
RuntimeDirectory=sshd gateway
ExecStart=/usr/local/sbin/testbed-control
END
  mkdir "$1/etc/systemd/system/multi-user.target.wants"
  ln -s ../testbed.service "$1/etc/systemd/system/multi-user.target.wants"
  # It looks for a virtual socket to put a server on, and complains.
  mkdir "$1/etc/systemd/system-generators"
  ln -s /dev/null "$1/etc/systemd/system-generators/systemd-ssh-generator"
}

# The initial file system loads the drivers and sets the addresses, since udev takes minutes under emulation.
# It also carries the files that differ from the cached disk's.
make_initrd() {
  local name=$1 host=$INSTANCE/$1 tree=$INSTANCE/$1/initrd.tree kernel module
  kernel=$(kernel_directory "$2")
  mkdir -p "$tree"/{dev,root,files/etc}
  cp "$VM_TREE/usr/bin/busybox" "$tree"
  echo "$name" >"$tree/files/etc/hostname"
  tr -d - </proc/sys/kernel/random/uuid >"$tree/files/etc/machine-id"
  wrap_resolver "$tree/files"
  add_control_channel "$tree/files" "$host/key" "$name"
  [[ $2 != selinux ]] || add_policy "$tree/files"
  {
    echo '#!/busybox sh'
    while read -r module; do
      cp "$kernel/modules/$module" "$tree"
      echo "/busybox insmod /${module##*/}"
    done <"$kernel/boot-modules"
    cat <<END
set -e
/busybox ip link set eth0 up
/busybox ip address add 198.18.0.${NUMBER[$name]}/24 dev eth0
/busybox ip address add 2001:db8::${NUMBER[$name]}/64 dev eth0
/busybox ip route add default via 198.18.0.2
/busybox ip -6 route add default via 2001:db8::2
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda /root
/busybox mount -t 9p -o trans=virtio,msize=512000,access=client share /root/share
/busybox mount -t 9p -o trans=virtio,msize=512000,ro,cache=loose modules /root/usr/lib/modules
/busybox cp -a /files/. /root
/busybox mknod -m 666 /dev/tun c 10 200
/busybox mkdir -p /dev/net
/busybox mv /dev/tun /dev/net
/busybox mount --move /dev /root/dev
exec /busybox switch_root /root /sbin/init
END
  } >"$tree/init"
  chmod +x "$tree/init"
  (cd "$tree" && find . | ./busybox cpio -o -H newc 2>/dev/null) >"$host/initrd"
  rm -r "$tree"
}

# make_vm HOST KERNEL
make_vm() {
  local host=$INSTANCE/$1
  install -d -m700 "$host"
  qemu-img create -q -f qcow2 -F raw -b "$VM_DISK" "$host/disk"
  ssh-keygen -q -t ed25519 -N '' -f "$host/key"
  make_initrd "$@"
  echo "$2" >"$host/kernel"
}

# as_part_of HOST CMD...: runs CMD on the hosts' LAN, and in the host's cgroup, so that it ends with the host.
as_part_of() {
  # shellcheck disable=SC2016
  sh -ec 'echo $$ >"$0/cgroup.procs"; exec "$@"' "$(cgroup "$1")" ip netns exec "$NS-wire" "${@:2}" </dev/null
}

start_qemu() {
  local name=$1 host=$INSTANCE/$1 n=${NUMBER[$1]} options="console=ttyS0 quiet mitigations=off panic=-1" kernel
  kernel=$(kernel_directory "$(<"$host/kernel")")
  [[ $(<"$host/kernel") != selinux ]] || options+=" security=selinux"
  # QEMU runs this for each of its two devices, which go when it ends.
  install /dev/stdin "$host/plug-in" <<END
#!/bin/sh -e
ip link set "\$1" up
if [ "\$1" = to-$name ]; then ip link set "\$1" master wire; else ip address add 169.254.$n.1/30 dev "\$1"; fi
END
  local tap="tap,script=$host/plug-in,downscript=no,model=virtio"
  as_part_of "$name" setsid --fork qemu-system-x86_64 -accel tcg -cpu Nehalem,+rdrand -m 3G \
    -nodefaults -no-reboot -display none \
    -kernel "$kernel/vmlinuz" -initrd "$host/initrd" -append "$options" -serial "file:$host/console" \
    -drive "file=$host/disk,if=virtio,cache=unsafe" \
    -nic "$tap,ifname=to-$name,mac=52:54:00:00:00:0$n" -nic "$tap,ifname=control-$name,mac=52:54:00:00:01:0$n" \
    -virtfs "local,path=$SHARE,mount_tag=share,security_model=passthrough" \
    -virtfs "local,path=$kernel/modules,mount_tag=modules,security_model=none,readonly=on" >"$host/log" 2>&1
}

# Succeeds once the machine's ssh server is there, and leaves the connection open.
connect_to_vm() {
  local host=$INSTANCE/$1
  as_part_of "$1" setsid --wait \
    ssh -F none -f -N -M -S "$host/ssh" -i "$host/key" -o BatchMode=yes -o ConnectTimeout=120 -o LogLevel=error \
    -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o KexAlgorithms=curve25519-sha256 \
    -o ExitOnForwardFailure=yes -o StreamLocalBindMask=0 \
    -L "$SHARE/gateways/$1:/run/gateway/inbound" -R "/run/gateway/outside:$SHARE/gateway" "root@169.254.${NUMBER[$1]}.2" \
    >"$host/ssh.log" 2>&1
}

boot_vm() {
  local name=$1 host=$INSTANCE/$1 deadline=$((SECONDS + 600))
  ! vm_is_running "$name" || return 0
  halt "$name"
  mkdir -p "$(cgroup "$name")" "$SHARE/gateways"
  rm -f "$host"/{ssh,log,console} "$SHARE/gateways/$name"
  start_qemu "$name"
  until { vm_is_running "$name" || connect_to_vm "$name"; } && (in_vm_as_user "$name" true) </dev/null &>/dev/null; do
    sleep 1
    if ((SECONDS > deadline)) || await_empty "$name" 0 || grep -qs "Freezing execution" "$host/console"; then
      die "host $name did not boot: $(tail -n 20 "$host"/{log,ssh.log,console})"
    fi
  done
}

power_off_vm() {
  (in_vm_as_root "$1" systemctl poweroff --no-block) </dev/null &>/dev/null || true
  ssh -F none -S "$INSTANCE/$1/ssh" -O exit "$1" 2>/dev/null || true
}

# move_into_vm HOST TREE: TREE is a directory in /share. Symbols are most of a debug build, and copying is slow.
move_into_vm() {
  find "$2" -type f -perm -u+x -exec strip --strip-debug {} +
  (in_vm_as_root "$1" cp -dR --preserve=mode --remove-destination "/share/${2##*/}/." /) </dev/null
  rm -r "$2"
}
