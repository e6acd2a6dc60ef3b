"""Byte totals are right, or are not exported."""

import pytest

from harness.control import ROOT, bus, metrics
from harness.net import CLOSED, FAR, HOST, attempt, dial, new_port
from harness.scope import defer
from harness.wait import poll
from observe.traffic import echoing_in_turn, exchanges, holding
from stress import outages

SIZE = 8000
TOTALS = "sent_bytes_total switched", "received_bytes_total switched"


@pytest.fixture(autouse=True)
def unwatched_daemon(host):
    """A new daemon has its whole allowance, and nobody has asked it for the traffic."""
    host.systemctl("start", "bypassd")
    outages.restart(host)


def assert_totals(host, box, size):
    want = pytest.approx([size, size], rel=0.001)
    assert poll(lambda: [metrics(host, box).get(name, 0) for name in TOTALS], lambda got: got == want, 20) == want


def test_ten_thousand_short_connections_are_counted(host):
    box = host.container()
    box(exchanges, 10_000, SIZE)
    assert box(attempt, dial, FAR, CLOSED) == "ECONNREFUSED"
    assert_totals(host, box, 10_000 * SIZE)


@pytest.mark.parametrize("outage", [outages.restart, outages.kill])
def test_totals_go_on_across_a_restart(host, outage):
    box = host.container()
    box(exchanges, 500, SIZE)
    held = box.serve(holding, 100, SIZE)
    assert_totals(host, box, 600 * SIZE)
    outage(host)
    held.send(True)
    held.result()
    box(exchanges, 500, SIZE)
    assert_totals(host, box, 1200 * SIZE)


def test_connections_that_close_while_no_daemon_runs_are_counted(host):
    box = host.container()
    held = box.serve(holding, 100, SIZE)
    with outages.stopped_with_socket(host):
        held.send(True)
        held.result()
    assert_totals(host, box, 200 * SIZE)


@pytest.mark.parametrize("accept", ["exact", "direct"])
def test_clients_of_a_published_port_are_counted(host, far, accept):
    box = host.container(f"-p{(port := new_port())}:8000", network=host.network(f"-oaccept={accept}"))
    box.serve(echoing_in_turn, 8000)
    far(exchanges, 500, SIZE, HOST, port)
    assert_totals(host, box, 500 * SIZE)


def test_both_ends_of_a_pair_are_counted(host):
    network = host.network("-olocal=pair")
    client, server = host.container(network=network), host.container(network=network)
    server.serve(echoing_in_turn, 8000)
    client(exchanges, 200, SIZE, server.inspect()["NetworkSettings"]["Networks"][network]["IPAddress"], 8000)
    paired = metrics(host, client)["switched_connections_total pair"]
    assert paired > 100
    for box in client, server:
        assert_totals(host, box, paired * SIZE)


def test_a_total_with_a_gap_is_not_exported(host):
    """A program that closes with a reset clears the kernel's counts."""
    box = host.container()
    box(exchanges, 10, SIZE)
    assert_totals(host, box, 10 * SIZE)
    box(exchanges, 3, SIZE, reset=True)
    found = poll(lambda: metrics(host, box), lambda got: got["uncounted_connections"] == 3, 20)
    assert (found["uncounted_connections"], found["counted_bytes_total sent"]) == (3, 10 * SIZE)
    assert not set(TOTALS) & set(found)
    assert bus(host, ROOT, "Manager.ListUncounted") == [{box.inspect()["Id"]: 3}]


def listens_for_closes():
    """Whether a sock_diag socket of this namespace has joined a group."""
    with open("/proc/net/netlink") as table:
        return any(row[1] == "4" and int(row[3], 16) for row in map(str.split, list(table)[1:]))


def test_the_kernel_announces_closes_only_while_a_connection_is_open(host):
    held = host.container().serve(holding, 1, SIZE)
    assert host.user(listens_for_closes)
    held.close()
    assert not poll(lambda: host.user(listens_for_closes), lambda got: not got, 20)


def test_the_unit_serves_prometheus(host):
    box = host.container()
    box(exchanges, 1, SIZE)
    host.systemctl("start", "bypassd-metrics.socket")
    defer(host.systemctl, "stop", "bypassd-metrics.socket", "bypassd-metrics.service")
    reply = host.user.out("curl", "-si", "http://127.0.0.1:9490/metrics")
    assert "text/plain; version=0.0.4" in reply and f'bypassd_counted_bytes_total{{container="{box.name}"' in reply
    assert " 404 " in host.user.out("curl", "-si", "http://127.0.0.1:9490/")
