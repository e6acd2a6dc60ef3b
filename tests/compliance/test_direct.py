"""`accept=direct`: servers work as they do with their own listener, but for the differences that the manual lists."""

import select
import socket
from socket import SOL_SOCKET

import pytest

from compliance import test_published as published
from compliance import test_servers as servers
from compliance.calls import libc, start_connect, storm, timeval
from compliance.cases import SUBJECT, case, check_path, on_bypass, on_neighbour, outside, publish
from compliance.differences import (
    CLIENT_ADDRESS,
    DIRECT_BACKLOG,
    DIRECT_CLOSED,
    DIRECT_GUARDED,
    DIRECT_PEER,
    DIRECT_RELAYED,
)
from compliance.peers import client, published_visit, replies
from harness.net import (
    FAR,
    HOST,
    answer,
    answer_all,
    attempt,
    dial,
    listener,
    mask_own_address,
    own_addresses,
    ready,
    switched,
    visit,
)
from harness.place import on_far, on_host

NETWORK = ["--opt=accept=direct"]
CONTAINER = [
    *publish(8000, 8001, 8005),
    "--publish=28001:8001",
    "--publish=127.0.0.1:18002:8002",
    f"--publish={HOST}:18003:8003",
    "--publish=18010-18012:8010-8012",
]
pytestmark = pytest.mark.usefixtures("neighbour")
SO_LOCK_FILTER, SO_DETACH_REUSEPORT_BPF = 44, 68
NO_OPERATION = b"\1"

# These hold as they are. Each of the others has a case of its own below.
DIFFERENT = {
    "test_reuseport",
    "test_more_clients_than_the_backlog",
    "test_accept_with_a_timeout_ends_under_a_periodic_signal",
}
globals().update(
    {name: test for name, test in vars(servers).items() if name.startswith("test_") and name not in DIFFERENT}
)
test_names_are_the_containers = published.test_names_are_the_containers
test_listener_on_the_containers_address = published.test_listener_on_the_containers_address
test_client_address_and_port = published.test_client_address_and_port
test_loopback_listener_is_not_exposed = published.test_loopback_listener_is_not_exposed
test_host_address_is_honoured = published.test_host_address_is_honoured
test_port_range = published.test_port_range
test_localhost_and_neighbour = published.test_localhost_and_neighbour
test_unpublished_port = published.test_unpublished_port
test_ipv4_client_of_an_ipv6_only_listener = published.test_ipv4_client_of_an_ipv6_only_listener


def seen_as(server, visitor):
    """The address of the client that `visitor` brings, with "container" for this container's."""
    with visitor:
        sock, peer = server.accept()
        answer(sock)
        assert visitor.result() == "pong"
    return mask_own_address(peer[0].removeprefix("::ffff:"))


@pytest.mark.parametrize("address", ["0.0.0.0", "::"])
@case(CLIENT_ADDRESS(stock="container", bypass=FAR))
def test_the_listener_is_the_hosts(address):
    server = check_path(listener(address=address))
    assert server.getsockname()[:2] == (address, 8000)
    return seen_as(server, client())


@case("EINTR")
def test_accept_with_a_timeout_ends_under_a_periodic_signal():
    server = listener(options=[(SOL_SOCKET, socket.SO_RCVTIMEO, timeval(0.5))])
    storm(every=0.01)
    return libc("accept", server, None, None)


@pytest.mark.parametrize("address", ["0.0.0.0", "::"])
@case(DIRECT_RELAYED(stock=["container"] * 3 + ["neighbour"], bypass=[HOST] * 4))
def test_other_clients_arrive_but_never_as_localhost(address):
    server, neighbours = listener(address=address), on_neighbour(own_addresses)
    visitors = [
        lambda: on_host.start(published_visit, "127.0.0.1"),
        lambda: on_host.start(published_visit, "::1"),
        lambda: on_host.start(published_visit, HOST),
        lambda: on_neighbour.start(visit, SUBJECT, 8000),
    ]
    seen = [seen_as(server, visitor()) for visitor in visitors]
    return ["neighbour" if address in neighbours else address for address in seen]


@case(DIRECT_PEER(stock=("127.0.0.1", True), bypass=("127.0.0.1", False)))
def test_the_containers_localhost_is_seen_as_localhost():
    server = listener()
    with dial("127.0.0.1", 8000) as local:
        peer = server.accept()[1]
        return peer[0], peer[1] == local.getsockname()[1]


def from_loopback(source):
    with socket.socket() as sock:
        sock.bind((source, 0))
        sock.connect((HOST, outside(8000)))
        sock.sendall(b"ping")
        return sock.recv(4).decode()


@case(True)
def test_no_source_address_makes_a_client_on_the_host_local():
    server = listener()
    seen = [seen_as(server, on_host.start(from_loopback, source)) for source in ("127.0.0.1", "127.9.9.9")]
    return set(seen) <= {"container", HOST}


@case(CLIENT_ADDRESS(stock=(False, "container", {"one", "two"}), bypass=(False, FAR, {"one", "two"})))
def test_listeners_with_reuseport_stay_the_containers():
    first, second = (listener(options=[(SOL_SOCKET, socket.SO_REUSEPORT, 1)]) for _ in range(2))
    second.close()
    seen = seen_as(first, client())
    answer_all(first, "one")
    answer_all(listener(options=[(SOL_SOCKET, socket.SO_REUSEPORT, 1)]), "two")
    return switched(first), seen, set(on_far(replies, 40))


@case(CLIENT_ADDRESS(stock=(False, {"container"}), bypass=(False, {FAR})))
def test_a_listener_with_two_host_ports_stays_the_containers():
    server = listener(8001)
    return switched(server), {seen_as(server, on_far.start(visit, HOST, port)) for port in (18001, 28001)}


@case(DIRECT_GUARDED(stock=(0, "ok", "ok"), bypass=(1, "EPERM", "EPERM")))
def test_the_listeners_guards_show_and_stay():
    server = listener()
    server.setsockopt(SOL_SOCKET, socket.SO_REUSEPORT, 0)
    routed = attempt(server.setsockopt, socket.IPPROTO_IP, socket.IP_OPTIONS, NO_OPERATION * 4)
    unlocked = attempt(server.setsockopt, SOL_SOCKET, SO_LOCK_FILTER, 0)
    return server.getsockopt(SOL_SOCKET, socket.SO_REUSEPORT), routed, unlocked


def handshakes(count):
    socks = [start_connect(outside(8005), HOST)[0] for _ in range(count)]
    return sum(ready(sock, select.POLLOUT, seconds=0.3) for sock in socks)


@case(DIRECT_BACKLOG(stock=4, bypass=2))
def test_the_backlog_holds_clients_back():
    """On a port of its own, since stock's proxy brings these clients late."""
    with listener(8005, backlog=1):
        return on_far(handshakes, 4)


@case(True)
def test_the_program_cannot_undo_the_steering():
    server = listener()
    attempt(server.setsockopt, SOL_SOCKET, SO_DETACH_REUSEPORT_BPF, 0)
    seen = {seen_as(server, on_host.start(published_visit, "127.0.0.1")) for _ in range(16)}
    return seen == {HOST if on_bypass() else "container"}


@case(DIRECT_CLOSED(stock=["ECONNREFUSED"] * 2, bypass=["dropped", "ECONNREFUSED"]))
def test_local_clients_after_a_close():
    listener().close()
    return [visit("127.0.0.1", 8000) for _ in range(2)]
