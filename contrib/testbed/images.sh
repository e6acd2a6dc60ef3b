# shellcheck shell=bash
# The cached Debian trees behind the hosts. `tools` is built first, and the others on copies of it.

TOOL_PACKAGES=(iproute2 nftables iperf3 sockperf wrk curl socat jq python3 procps strace nginx-light redis-server
  redis-tools)
HOST_PACKAGES=(systemd systemd-sysv dbus dbus-user-session libpam-systemd uidmap catatonit libseccomp2 make
  podman netavark aardvark-dns crun runc passt slirp4netns bypass4netns podman-compose docker-compose python3-docker
  postgresql-client cockpit-bridge cockpit-ws cockpit-system apparmor fail2ban suricata tshark)
APP_PACKAGES=(busybox-static apache2 postgresql haproxy nodejs default-jre-headless openssh-server mariadb-server
  iptables fail2ban dnsmasq-base libpython3.13-testsuite git python3-pip iputils-ping tinyproxy-bin)
BENCH_PACKAGES=(mariadb-server sysbench tinyproxy-bin openssl wireguard-go wireguard-tools)
BROWSER_PACKAGES=(chromium fonts-dejavu-core)
MIRROR=${TESTBED_MIRROR:-http://deb.debian.org/debian}

bootstrap_tools() {
  local root=$1 key=$IMAGES/debian-13.asc proxy=
  # Older Debian and Ubuntu releases do not know this release's key.
  cp "$HERE/debian-13.asc" "$key"
  eval "$(apt-config shell proxy Acquire::http::Proxy)"
  mmdebstrap --mode=root --variant=apt --include="${TOOL_PACKAGES[*]}" --skip=cleanup/apt/lists \
    --aptopt='APT::Sandbox::User "root"' --aptopt='Acquire::Retries "3"' \
    ${proxy:+--aptopt="Acquire::http::Proxy \"$proxy\""} \
    --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' \
    --dpkgopt='path-include=/usr/share/man/man[1-9]' \
    trixie "$root" "deb [signed-by=$key] $MIRROR trixie main"
  echo "deb $MIRROR trixie main" >"$root/etc/apt/sources.list"
}

# extend_tools ROOT PACKAGE...
extend_tools() {
  local root=$1
  cp -a --reflink=auto "$TOOLS" "$root"
  printf '#!/bin/sh\nexit 101\n' | install -m755 /dev/stdin "$root/usr/sbin/policy-rc.d"
  touch "$root/etc/hosts" "$root/etc/resolv.conf"
  # shellcheck disable=SC2016
  unshare --mount --pid --kill-child --mount-proc="$root/proc" sh -ec '
    for file in /etc/hosts /etc/resolv.conf; do mount -o bind,ro "$file" "$0$file"; done
    exec chroot "$0" "$@"' "$root" \
    env -u TMPDIR PATH=/usr/sbin:/usr/bin LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive \
    apt-get install -qy --no-install-recommends -o Dpkg::Use-Pty=0 "${@:2}"
  rm -rf "$root/usr/sbin/policy-rc.d" "$root"/var/cache/apt/{*.bin,archives/*.deb} "$root"/var/lib/apt/lists/*
}

# install_from_conda_forge TREE PREFIX PACKAGE...: PREFIX is where a host will find the tree.
install_from_conda_forge() {
  type -P micromamba >/dev/null ||
    die "$3 comes from conda-forge, which needs micromamba on the PATH; see https://mamba.readthedocs.io"
  micromamba create --yes --no-rc --root-prefix "$1.downloads" --prefix "$1" --relocate-prefix "$2" \
    --override-channels --channel conda-forge "${@:3}"
  rm -rf "$1.downloads"
}

bootstrap_host() {
  local root=$1
  extend_tools "$root" "${HOST_PACKAGES[@]}"
  chroot "$root" /usr/sbin/useradd -m -u 1000 -s /bin/bash dev
  install -Dm644 /dev/null "$root/var/lib/systemd/linger/dev"
  # A host shares this machine's kernel, so it must not load modules or register binary formats.
  chroot "$root" /usr/bin/systemctl -q mask nginx redis-server fail2ban suricata cockpit.socket \
    netavark-dhcp-proxy.{service,socket} apparmor systemd-modules-load systemd-binfmt modprobe@.service \
    {apt-daily,apt-daily-upgrade,dpkg-db-backup,fstrim}.timer
  # Without a delegated pids controller, Podman cannot set its default limit.
  printf '[containers]\npids_limit = 0\n' | install -Dm644 /dev/stdin "$root/etc/containers/containers.conf.d/00-testbed.conf"
  echo 'z /dev/net/tun 0666 - - -' >"$root/etc/tmpfiles.d/tun.conf"
  : >"$root/etc/machine-id"
  mkdir -p "$root/share" "$root/var/lib/containers"
}

bootstrap_browser() {
  extend_tools "$1" "${BROWSER_PACKAGES[@]}"
  mkdir "$1/share"
}

bootstrap_bench() {
  extend_tools "$1" "${BENCH_PACKAGES[@]}"
  mkdir "$1/share"
}

pack_bench() { tar -C "$BENCH" --numeric-owner -cf "$1" .; }

pack_tools() { tar -C "$TOOLS" --numeric-owner --exclude='./var/lib/apt/lists/*' -cf "$1" .; }

pack_apps() {
  rm -rf --one-file-system "$1.tree"
  extend_tools "$1.tree" "${APP_PACKAGES[@]}"
  tar -C "$1.tree" --numeric-owner -cf "$1" .
  rm -rf --one-file-system "$1.tree"
}

# Each cached thing is named for its recipe, so a changed recipe builds a new one.
recipe() { sha256sum <<<"$*" | cut -c-12; }
TOOLS=$IMAGES/tools-$(recipe "${TOOL_PACKAGES[@]}" "$(declare -f bootstrap_tools extend_tools)")
HOST=$IMAGES/host-$(recipe "${TOOLS##*/}" "${HOST_PACKAGES[@]}" "$(declare -f bootstrap_host)")
BROWSER=$IMAGES/browser-$(recipe "${TOOLS##*/}" "${BROWSER_PACKAGES[@]}")
BENCH=$IMAGES/bench-$(recipe "${TOOLS##*/}" "${BENCH_PACKAGES[@]}")
FAR=$HOST
case ${TESTBED_APPS:-all} in
  all) APPS=$IMAGES/apps-$(recipe "${TOOLS##*/}" "${APP_PACKAGES[@]}" "$(declare -f pack_apps)").tar PACK=pack_apps ;;
  tools) APPS=$TOOLS.tar PACK=pack_tools ;;
  bench) APPS=$BENCH.tar PACK=pack_bench FAR=$BENCH ;;
  *) die "TESTBED_APPS \"$TESTBED_APPS\" is not one of all, tools, bench" ;;
