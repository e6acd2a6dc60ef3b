"""The commands that look after an installation: `bypassctl doctor` and `default`, and its manual."""

import re

from harness.control import (
    ctl,
    diagnosis,
    refusal,
    temporary_file,
)
from harness.net import switches
from harness.scope import defer

DROP_INS = "/home/dev/.config/containers/containers.conf.d"
DEFAULT = f"{DROP_INS}/90-bypass-default.conf"


def test_doctor_makes_a_real_switch_and_leaves_nothing(host):
    def things():
        return host.user.sh(
            "podman ps -aq; podman network ls -q; podman images -q; find /run/user/1000 -maxdepth 1 -name '*doctor*'"
        )

    before = things()
    assert diagnosis(host) == {}
    assert things() == before


def test_doctor_notices_a_hook_that_does_nothing(host):
    hook = "/usr/libexec/bypassd/bypass-hook"
    host.root.run("mount", "--bind", "/usr/bin/cat", hook)
    defer(host.root.run, "umount", hook)
    [(name, finding)] = diagnosis(host).items()
    assert name == "switch" and re.match("fault: .*did not run the hook", finding)


# Runs a program whose `clone` with CLONE_NEWUSER fails with EPERM, the error that AppArmor gives on Ubuntu.
WITHOUT_USER_NAMESPACES = """
import ctypes, errno, os, sys
seccomp = ctypes.CDLL("libseccomp.so.2")
seccomp.seccomp_init.restype = ctypes.c_void_p
rules, clone = ctypes.c_void_p(seccomp.seccomp_init(0x7FFF0000)), seccomp.seccomp_syscall_resolve_name(b"clone")
has_flag = (ctypes.c_uint64 * 3)(7 << 32, os.CLONE_NEWUSER, os.CLONE_NEWUSER)
assert seccomp.seccomp_rule_add_array(rules, 0x50000 | errno.EPERM, clone, 1, has_flag) == 0
assert seccomp.seccomp_load(rules) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_doctor_only_warns_where_the_daemon_may_make_no_user_namespace(host):
    defer(host.systemctl, "restart", "bypassd")
    defer(host.systemctl, "daemon-reload")
    temporary_file(host, wrapper := "/home/dev/wrapper.py", WITHOUT_USER_NAMESPACES)
    unit = f"[Service]\nExecStart=\nExecStart=python3 {wrapper} /usr/libexec/bypassd/bypassd\n"
    temporary_file(host, "/home/dev/.config/systemd/user/bypassd.service.d/wrapper.conf", unit)
    host.systemctl("daemon-reload")
    host.systemctl("restart", "bypassd")
    [(name, finding)] = diagnosis(host).items()
    assert name == "outbound" and re.match("warning: .*user namespace.*apparmor", finding)
    assert host.container()(switches)


def test_doctor_gives_a_hint_for_each_fault(host):
    found = diagnosis(host, env={"CONTAINERS_CONF": "/dev/null", "DBUS_SESSION_BUS_ADDRESS": "unix:path=/none"})
    assert "CONTAINERS_CONF is set" in found["drop-in"] and re.match("warning: .*dbus-user-session", found["bus"])

    temporary_file(host, f"{DROP_INS}/70-mine.conf", "[engine]\nhooks_dir = [{append = false}]\n")
    helper = "/usr/libexec/bypassd/helpers/rootlessport"
    host.root.run("chmod", "-x", helper)
    defer(host.root.run, "chmod", "+x", helper)
    defer(host.systemctl, "start", "bypassd")
    defer(host.systemctl, "unmask", "--runtime", "bypassd.socket", "bypassd.service")
    host.systemctl("mask", "--runtime", "--now", "bypassd.socket", "bypassd.service")
    found = diagnosis(host)
    assert set(found) == {"hook", "helper", "daemon", "bus", "switch"}
    assert "70-mine.conf replaces engine.hooks_dir" in found["hook"] and helper in found["helper"]
    assert "systemctl --user unmask" in found["daemon"]
    assert "bypassctl doctor" in refusal(host, "bypassctl", "status")


def test_doctor_takes_the_first_helper_directory_as_podman_does(host):
    mine = '[Engine]\nENV = ["CONTAINERS_HELPER_BINARY_DIR=/opt/mine"]\n'

    def podman_uses():
        return host.podman("unshare", "printenv", "CONTAINERS_HELPER_BINARY_DIR")

    temporary_file(host, f"{DROP_INS}/70-later.conf", mine)
    assert podman_uses() == "/usr/libexec/bypassd/helpers" and diagnosis(host) == {}
    earlier = host.root.write("/etc/containers/containers.conf.d/40-earlier.conf", mine)
    defer(host.root.run, "rm", earlier)
    assert podman_uses() == "/opt/mine" and f"{earlier} sets CONTAINERS_HELPER" in diagnosis(host)["helper"]


def test_default_steers_a_plain_podman_run_and_is_undone(host):
    mine = "/home/dev/.config/containers/containers.conf"
    temporary_file(host, mine, "# mine\n[containers]\nnetns = 'pasta'")
    defer(host.user.run, "rm", "-f", DEFAULT)
    assert ctl(host, "default", "fast") == ctl(host, "default") == {"network": "fast", "file": DEFAULT}
    assert "uninstalled, delete this file" in host.user.out("cat", DEFAULT)
    with host.container(network=None) as box:
        assert box(switches)
    assert ctl(host, "default", "--undo") == ctl(host, "default", "--undo") == {"network": None, "file": None}
    with host.container(network=None) as box:
        assert not box(switches)
    assert host.user.out("cat", mine) == "# mine\n[containers]\nnetns = 'pasta'"


def test_default_knows_the_file_of_version_0_1_0_as_its_own(host):
    heading = "# Written by `bypassctl default`, and removed by `bypassctl default --undo`.\n\n"
    temporary_file(host, DEFAULT, heading + '[containers]\nnetns = "bridge"\n\n[network]\ndefault_network = "fast"\n')
    assert ctl(host, "default")["network"] == "fast"
    assert ctl(host, "default", "--undo")["network"] is None


def test_default_refuses_what_would_do_harm(host):
    def complaint(argument):
        return refusal(host, "bypassctl", "default", argument)

    assert "podman network create -d bypass" in complaint("missing") and "driver bridge" in complaint("stock")
    with host.planned_container() as old:
        host.podman("create", f"--name={old.name}", "--network=podman", "apps", "true")
        assert old.name in complaint("fast")
    temporary_file(host, f"{DROP_INS}/99-mine.conf", "[Containers]\nNetNS = 'pasta'\n")
    assert "99-mine.conf" in complaint("fast")
    host.user.run("test", "!", "-e", DEFAULT)

    temporary_file(host, DEFAULT, "# mine\n")
    assert "left alone" in complaint("fast") and "left alone" in complaint("--undo")
    assert host.user.out("cat", DEFAULT) == "# mine"


def test_the_manual_and_the_completions_are_installed(host):
    assert "No packet is sent" in host.user.out("cat", "/usr/share/man/man1/bypassctl-explain.1")
    script = """. /usr/share/bash-completion/completions/bypassctl
        COMP_WORDS=(bypassctl se) COMP_CWORD=1; _bypassctl bypassctl se bypassctl; echo "${COMPREPLY[@]}" """
    assert host.user.out("bash", "-c", script) == "set-mode"
