# shellcheck shell=bash
# A real Consul. Debian 11 is the last release that has one, so its package is fetched by checksum and unpacked.

declare -A CONSUL_PACKAGES=(
  [amd64]='1.8.7+dfsg1-2+b3_amd64 e4e888bba104daba1d9161f49bfc52649a7e4efd45b1a7ead5bc54f2cb9c89d9'
  [arm64]='1.8.7+dfsg1-2+b3_arm64 7318cfa77a7ba6f71dd096e44353279de246ffc6561216ace42353685dcf8255'
)

fetch_consul() {
  local architecture version checksum mirror
  architecture=$(dpkg --print-architecture)
  [[ -v CONSUL_PACKAGES[$architecture] ]] || die "the testbed has Consul for ${!CONSUL_PACKAGES[*]}, not for $architecture"
  read -r version checksum <<<"${CONSUL_PACKAGES[$architecture]}"
  # A release moves to the archive some time after its support ends.
  for mirror in "$MIRROR" http://archive.debian.org/debian; do
    /usr/lib/apt/apt-helper -o APT::Sandbox::User=root -o Acquire::Retries=3 download-file \
      "$mirror/pool/main/c/consul/consul_$version.deb" "$1.deb" "SHA256:$checksum" && break
  done
  dpkg-deb --extract "$1.deb" "$1.tree"
  mv "$1.tree/usr/bin/consul" "$1"
  rm -rf "$1".{deb,tree}
}

CONSUL=$IMAGES/consul-$(recipe "${CONSUL_PACKAGES[amd64]}")

build_consul() { cached "$CONSUL" Consul fetch_consul; }
