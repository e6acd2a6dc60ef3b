# shellcheck shell=bash
# What users' running sessions need after an install or a removal. Shared by contrib/install and the packages' scripts,
# which each define `unit_text NAME` to print a unit as it was installed.

# each_session CMD: runs CMD with OWNER and RUNTIME set, for each user of this installation whose systemd is running.
each_session() {
  local socket
  for socket in /run/user/*/systemd/private; do
    RUNTIME=${socket%/systemd/private}
    [[ -S $socket && $RUNTIME != */0 ]] || continue
    OWNER=$(id -nu "${RUNTIME##*/}") || continue
    "$1"
  done
}

# Root never touches a user's directory itself, where any name may be a link.
as_owner() {
  local become=()
  ((EUID != 0)) || become=(setpriv --reuid "$OWNER" --regid "$(id -g "$OWNER")" --clear-groups)
  "${become[@]}" env -i XDG_RUNTIME_DIR="$RUNTIME" timeout 60 "$@"
}

user_systemctl() { as_owner systemctl --user "$@"; }

activate() {
  local running=
  if user_systemctl -q is-active bypassd.service; then running=yes; fi
  as_owner rm -f "$RUNTIME"/systemd/user/bypassd.{service,socket} || true
  if user_systemctl daemon-reload && user_systemctl start bypassd.socket && user_systemctl try-restart bypassd.service; then
    [[ -z $running ]] || echo "Restarted the daemon of $OWNER; its containers keep running."
  else
    echo "Warning: bypassd is not ready for $OWNER, who can see why with: journalctl --user -u bypassd" >&2
  fi
  # The bus does not notice a directory of services that is new.
  ! user_systemctl -q is-active dbus.service || user_systemctl reload dbus.service || true
}

# Gives the daemon units that last only as long as it does. With none, systemd would drop the containers' listeners,
# and a new install could not take them over. With the old ones, containers would hang on a daemon that cannot start.
retire() {
  local units=$RUNTIME/systemd/user
  as_owner mkdir -p "$units" &&
    unit_text bypassd.socket | as_owner tee "$units/bypassd.socket" >/dev/null &&
    as_owner tee "$units/bypassd.service" >/dev/null <<END
$(unit_text bypassd.service)

[Service]
Restart=no
FileDescriptorStorePreserve=no
ExecStopPost=-systemctl --user --no-block stop bypassd.socket
ExecStopPost=-rm -rf %t/bypassd %t/systemd/user/bypassd.service %t/systemd/user/bypassd.socket
END
}

deactivate() {
  if user_systemctl list-unit-files bypassd.service &>/dev/null; then
    echo "$OWNER has another installation, which stays."
    activate
    return
  fi
  if user_systemctl -q is-active bypassd.service && compgen -G "$RUNTIME/bypassd/namespaces/*.json" >/dev/null; then
    retire || return 0
    cat <<END
$OWNER has containers running on bypass networks, so that user's daemon was left running.
  They work until it stops, at the latest with the user's last session. From then on their socket calls
  fail, until they are restarted on another network. Podman can stop them, but complains of an unknown driver.
END
  else
    user_systemctl stop bypassd.socket bypassd.service 2>/dev/null || true
    user_systemctl clean --what=fdstore bypassd.service 2>/dev/null || true
    as_owner rm -rf "$RUNTIME/bypassd" || true
  fi
  user_systemctl daemon-reload || true
}

# The root helper runs only once an administrator has enabled it. What it has joined stays joined without it.
can_manage_helper() { ((EUID == 0)) && [[ -d /run/systemd/system ]]; }

refresh_helper() {
  can_manage_helper || return 0
  { systemctl daemon-reload && systemctl try-restart bypassd-sockmap.service; } ||
    echo "Warning: the helper for local=sockmap did not restart; see: journalctl -u bypassd-sockmap" >&2
}

stop_helper() {
  can_manage_helper || return 0
  systemctl stop bypassd-sockmap.socket bypassd-sockmap.service 2>/dev/null || true
  rm -f /etc/systemd/system/sockets.target.wants/bypassd-sockmap.socket
  systemctl daemon-reload || true
}

APPARMOR_PROFILE=/etc/apparmor.d/bypassd

# add_apparmor_profile DATADIR. AppArmor before version 4 restricts no user namespace, and would fail on the profile.
add_apparmor_profile() {
  ((EUID == 0)) && [[ -f /etc/apparmor.d/abi/4.0 ]] || return 0
  install -m644 "$1/bypassd/apparmor.d/bypassd" "$APPARMOR_PROFILE"
  [[ ! -d /sys/kernel/security/apparmor ]] || apparmor_parser --replace "$APPARMOR_PROFILE" ||
    echo "Warning: AppArmor did not load $APPARMOR_PROFILE, so local=pair may stay on the bridge" >&2
}

# The kernel keeps its copy until the next boot, for a daemon that is left running.
remove_apparmor_profile() { ((EUID != 0)) || rm -f "$APPARMOR_PROFILE"; }
