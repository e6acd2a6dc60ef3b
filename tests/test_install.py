"""`make install` and `make uninstall`, typed on a host that has no compiler, after `make` has run elsewhere."""

import json
import os
import re
import shutil

import pytest

from harness.commands import execute
from harness.net import ECHO, FAR, attempt, dial, new_port, ping, switched, switches, visit
from harness.place import from_caller
from harness.scope import defer
from harness.servers import answering
from harness.testbed import CHECKOUT
from harness.wait import wait_for
from local.requests import greeting
from local.rig import SOCKET, helper_pid

PROFILE = f"PROFILE={os.environ.get('PROFILE', 'release')}"
DROP_IN = "/etc/containers/containers.conf.d/50-bypass.conf"
HOOK_DIRECTORIES = {
    "default": "/usr/share/containers/oci/hooks.d",
    "implicit": "/etc/containers/oci/hooks.d",
    "configured": "/opt/hooks.d",
}


def needed_files(*settings):
    """The build's stamp, and the source of each installed file."""
    show = "--eval=show:; @echo 0 $(OUT)/.built; printenv FILES"
    lines = execute(["make", "-sC", CHECKOUT, show, "show", *settings]).check().stdout.splitlines()
    return [line.split()[1] for line in lines if line.split()[0][-1].isdigit()]


@pytest.fixture(scope="module")
def make(testbed, host):
    """Runs make in a built copy of the checkout, and gives all that it printed."""
    copy = testbed.directory / "checkout"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "target", "tests", "node_modules"))
    for here, there in zip(needed_files(), needed_files("CARGO_TARGET_DIR=target"), strict=True):
        (copy / there).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(CHECKOUT / here, copy / there)

    def run(place, *args, succeeds=True):
        result = place.run("make", "-C", f"{testbed.inside}/checkout", PROFILE, *args, check=succeeds)
        assert succeeds or result.returncode
        return f"{result.stdout}\n{result.stderr}"

    return run


@pytest.fixture(scope="module")
def spare_host(testbed):
    return testbed.boot("b")


@pytest.fixture
def spare(spare_host, make):
    """A host with nothing installed. To save boots, each test hands it on as it found it."""
    defer(spare_host.podman, "network", "prune", "--force")
    defer(make, spare_host.root, "uninstall")
    return spare_host


def files(host, *directories):
    """Every file and link, and any directory that is named for us. Podman's own data is left out."""
    ours = ["(", "!", "-type", "d", "-o", "-name", "*bypass*", ")", "-print"]
    return set(
        host.root.out("find", *directories, "-path", "*/.local/share/containers", "-prune", "-o", *ours).split("\n")
    )


def first_container(host, *args):
    host.podman("network", "create", "--driver=bypass", "fast")
    return host.container(*args)


def keeping_a_connection():
    with dial() as sock:
        yield switched(sock)
        from_caller()
        yield ping(sock)


def test_an_install_works_at_once_and_after_a_reboot_and_uninstalls_cleanly(spare, make):
    before = files(spare, "/etc", "/usr/local", "/usr/lib/systemd")
    make(spare.root, "install")
    with first_container(spare) as box:
        assert box(switches)
    assert spare.user(attempt, greeting) == "ENOENT"
    spare.root.run("systemctl", "enable", "--now", SOCKET)
    assert spare.user(greeting) == {"Ok": None}

    spare.reboot()
    assert spare.user(greeting) == {"Ok": None}
    assert spare.systemctl("is-active", "bypassd.socket") == "active"
    with spare.container() as box:
        assert box(switches)

    said = make(spare.root, "uninstall")
    assert "can no longer start containers" in said and "left running" not in said
    assert files(spare, "/etc", "/usr/local", "/usr/lib/systemd") == before
    assert spare.systemctl("list-units", "--all", "--plain", "--no-legend", "bypassd*") == ""
    assert spare.root.out("find", "/run/user/1000", "-name", "bypassd*") == ""
    assert (spare.user(attempt, greeting), helper_pid(spare)) == ("ENOENT", 0)
    spare.podman("network", "rm", "fast")
    assert spare.podman("run", "--rm", "--network=podman", f"-p{new_port()}:80", "apps", "echo", "ok") == "ok"
    assert "Nothing is installed" in make(spare.root, "uninstall")


