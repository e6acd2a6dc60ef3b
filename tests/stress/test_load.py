"""Many connections: none is lost, doubled or crossed, and the daemon keeps nothing of them."""

import ctypes
import socket

import pytest

from harness import net
from stress import load, stalls, watch
from stress.load import ask
from stress.storm import Storm, libc

pytestmark = pytest.mark.usefixtures("same_daemon")
# Room for what the daemon keeps at hand: two descriptors for each thread of the program, and a few placeholders.
CACHED = 32


def test_thousands_of_open_connections_cost_the_daemon_nothing(host, way):
    count = 5000
    server = way.server.serve(load.server, way.ports)
    before = watch.usage(host)
    client = way.client.serve(load.holder, way.address, way.ports, count, timeout=180)
    assert client.first == {"answered": count}
    assert watch.growth(host, before, CACHED, kib=1024) == {}
    assert ask(client) == {"echoed": count}
    assert ask(server) == {"accepted": count, "greeted": count}


@pytest.mark.parametrize("stormy", [False, True], ids=["calm", "signal-storm"])
def test_churn_loses_and_leaks_nothing(host, box, way, stormy):
    warm_up, count = 200, 4000
    server = way.server.serve(load.server, way.ports, stormy and way.server is box)
    client = way.client.serve(load.churner, way.address, way.ports, stormy and way.client is box, timeout=180)
    ask(client, warm_up)
    before = watch.usage(host)
    # Both programs are still running: their end must not be what frees things.
    tallies = {way.client: ask(client, count - warm_up), way.server: ask(server)}
    assert tallies[box].pop("stormed", False) == stormy
    assert tallies == {way.client: {"answered": count}, way.server: {"accepted": count, "greeted": count}}
    assert watch.growth(host, before, CACHED, kib=256) == {}


def timed_accept(port):
    server = stalls.with_limit(net.listener(port), socket.SO_RCVTIMEO, 0.2)
    Storm(100).enter()
    return libc.accept(server.fileno(), None, None), net.name_of(ctypes.get_errno())


def test_signals_do_not_keep_a_timed_accept_from_ending(box):
    assert box(timed_accept, box.ports[0]) in [(-1, "EINTR"), (-1, "EAGAIN")]
