"""Between containers of one host: who may connect, what both ends see, and when a connection stays on the bridge."""

import socket

import pytest

from compliance.calls import connect, disconnect
from compliance.test_options import COMMON
from compliance.test_own_rules import nft
from harness.control import ctl
from harness.net import attempt, namespace, ping, tcp, visit
from harness.servers import answering
from harness.wait import eventually
from local.ends import is_paired, passes, warm

# How long a connection that a rule drops is given to come through all the same.
MOMENT = 0.3


def names(sock):
    return [(address.removeprefix("::ffff:"), port) for address, port, *_ in (sock.getsockname(), sock.getpeername())]


@pytest.mark.parametrize(("family", "listening"), [("", "0.0.0.0"), ("", "::"), ("6", "::")])
def test_both_ends_see_the_containers_addresses(rig, family, listening):
    own, theirs = (getattr(box, f"address{family}") for box in (rig.client, rig.server))
    client, server = rig.connect(to=theirs, listening=listening)
    assert [address for address, _ in client(names)] == [own, theirs]
    assert server(names) == client(names)[::-1]
    assert server("getsockopt", socket.SOL_SOCKET, socket.SO_DOMAIN) == tcp(listening).family


def test_the_servers_end_has_the_listeners_options(rig):
    chosen = [COMMON[name] for name in ("TCP_NODELAY", "TCP_KEEPIDLE", "SO_KEEPALIVE", "SO_RCVBUF", "IP_TOS")]
    client, server = rig.connect(cold=True, options=chosen)
    assert [server("getsockopt", *option[:2]) for option in chosen] == [1, 77, 1, 100000, 16]
    assert passes(client, server)


def test_status_shows_the_path(rig):
    port = rig.connect()[0](names)[0][1]
    shown = ctl(rig.host, "connections")["connections"]
    ways = [one["way"] for one in shown if f"{rig.client.address}:{port}" in (one["local"], one["peer"])]
    assert ways == ([] if rig.way == "bridge" else [rig.way] * 2)


@pytest.mark.parametrize(
    ("side", "hook", "verdict", "want"),
    [
        ("client", "output", "reject with tcp reset", "ECONNREFUSED"),
        ("server", "input", "reject with tcp reset", "ECONNREFUSED"),
        ("server", "input", "drop", "ETIMEDOUT"),
        ("podman", "forward", "drop", "ETIMEDOUT"),
    ],
)
def test_a_firewall_rule_forbids_what_it_did_on_the_bridge(rig, side, hook, verdict, want):
    rig.server.serve(answering, 8000)
    assert rig.client(visit, rig.address, 8000) == "pong"
    place, prefix = (
        (rig.host.user, "podman unshare --rootless-netns ") if side == "podman" else (getattr(rig, side), "")
    )
    add, remove = nft(hook, f"tcp dport 8000 {verdict}", "bridge" if side == "podman" else "inet")
    place.sh(prefix + add)
    try:
        assert rig.client(visit, rig.address, 8000, *[MOMENT] * (verdict == "drop")) == want
        assert passes(*rig.open())
    finally:
        place.sh(prefix + remove)
    assert eventually(True, lambda: warm(*rig.open()) == {rig.way})


def test_a_port_that_has_closed_refuses(rig):
    with rig.server.serve(answering, 8001):
        assert rig.client(visit, rig.address, 8001) == "pong"
    assert rig.client(visit, rig.address, 8001) == "ECONNREFUSED"


def aim_elsewhere(sock, address, port):
    """Disconnect, and connect again."""
    sock.setblocking(True)
    disconnect(sock)
    return connect(sock, address, port) or (ping(sock), namespace(sock) == namespace())


def become_a_server(sock, port):
    disconnect(sock)
    return attempt(sock.bind, ("0.0.0.0", port)), attempt(sock.listen), is_paired(sock)


@pytest.mark.parametrize("side", [0, 1], ids=["client", "server"])
def test_an_end_leads_into_no_namespace_but_its_own(rig, side):
    own, other = (rig.client, rig.server)[:: -1 if side else 1]
    own.serve(answering, 8002, "own", ["127.0.0.1"])
    other.serve(answering, 8002, "other", ["127.0.0.1"])
    other.serve(answering, 8003, "other", ["127.0.0.1"])
    assert rig.connect()[side](aim_elsewhere, "127.0.0.1", 8002) == ("own", True)
    for address in "127.0.0.1", "0.0.0.0", other.address:
        assert rig.connect()[side](aim_elsewhere, address, 8003) == "ECONNREFUSED"

    assert rig.connect()[side](become_a_server, 8004)[2] is False
    assert other(visit, "127.0.0.1", 8004) == "ECONNREFUSED"


def test_an_isolated_network_stays_out_of_reach(rig):
    network = rig.host.network("--opt=isolate=strict", f"--opt=local={rig.way}")
    third = rig.host.container(network=network)
    address = third.inspect()["NetworkSettings"]["Networks"][network]["IPAddress"]
    third.serve(answering, 8000)
    rig.server.serve(answering, 8000)
    assert third(visit, address, 8000) == "pong"
    assert (rig.client(visit, address, 8000, MOMENT), third(visit, rig.address, 8000, MOMENT)) == ("ETIMEDOUT",) * 2
    assert rig.connect()[0](try_for_a_moment, address, 8000) == "ETIMEDOUT"


def try_for_a_moment(sock, address, port):
    disconnect(sock)
    sock.settimeout(MOMENT)
    return attempt(sock.connect, (address, port))


def test_a_container_that_has_opted_out_stays_on_the_bridge(rig):
    with rig.container("--annotation=io.bypassd.mode=off") as box:
        assert passes(*rig.connect("bridge", client=box))
        assert passes(*rig.connect("bridge", server=box))


def test_connections_outlast_the_daemon(rig):
    client, server = rig.connect()
    before, pid = client(names), rig.host.daemon_pid()
    rig.host.user.run("kill", "-KILL", pid)
    assert passes(client, server)
    rig.host.wait_for_new_daemon(pid)
    assert passes(server, client)
    assert client(names) == before == server(names)[::-1]
    assert passes(*rig.connect())
