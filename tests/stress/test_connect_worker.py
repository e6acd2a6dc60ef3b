"""The connect worker: a second daemon thread for a container whose threads make trapped calls at a high rate.

The container's programs must notice no difference.
"""

import contextlib
import select
import socket
import time
from pathlib import Path

import pytest

from harness.net import FAR, new_port, switched
from harness.place import from_caller
from harness.wait import TIMEOUT, wait_for
from stress import load, outages, stalls, watch
from stress.load import ask


def plain(ports, number):
    return load.dial(FAR, ports, number)


def timed(ports, _):
    sock = stalls.with_limit(load.abrupt(), socket.SO_SNDTIMEO, TIMEOUT)
    sock.connect((FAR, ports[0]))
    load.greet(sock, ports[0])
    return sock


def bound(ports, _):
    sock = load.abrupt()
    sock.bind(("0.0.0.0", 0))
    port = sock.getsockname()[1]
    sock.connect((FAR, ports[0]))
    load.greet(sock, ports[0])
    assert sock.getsockname()[1] == port
    return sock


def watched(ports, _):
    sock = load.abrupt(socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with select.epoll() as poller:
        poller.register(sock, select.EPOLLOUT)
        sock.connect_ex((FAR, ports[0]))
        assert poller.poll(TIMEOUT) == [(sock.fileno(), select.EPOLLOUT)]
    load.greet(sock, ports[0])
    return sock


def busy_client(ports):
    """Three threads ask for a switched socket's name. Each `ask(job, (kind, count))` connects meanwhile."""
    counters, first = load.Counters(), load.dial(FAR, ports)
    name, end = first.getsockname(), time.monotonic() + 240

    def spin():
        while time.monotonic() < end:
            with counters.errors():
                if first.getsockname() != name:
                    counters.add("wrong name")

    for _ in range(3):
        counters.thread(spin)
    while True:
        yield counters.read()
        kind, count = from_caller()
        for number in range(count):
            with counters.errors(), globals()[kind](ports, number) as sock:
                counters.add("switched" if switched(sock) else "bridged")


def active_threads(pid, name):
    """The daemon's threads of this name that have slept often enough to have taken calls."""
    count = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            status = dict(line.split(":", 1) for line in (thread / "status").read_text().splitlines())
            count += status["Name"].strip() == name and int(status["voluntary_ctxt_switches"]) > 100
    return count


def await_worker(host, box):
    name = host.podman("inspect", "--format={{.Id}}", box.name)[:12]
    wait_for(lambda: host.root(active_threads, wait_for(host.daemon_pid), name) == 2)


@pytest.fixture
def busy(host, far):
    box, ports = host.container(), [new_port(), new_port()]
    server, client = far.serve(load.server, ports), box.serve(busy_client, ports, timeout=240)
    await_worker(host, box)
    return box, server, client


@pytest.mark.usefixtures("same_daemon")
def test_every_kind_of_connect_is_switched_once(host, busy):
    box, server, client = busy
    kinds = {"plain": 300, "timed": 5, "bound": 5, "watched": 5}
    for kind, count in kinds.items():
        await_worker(host, box)
        counters = ask(client, (kind, count))
    total = sum(kinds.values())
    assert counters == {"switched": total}
    assert ask(server) == {"accepted": total + 1, "greeted": total + 1}


@pytest.mark.parametrize("outage", [outages.kill, outages.restart])
def test_no_call_is_lost_with_the_daemon(host, busy, outage):
    box, _, client = busy
    for _ in range(3):
        outage(host)
        # The new daemon starts a worker only if the calls still come at a high rate.
        await_worker(host, box)
    assert ask(client, ("plain", 10)) == {"switched": 10}


def test_a_change_of_mode_reaches_both_threads(host, busy):
    box, _, client = busy
    host.user.run("bypassctl", "set-mode", "--container", box.name, "off")
    wait_for(lambda: "bridged" in ask(client, ("plain", 1)))
    await_worker(host, box)
    before = ask(client, ("plain", 0))
    assert ask(client, ("plain", 20)) == before | {"bridged": before["bridged"] + 20}


def test_the_worker_ends_when_the_call_rate_drops(host, far):
    box, ports = host.container(), [new_port()]
    far.serve(load.server, ports)
    assert box(load.is_switched, FAR, ports)
    before = watch.usage(host)
    with box.serve(busy_client, ports):
        await_worker(host, box)
    assert watch.growth(host, before, descriptors=8) == {}
