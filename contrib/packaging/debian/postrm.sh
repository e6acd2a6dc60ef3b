# shellcheck shell=bash

case $1 in
  remove)
    echo "Bypass networks can no longer start containers; \`podman network rm\` removes one."
    each_live_session deactivate ;;
  abort-install) set_drop_in_aside ;;
  purge) rm -f "$DROP_IN.removed" ;;
esac
