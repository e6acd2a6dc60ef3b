"""What `podman run` says when the daemon is slow to answer."""

from harness.host import IMAGE, UNIT
from harness.net import switches
from harness.scope import defer


def start(host):
    """A container on the network `fast`, and what its start printed to stderr."""
    box = host.planned_container()
    arguments = f"--name={box.name}", "--network=fast", "-v/share:/share", IMAGE, *box.command
    warnings = host.user.run("podman", "run", "--detach", *arguments).stderr
    return box.wait(), warnings


def test_a_daemon_that_is_still_starting_is_waited_for(host):
    """The delay is longer than the 3 s that the plugin waits for a daemon that has started."""
    defer(host.systemctl, "daemon-reload")
    delay = host.user.write(f"/run/user/1000/systemd/user/{UNIT}.d/slow.conf", "[Service]\nExecStartPre=sleep 5\n")
    defer(host.user.run, "rm", "-r", delay.removesuffix("/slow.conf"))
    host.systemctl("daemon-reload")
    host.systemctl("stop", UNIT)
    box, warnings = start(host)
    assert warnings == "" and box(switches)


def test_a_daemon_that_hangs_is_given_up_with_a_warning(host):
    host.systemctl("start", UNIT)
    pid = host.daemon_pid()
    defer(host.user.run, "kill", "-CONT", pid)
    host.user.run("kill", "-STOP", pid)
    box, warnings = start(host)
    assert f"{box.name} may run at the speed of a stock bridge: the daemon does not answer: waited" in warnings
    host.user.run("kill", "-CONT", pid)
    assert not box(switches)
