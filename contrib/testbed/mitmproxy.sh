# shellcheck shell=bash
# mitmproxy, which Debian 13 lacks, from conda-forge.

fetch_mitmproxy() { install_from_conda_forge "$1" /share/mitmproxy mitmproxy=12; }

share_mitmproxy() {
  local tree
  tree=$IMAGES/mitmproxy-$(recipe "$(declare -f fetch_mitmproxy)")
  cached "$tree" mitmproxy fetch_mitmproxy
  [[ -e $SHARE/mitmproxy ]] || cp -al "$tree" "$SHARE/mitmproxy"
}
