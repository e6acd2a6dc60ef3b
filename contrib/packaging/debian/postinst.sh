# shellcheck shell=bash

case $1 in
  configure) each_live_session activate ;;
  abort-remove) bring_drop_in_back ;;
esac
