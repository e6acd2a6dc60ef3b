"""Many connections: none is lost, doubled or crossed, and the daemon keeps nothing of them."""

import ctypes
import socket

import pytest

from harness import net
from stress import load, stalls, watch
from stress.load import ask
from stress.storm import Storm, libc

pytestmark = pytest.mark.usefixtures("same_daemon")
# Descriptors that the daemon may cache: two for each thread of the program, and a few wake-up connections.
CACHED = 32


def test_an_open_connection_costs_the_daemon_only_its_entry_in_the_meter(host, direction):
    count = 5000
    server = direction.server.serve(load.server, direction.ports)
    before = watch.usage(host)
    client = direction.client.serve(load.holder, direction.address, direction.ports, count, timeout=180)
    assert client.first == {"answered": count}
    assert watch.growth(host, before, CACHED, kib=1024 + count // 2) == {}
    assert ask(client) == {"echoed": count}
    assert ask(server) == {"accepted": count, "greeted": count}


@pytest.mark.parametrize("stormy", [False, True], ids=["calm", "signal-storm"])
def test_churn_loses_and_leaks_nothing(host, box, direction, stormy):
    warm_up, count = 200, 4000
    server = direction.server.serve(load.server, direction.ports, stormy and direction.server is box)
    client = direction.client.serve(
        load.churning_client, direction.address, direction.ports, stormy and direction.client is box, timeout=180
    )
    ask(client, warm_up)
    before = watch.usage(host)
    # Both programs are still running: their end must not be what frees things.
    counted = {direction.client: ask(client, count - warm_up), direction.server: ask(server)}
    assert counted[box].pop("stormed", False) == stormy
    assert counted == {direction.client: {"answered": count}, direction.server: {"accepted": count, "greeted": count}}
    assert watch.growth(host, before, CACHED, kib=256) == {}


def timed_accept(port):
    server = stalls.with_limit(net.listener(port), socket.SO_RCVTIMEO, 0.2)
    Storm(100).enter()
    return libc.accept(server.fileno(), None, None), net.name_of(ctypes.get_errno())


def test_signals_do_not_keep_a_timed_accept_from_ending(box):
    assert box(timed_accept, box.ports[0]) in [(-1, "EINTR"), (-1, "EAGAIN")]
