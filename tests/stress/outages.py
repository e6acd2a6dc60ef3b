"""The ways in which the daemon goes away and comes back. Each returns once the new one runs."""

import contextlib
import os
import signal

from harness.host import UNIT

SOCKET = "bypassd.socket"


@contextlib.contextmanager
def replacing(host):
    old = host.daemon_pid()
    assert old, "no daemon is running"
    yield old
    host.wait_for_new_daemon(old)


def send(pid, number):
    os.kill(pid, number)


def kill(host):
    with replacing(host) as pid:
        host.user(send, pid, signal.SIGKILL)


def kill_parent(host):
    with replacing(host):
        host.user(send, host.parent_pid(), signal.SIGKILL)


def kill_service(host):
    with replacing(host):
        # It reports a failure if the first process's end takes the second away before its turn.
        host.systemctl("kill", "--signal=KILL", UNIT, check=False)


def restart(host):
    with replacing(host):
        host.systemctl("restart", UNIT)


def stop(host):
    """Nobody starts it again but the daemon itself."""
    with replacing(host):
        # `systemctl` calls its job cancelled if the new start overtakes it.
        host.systemctl("stop", "--no-block", UNIT)


@contextlib.contextmanager
def stopped_with_socket(host):
    with replacing(host):
        try:
            host.systemctl("stop", SOCKET, UNIT)
            yield
        finally:
            host.systemctl("start", UNIT)


def stop_and_start(host):
    with stopped_with_socket(host):
        assert host.daemon_pid() == 0


@contextlib.contextmanager
def frozen(host):
    """All that is meant for the daemon piles up, for an outage to meet."""
    pid = host.daemon_pid()
    host.user(send, pid, signal.SIGSTOP)
    try:
        yield
    finally:
        if host.daemon_pid() == pid:
            host.user(send, pid, signal.SIGCONT)