esac

# cached PATH DESCRIPTION CMD...: unless PATH exists, has `CMD... NEW` make it, once for all instances.
# Not for use in a condition, where bash would not stop CMD at its first error.
cached() {
  local path=$1 log=$1.log
  [[ ! -e $path ]] || return 0
  (
    flock -n 9 || { say "Waiting for another testbed, which is building $2"; flock 9; }
    [[ ! -e $path ]] || exit 0
    say "Building $2 (log: $log)"
    rm -rf --one-file-system "$path.new"
    set +e
    (set -e; "${@:3}" "$path.new") </dev/null 2>&1 9>&- | tee "$log" | show_progress "$2"
    ((PIPESTATUS[0] == 0)) || { tail -n 20 "$log" >&2; die "could not build $2; the whole log is in $log"; }
    mv -T "$path.new" "$path"
  ) 9>"$path.lock"
}

# Passes on one line of its input every ten seconds.
show_progress() {
  local line start=$SECONDS shown=$SECONDS
  while read -r line; do
    ((SECONDS - shown >= 10)) || continue
    shown=$SECONDS
    echo "    $1, $((SECONDS - start)) s: ${line:0:70}" >&2
  done
}

build_apps() {
  [[ $FAR != "$BENCH" ]] || cached "$BENCH" "the benchmark's programs" bootstrap_bench
  cached "$APPS" "the container image" "$PACK"
}

build_images() {
  [[ ! -e $TOOLS || ! -e $HOST || ! -e $APPS ]] || return 0
  "$HERE/../setup" testbed >&2
  cached "$TOOLS" "the Debian 13 base" bootstrap_tools
  build_apps &
  local apps=$!
  cached "$HOST" "the host image" bootstrap_host &
  local host=$! failed=0
  wait "$apps" || failed=1
  wait "$host" || failed=1
  return "$failed"
}

build_browser() { cached "$BROWSER" "the browser image" bootstrap_browser; }
