"""The two ways to get bypassd from elsewhere: a Debian package, and a clone."""

import os
import re
import shutil
from pathlib import Path

import pytest

from harness.commands import execute
from harness.net import new_port, switches, visit
from harness.scope import defer
from harness.servers import answering
from harness.testbed import CHECKOUT
from local.requests import greeting
from local.rig import SOCKET, helper_pid
from test_install import DROP_IN, files, first_container, keeping_a_connection, needed_files

BUILD_SECONDS = 1200
TARGET = CHECKOUT / os.environ.get("CARGO_TARGET_DIR", "target")


def run(*command, **options):
    return execute(command, timeout=BUILD_SECONDS, **options).check().stdout


@pytest.fixture(scope="module")
def package(testbed, host):
    """The path of `make deb`'s package, on the hosts."""
    built = Path(re.search(r"apt install (.*)", run("make", "-C", CHECKOUT, "deb"))[1])
    shutil.copy(built, testbed.directory)
    return f"{testbed.inside}/{built.name}"


@pytest.fixture(scope="module")
def clean_host(testbed):
    return testbed.boot("b")


@pytest.fixture
def clean(clean_host):
    """A host without bypassd. To save boots, each test hands it on as it found it."""
    defer(clean_host.podman, "network", "prune", "--force")
    defer(apt, clean_host, "purge", "?exact-name(bypassd)")
    return clean_host


def apt(host, *args):
    result = host.root.run("apt-get", "--yes", *args, env={"DEBIAN_FRONTEND": "noninteractive"})
    return f"{result.stdout}\n{result.stderr}"


def stock_podman_works(host):
    result = host.user.run("podman", "run", "--rm", "--network=podman", f"-p{new_port()}:80", "apps", "echo", "ok")
    return (result.stdout, result.stderr) == ("ok", "")


def test_the_package_installs_switches_and_is_purged_without_a_trace(clean, package):
    before = files(clean, "/etc", "/usr")
    assert "Warning" not in apt(clean, "install", package)
    assert clean.root.out("dpkg-query", "--show", "--showformat=${Conffiles}", "bypassd").split()[0] == DROP_IN
    assert "libseccomp2" in clean.root.out("dpkg-query", "--show", "--showformat=${Depends}", "bypassd")
    assert clean.root.out("find", "/usr/libexec/bypassd", "!", "-user", "root", "-o", "-perm", "/022") == ""
    assert "Bypass networks" in clean.user.out("cockpit-bridge", "--packages")
    with first_container(clean) as box:
        assert box(switches)
        assert box.name in clean.user.out("bypassctl", "status")
    clean.root.run("systemctl", "enable", "--now", SOCKET)
    assert clean.user(greeting) == {"Ok": None}

    assert "left running" not in apt(clean, "purge", "bypassd")
    assert helper_pid(clean) == 0
    assert files(clean, "/etc", "/usr") == before
    assert clean.systemctl("list-units", "--all", "--plain", "--no-legend", "bypassd*") == ""
    assert clean.root.out("find", "/run/user/1000", "-name", "bypassd*") == ""


def test_a_container_and_an_edited_drop_in_outlast_an_upgrade_and_a_removal(clean, far, package):
    port = new_port()
    apt(clean, "install", package)
    clean.root.sh(f"echo '# edited' >>{DROP_IN}")
    box = first_container(clean, f"-p{port}:8000")
    box.serve(answering, 8000)
    connection, old_pid = box.serve(keeping_a_connection), clean.daemon_pid()
    assert connection.first

    assert "Restarted the daemon of dev" in clean.root.out("dpkg", "--install", package)
    assert clean.daemon_pid() not in (0, old_pid)
    connection.send("go on")
    assert connection.result() == "ping"

    said = apt(clean, "remove", "bypassd")
    assert "dev has containers running" in said and "90-bypass-default.conf" in said
    assert clean.root.out("find", "/etc/containers", "-name", "*bypass*.conf") == ""
    assert stock_podman_works(clean)
    assert box(switches)

    assert "Restarted the daemon of dev" in apt(clean, "install", package)
    assert clean.root.out("tail", "-n1", DROP_IN) == "# edited"
    assert box(switches)
    assert far(visit, clean.address, port) == "pong"
    assert clean.container()(switches)


@pytest.fixture
def clone(tmp_path):
    """A clone of all that `git add` would take. It keeps the files' times, so the checkout's build serves it too."""
    origin, copy = tmp_path / "origin.git", tmp_path / "clone"
    git = ["git", f"--git-dir={origin}", f"--work-tree={CHECKOUT}", "-c", "user.name=test", "-c", "user.email="]
    run("git", "init", "--bare", origin)
    run(*git, "add", "--all", ":/")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot")
    run("git", "clone", origin.as_uri(), copy)
    for name in run("git", "-C", copy, "ls-files").splitlines():
        os.utime(copy / name, (0, (CHECKOUT / name).stat().st_mtime))
    return copy


def test_make_install_works_from_a_clone(clean, package, testbed, clone):
    """Comes last, since it leaves the host installed. `package` has built the panel."""
    command = testbed.command("install", clean.name, clone)
    run(*command, env={"CARGO_TARGET_DIR": str(TARGET), "PANEL": "auto"})
    assert "Bypass networks" in clean.user.out("cockpit-bridge", "--packages")
    assert first_container(clean)(switches)


def test_without_node_the_panel_is_left_out_with_a_word(tmp_path):
    (tmp_path / "node").symlink_to(shutil.which("false"))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CARGO_TARGET_DIR": str(tmp_path), "SUDO_USER": "root"}
    assert "left out: it needs Node.js" in run(CHECKOUT / "contrib/cockpit/build", "auto", env=env)


def test_without_clang_the_root_helper_is_left_out_with_a_word(tmp_path):
    """A build without the helper, which is newer than its sources."""
    out = tmp_path / "target" / "debug"
    out.mkdir(parents=True)
    for name in needed_files("PROFILE=dev", f"CARGO_TARGET_DIR={out.parent}"):
        if name.startswith(str(out)) and "sockmap" not in name:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).touch()
    settings = "PROFILE=dev", "PANEL=no", f"CARGO_TARGET_DIR={out.parent}", f"DESTDIR={tmp_path}/stage"
    assert "left out: it needs clang" in run("make", "-C", CHECKOUT, "install", *settings, env={"CLANG": "false"})
    assert list(tmp_path.glob("stage/**/bypassctl")) and not list(tmp_path.glob("stage/**/*sockmap*"))
