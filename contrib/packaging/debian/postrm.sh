# shellcheck shell=bash

case $1 in
  remove)
    echo "Bypass networks can no longer start containers; \`podman network rm\` removes one."
    if_live each_session deactivate
    if_live stop_helper ;;
  abort-install) set_drop_in_aside ;;
  purge) rm -f "$DROP_IN.removed" ;;
esac
