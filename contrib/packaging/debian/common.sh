# shellcheck shell=bash

# dpkg keeps a conffile until the package is purged, but this one names our programs. While those are gone it waits,
# with any edits, under a name that Podman does not read.
DROP_IN=${DPKG_ROOT:-}/etc/containers/containers.conf.d/50-bypass.conf
set_drop_in_aside() { [[ ! -e $DROP_IN ]] || mv -f "$DROP_IN" "$DROP_IN.removed"; }
bring_drop_in_back() { [[ ! -e $DROP_IN.removed || -e $DROP_IN ]] || mv "$DROP_IN.removed" "$DROP_IN"; }

# In a chroot or another root, the sessions and services in /run are not those of this installation.
if_live() { [[ -n ${DPKG_ROOT:-} ]] || ischroot || "$@"; }
