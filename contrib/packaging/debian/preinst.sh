# shellcheck shell=bash

# Any later, dpkg would take the drop-in for one that the administrator has deleted.
[[ $1 != install ]] || bring_drop_in_back
