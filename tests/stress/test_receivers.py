"""Several receivers, as a container has while its threads connect at a high rate. Its programs must notice nothing."""

import errno
import os
import select
import socket
import time

import pytest

from compliance.calls import in_child
from harness.net import CLOSED, FAR, new_port, switched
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


def with_a_rare_option(ports, _):
    sock = load.abrupt()
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_THIN_LINEAR_TIMEOUTS, 1)
    sock.connect((FAR, ports[0]))
    load.greet(sock, ports[0])
    assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_THIN_LINEAR_TIMEOUTS) == 1
    return sock


def knock():
    with socket.socket() as sock:
        assert sock.connect_ex((FAR, CLOSED)) == errno.ECONNREFUSED


def busy_client(ports):
    """Three processes connect to a closed port without a pause. Each `ask(job, (kind, count))` connects meanwhile."""
    counters, end = load.Counters(), time.monotonic() + 240

    def spin():
        while time.monotonic() < end:
            knock()

    spinners = [in_child(spin) for _ in range(3)]
    while True:
        assert all(os.waitpid(spinner, os.WNOHANG)[0] == 0 for spinner in spinners)
        assert all(os.sched_getaffinity(spinner) == os.sched_getaffinity(0) for spinner in spinners)
        yield counters.read()
        kind, count = from_caller()
        for number in range(count):
            for _ in range(50 * (kind == "with_a_rare_option")):
                knock()
            with counters.errors(), globals()[kind](ports, number) as sock:
                counters.add("switched" if switched(sock) else "bridged")


def active_threads(pid, name):
    """The daemon's threads of this name that have slept often enough to have taken calls."""
    return sum(count > 100 for count in watch.sleeps(pid, name))


def await_receivers(host, box):
    name = host.podman("inspect", "--format={{.Id}}", box.name)[:12]
    wait_for(lambda: host.root(active_threads, wait_for(host.daemon_pid), name) >= 2)


@pytest.fixture
def busy(host, far):
    box, ports = host.container(), [new_port(), new_port()]
    server, client = far.serve(load.server, ports), box.serve(busy_client, ports, timeout=240)
    await_receivers(host, box)
    return box, server, client


@pytest.mark.usefixtures("same_daemon")
def test_every_kind_of_connect_is_switched_once(host, busy):
    box, server, client = busy
    kinds = {"plain": 300, "timed": 5, "bound": 5, "watched": 5, "with_a_rare_option": 20}
    for kind, count in kinds.items():
        await_receivers(host, box)
        counters = ask(client, (kind, count))
    total = sum(kinds.values())
    assert counters == {"switched": total}
    assert ask(server) == {"accepted": total, "greeted": total}


@pytest.mark.parametrize("outage", [outages.kill, outages.restart])
def test_no_call_is_lost_with_the_daemon(host, busy, outage):
    box, _, client = busy
    for _ in range(3):
        outage(host)
        await_receivers(host, box)
    assert ask(client, ("plain", 10)) == {"switched": 10}


def test_a_change_of_mode_reaches_every_receiver(host, busy):
    box, _, client = busy
    host.user.run("bypassctl", "set-mode", "--container", box.name, "off")
    wait_for(lambda: "bridged" in ask(client, ("plain", 1)))
    before = ask(client, ("plain", 0))
    assert ask(client, ("plain", 20)) == before | {"bridged": before["bridged"] + 20}


def test_all_but_one_end_when_the_call_rate_drops(host, far):
    box, ports = host.container(), [new_port()]
    far.serve(load.server, ports)
    assert box(load.is_switched, FAR, ports)
    before = watch.usage(host)
    with box.serve(busy_client, ports):
        await_receivers(host, box)
    assert watch.growth(host, before, descriptors=8) == {}