def test_apparmor_gets_a_profile_only_if_it_can_read_it(spare, make):
    profile, abi = "/etc/apparmor.d/bypassd", "/etc/apparmor.d/abi/4.0"
    make(spare.root, "install")
    parsed = spare.root.out("apparmor_parser", "--skip-kernel-load", "--skip-cache", "--preprocess", profile)
    assert '"/usr/local/libexec/bypassd/bypassd" flags=(unconfined)' in parsed
    spare.root.run("apparmor_parser", "--skip-kernel-load", "--skip-cache", profile)
    make(spare.root, "uninstall")
    defer(spare.root.run, "mv", f"{abi}.away", abi)
    spare.root.run("mv", abi, f"{abi}.away")
    make(spare.root, "install")
    assert profile not in files(spare, "/etc/apparmor.d")


def test_an_uninstall_names_the_file_that_breaks_a_plain_podman_run(spare, make):
    make(spare.root, "install")
    spare.podman("network", "create", "--driver=bypass", "fast")
    spare.user.run("bypassctl", "default", "fast")
    [file] = re.findall(r"~/\S+", make(spare.root, "uninstall"))
    assert spare.user.run("podman", "run", "--rm", "apps", "true", check=False).returncode
    spare.user.sh(f"rm {file}")
    spare.podman("run", "--rm", "apps", "true")


def test_a_node_rejoins_at_login_whatever_systemd_takes_for_the_state_directory(host):
    """Before version 254, it takes the directory for configuration."""
    home = "/tmp/rejoining"
    defer(host.user.run, "rm", "-rf", home)

    def rejoins(state):
        command = "systemd-analyze", "--user", "condition", "--unit=bypassd-rejoin.service"
        return not host.user.run(*command, env={"HOME": home, "XDG_STATE_HOME": state}, check=False).returncode

    assert not rejoins(f"{home}/.config")
    host.user.write(f"{home}/state/bypassd/clusters/mesh", "")
    assert rejoins(f"{home}/state")
    host.user.write(f"{home}/.local/state/bypassd/clusters/mesh", "")
    assert rejoins(f"{home}/.config")


@pytest.mark.parametrize("prefix", ["~/.local", "/home/dev/my programs"])
def test_a_user_installs_for_themselves(spare, far, make, prefix):
    before, port = files(spare, "/home"), new_port()
    make(spare.user, "install", f"PREFIX={prefix}")
    with first_container(spare, f"-p{port}:8000") as box:
        box.serve(answering, 8000)
        assert box(switches)
        assert far(visit, spare.address, port) == "pong"
    program = spare.root.out("readlink", f"/proc/{spare.daemon_pid()}/exe")
    assert program == prefix.replace("~", "/home/dev") + "/libexec/bypassd/bypassd"
    assert not [name for name in files(spare, "/home") if "sockmap" in name]

    make(spare.user, "uninstall", f"PREFIX={prefix}")
    assert files(spare, "/home") == before
    assert spare.daemon_pid() == 0


def test_a_running_container_outlasts_an_upgrade_and_an_uninstall(spare, far, make):
    port = new_port()
    make(spare.root, "install")
    box = first_container(spare, f"-p{port}:8000")
    box.serve(answering, 8000)
    connection, old_pid = box.serve(keeping_a_connection), spare.daemon_pid()
    assert connection.first

    assert "Restarted the daemon of dev" in make(spare.root, "install")
    new_pid = spare.daemon_pid()
    assert new_pid not in (0, old_pid)
    assert "deleted" not in spare.root.out("readlink", f"/proc/{new_pid}/exe")
    connection.send("go on")
    assert connection.result() == "ping"
    assert box(switches)
    assert far(visit, spare.address, port) == "pong"

    said = make(spare.root, "uninstall")
    assert "dev has containers running" in said and "their socket calls" in said
    assert spare.daemon_pid() == new_pid
    assert box(switches)
    assert far(visit, spare.address, port) == "pong"
    refused = spare.user.run("podman", "run", "--rm", "--network=fast", "apps", "true", check=False)
    assert refused.returncode and "bypass" in refused.stderr

    make(spare.root, "install")
    assert spare.daemon_pid() not in (0, new_pid)
    assert box(switches)


