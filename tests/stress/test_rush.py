"""Threads that make calls in a rush get a second thread of the daemon's, and cannot tell."""

import contextlib
import select
import socket
import time
from pathlib import Path

import pytest

from harness.net import FAR, new_port, switched
from harness.place import told
from harness.wait import PATIENCE, wait_for
from stress import load, outages, stalls, watch
from stress.load import ask


def plain(ports, number):
    return load.dial(FAR, ports, number)


def timed(ports, _):
    sock = stalls.with_limit(load.abrupt(), socket.SO_SNDTIMEO, PATIENCE)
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
        assert poller.poll(PATIENCE) == [(sock.fileno(), select.EPOLLOUT)]
    load.greet(sock, ports[0])
    return sock


def rusher(ports):
    """Three threads ask for a switched socket's name. Each `ask(job, (kind, count))` connects meanwhile."""
    tally, first = load.Tally(), load.dial(FAR, ports)
    name, end = first.getsockname(), time.monotonic() + 240

    def spin():
        while time.monotonic() < end:
            with tally.errors():
                if first.getsockname() != name:
                    tally.add("wrong name")

    for _ in range(3):
        tally.thread(spin)
    while True:
        yield tally.read()
        kind, count = told()
        for number in range(count):
            with tally.errors(), globals()[kind](ports, number) as sock:
                tally.add("switched" if switched(sock) else "bridged")


def at_work(pid, name):
    """The daemon's threads of this name that have slept often enough to have taken calls."""
    count = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            status = dict(line.split(":", 1) for line in (thread / "status").read_text().splitlines())
            count += status["Name"].strip() == name and int(status["voluntary_ctxt_switches"]) > 100
    return count


def await_deputy(host, box):
    name = host.podman("inspect", "--format={{.Id}}", box.name)[:12]
    wait_for(lambda: host.root(at_work, wait_for(host.daemon_pid), name) == 2)


@pytest.fixture
def rush(host, far):
    box, ports = host.container(), [new_port(), new_port()]
    server, client = far.serve(load.server, ports), box.serve(rusher, ports, timeout=240)
    await_deputy(host, box)
    return box, server, client


@pytest.mark.usefixtures("same_daemon")
def test_every_kind_of_connect_is_switched_once(host, rush):
    box, server, client = rush
    kinds = {"plain": 300, "timed": 5, "bound": 5, "watched": 5}
    for kind, count in kinds.items():
        await_deputy(host, box)
        tally = ask(client, (kind, count))
    total = sum(kinds.values())
    assert tally == {"switched": total}
    assert ask(server) == {"accepted": total + 1, "greeted": total + 1}


@pytest.mark.parametrize("outage", [outages.kill, outages.restart])
def test_no_call_is_lost_with_the_daemon(host, rush, outage):
    box, _, client = rush
    for _ in range(3):
        outage(host)
        # Only a rush that goes on brings the next deputy.
        await_deputy(host, box)
    assert ask(client, ("plain", 10)) == {"switched": 10}


def test_a_change_of_mode_reaches_both_threads(host, rush):
    box, _, client = rush
    host.user.run("bypassctl", "set-mode", "--container", box.name, "off")
    wait_for(lambda: "bridged" in ask(client, ("plain", 1)))
    await_deputy(host, box)
    before = ask(client, ("plain", 0))
    assert ask(client, ("plain", 20)) == before | {"bridged": before["bridged"] + 20}


def test_the_second_thread_goes_when_the_rush_is_over(host, far):
    box, ports = host.container(), [new_port()]
    far.serve(load.server, ports)
    assert box(load.is_switched, FAR, ports)
    before = watch.usage(host)
    with box.serve(rusher, ports):
        await_deputy(host, box)
    assert watch.growth(host, before, descriptors=8) == {}
