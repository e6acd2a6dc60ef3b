# shellcheck shell=bash

case $1 in
  remove)
    removal_notice
    if_live remove_apparmor_profile
    if_live each_session deactivate
    if_live stop_helper ;;
  abort-install) set_drop_in_aside ;;
  purge) rm -f "$DROP_IN.removed" ;;
esac
