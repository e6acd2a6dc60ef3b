# shellcheck shell=bash
# What `make uninstall` and the packages' scripts say once the files have gone.

removal_notice() {
  cat <<'END'
Bypass networks can no longer start containers; `podman network rm` removes one.
If a user has run `bypassctl default NAME`, a plain `podman run` fails until that user deletes this file:
  ~/.config/containers/containers.conf.d/90-bypass-default.conf
END
}
