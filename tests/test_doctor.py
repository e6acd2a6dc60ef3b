"""The commands that look after an installation: `bypassctl doctor` and `default`, and its manual."""

import re

import pytest

from harness.control import (
    ctl,
    diagnosis,
    refusal,
    temporary_file,
)
from harness.net import CLOSED, switches, visit
from harness.scope import defer
from harness.wait import eventually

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
    assert all("systemctl --user unmask" in found[check] for check in ("daemon", "bus"))
    assert "bypassctl doctor" in refusal(host, "bypassctl", "status")


RULE = "'table inet own { chain own { type filter hook %s priority 0; tcp dport 9 reject; }; }'"


def test_doctor_and_status_name_a_containers_own_rule_and_the_cure_works(host):
    box, other = host.container("--cap-add=NET_ADMIN"), host.container()
    box.sh("nft " + RULE % "output")
    [(name, finding)] = diagnosis(host).items()
    assert name == "running" and re.match(f"warning: {box.name} is not switched: .*own.*nft list ruleset", finding)
    text = host.user.out("bypassctl", "status", box.name)
    assert "Cure: remove the rules" in text and other.name not in text
    box.sh("nft flush ruleset")
    assert diagnosis(host) == {} and "Cure" not in host.user.out("bypassctl", "status", box.name)
    assert [found["name"] for found in ctl(host, "status", other.inspect()["Id"][:12])["containers"]] == [other.name]
    assert "no running container" in refusal(host, "bypassctl", "status", "nobody")


def test_doctor_names_a_rule_in_podmans_namespace_and_the_cure_works(host):
    box, nft = host.container(), "podman unshare --rootless-netns /usr/sbin/nft "
    host.user.sh(nft + RULE % "forward")
    found = diagnosis(host)
    host.user.sh(nft + "delete table inet own")
    assert box.name in found["running"]
    assert all("--rootless-netns nft list ruleset" in finding for finding in found.values()), found
    assert diagnosis(host) == {}


@pytest.mark.parametrize("mode", ["off", "egress"])
def test_doctor_names_an_annotation_in_containers_conf(host, mode):
    temporary_file(
        host, path := f"{DROP_INS}/70-mine.conf", f'[containers]\nannotations = ["io.bypassd.mode={mode}"]\n'
    )
    assert re.search("`annotations` in containers.conf$", diagnosis(host)["switch"])
    host.user.run("rm", path)
    assert diagnosis(host) == {}


def test_doctor_names_damaged_settings_and_the_cure_works(host):
    defer(host.systemctl, "restart", "bypassd")
    temporary_file(host, path := "/home/dev/.local/state/bypassd/settings.json", "{")
    host.systemctl("restart", "bypassd")
    assert re.match(f"warning: .*{path}.*remove it, then run", diagnosis(host)["settings"])
    assert "No saved mode applies" in host.user.out("bypassctl", "status")
    host.user.run("rm", path)
    host.systemctl("restart", "bypassd")
    assert diagnosis(host) == {}


def test_localhost_and_neighbours_do_not_count_as_not_switched(host):
    box, neighbour = host.container(), host.container()
    for address in "127.0.0.1", neighbour.name:
        assert box(visit, address, CLOSED) == "ECONNREFUSED"

    def left():
        return set(ctl(host, "status", box.name)["containers"][0]["counts"]["left"])

    assert eventually({"loopback", "podman-network"}, left) == {"loopback", "podman-network"}
    assert re.search(r" 0 +0 +0 +seal$", host.user.out("bypassctl", "status", box.name))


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
    assert "Nothing is sent" in host.user.out("cat", "/usr/share/man/man1/bypassctl-explain.1")
    script = """. /usr/share/bash-completion/completions/bypassctl
        COMP_WORDS=(bypassctl se) COMP_CWORD=1; _bypassctl bypassctl se bypassctl; echo "${COMPREPLY[@]}" """
    assert host.user.out("bash", "-c", script) == "set-mode"
