# shellcheck shell=bash
# A newer Podman than Debian's, from conda-forge.

NEW_PODMAN_PACKAGES=(podman=5.8 netavark aardvark-dns conmon runc)

fetch_podman58() {
  install_from_conda_forge "$1" /opt/podman "${NEW_PODMAN_PACKAGES[@]}"
  rm -rf "$1"/{etc/containers,include,share,lib/cni,bin/podman-remote}
  # conda-forge's Podman looks for its configuration below its own prefix.
  ln -s /etc/containers "$1/etc/containers"
}

# use_podman58 ROOT: replaces Debian's programs in place, so that units, Quadlet and Podman itself all find the new ones.
use_podman58() {
  local root=$1 tree ours theirs
  tree=$IMAGES/podman-$(recipe "${NEW_PODMAN_PACKAGES[@]}" "$(declare -f fetch_podman58)")
  cached "$tree" "Podman 5.8" fetch_podman58
  cp -aT --reflink=auto --remove-destination "$tree" "$root/opt/podman"
  while read -r ours theirs; do
    [[ -x $tree/$ours ]] || die "conda-forge's packages no longer have $ours"
    ln -sfn "/opt/podman/$ours" "$root/usr/$theirs"
  done <<END
bin/podman                   bin/podman
bin/conmon                   bin/conmon
bin/runc                     sbin/runc
bin/runc                     bin/runc
lib/podman/netavark          lib/podman/netavark
bin/aardvark-dns             lib/podman/aardvark-dns
libexec/podman/quadlet       libexec/podman/quadlet
END
  # This Podman finds its port helper below its own prefix, and bypassd must too.
  rm -f "$root/usr/libexec/podman/rootlessport"
  # This netavark was built to prefer iptables, which the hosts lack.
  printf '[network]\nfirewall_driver = "nftables"\n' >"$root/etc/containers/containers.conf.d/01-podman58.conf"
}
