# shellcheck shell=bash

case $1 in
  configure)
    if_live add_apparmor_profile /usr/share
    if_live each_session activate
    if_live refresh_helper ;;
  abort-remove) bring_drop_in_back ;;
esac