def test_after_an_uninstall_calls_fail_once_the_daemon_has_gone(spare, make):
    make(spare.root, "install")
    box = first_container(spare)
    make(spare.root, "uninstall")
    spare.user.run("kill", "-KILL", spare.daemon_pid())
    assert box(attempt, dial) == "ENOSYS"
    wait_for(lambda: not spare.root.out("find", "/run/user/1000", "-name", "bypassd*"))

    spare.user.run("podman", "stop", "--time=0", box.name, check=False)
    spare.podman("network", "disconnect", "fast", box.name)
    spare.podman("network", "connect", "podman", box.name)
    spare.podman("start", box.name)
    assert box.wait()(visit, FAR, ECHO) == "ping"


def hooks_that_run(place):
    """Needs no image, which root lacks."""
    place.run("podman", "run", "--rm", "--network=none", "-v/usr:/usr:ro", "--rootfs", "/opt/root:O", "true")
    return set(place.sh("ls /tmp/hooks; rm -f /tmp/hooks/*").split())


def test_the_drop_in_takes_no_hook_directory_away(spare, make):
    root, places = spare.root, (spare.user, spare.root)
    root.sh("mkdir -m777 /tmp/hooks /opt/root; cp -P /bin /lib* /opt/root; chown -hR dev: /opt/root")
    for name, directory in HOOK_DIRECTORIES.items():
        hook = {"path": "/usr/bin/touch", "args": ["touch", f"/tmp/hooks/{name}"]}
        text = json.dumps({"version": "1.0.0", "hook": hook, "when": {"always": True}, "stages": ["createRuntime"]})
        root.write(f"{directory}/{name}.json", text)

    before = [hooks_that_run(place) for place in places]
    assert all("default" in hooks for hooks in before)
    make(root, "install")
    assert [hooks_that_run(place) for place in places] == before
    defer(root.run, "rm", "-r", "/etc/containers/containers.conf", *HOOK_DIRECTORIES.values())
    root.write("/etc/containers/containers.conf", f'[engine]\nhooks_dir = ["{HOOK_DIRECTORIES["configured"]}"]\n')
    assert [hooks_that_run(place) for place in places] == [{"configured"}] * 2


def test_a_staged_install_names_the_final_paths_and_starts_nothing(host, make):
    stage, pid = "/tmp/staged files", host.daemon_pid()
    make(host.user, "install", f"DESTDIR={stage}", "PREFIX=/opt/fast")
    assert '"/opt/fast/libexec/bypassd/plugins"' in host.user.out("cat", stage + DROP_IN)
    host.user.run("test", "-x", f"{stage}/opt/fast/libexec/bypassd/plugins/bypass")
    host.user.run("test", "-f", f"{stage}/usr/local/lib/systemd/user/sockets.target.wants/bypassd.socket")
    unit = host.user.out("cat", f"{stage}/usr/local/lib/systemd/system/bypassd-sockmap.service")
    assert "ExecStart=/opt/fast/libexec/bypassd/bypassd-sockmap\n" in unit
    assert host.user.run("grep", "-rIlE", "staged|@[A-Z]+DIR@", stage, check=False).stdout == ""
    make(host.user, "uninstall", f"DESTDIR={stage}", "PREFIX=/opt/fast")
    assert files(host, stage) == {""}
    assert host.daemon_pid() == pid


@pytest.mark.parametrize(
    ("who", "prefix", "message"),
    [
        ("user", "/usr/local", "sudo make install"),
        ("user", "local", "not an absolute path"),
        ("user", "~/100%", "choose another"),
        ("root", "/home/dev/.local", "without sudo"),
    ],
)
def test_a_wrong_prefix_is_refused_and_changes_nothing(host, make, who, prefix, message):
    before = files(host, "/etc", "/usr/local", "/home")
    assert message in make(getattr(host, who), "install", f"PREFIX={prefix}", succeeds=False)
    assert files(host, "/etc", "/usr/local", "/home") == before
