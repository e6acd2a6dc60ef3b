"""Published ports: which clients reach the container's server, and which addresses it sees."""

import ctypes
import socket
from socket import SOL_SOCKET

import pytest

from compliance import test_outbound as outbound
from compliance.calls import libc
from compliance.cases import SUBJECT, case, check_path, on_bypass, on_neighbour, outside, publish
from compliance.differences import CLIENT_ADDRESS
from compliance.peers import client, published_visit
from harness.net import (
    FAR,
    FAR6,
    HOST,
    HOST6,
    answer,
    answer_all,
    dial,
    listener,
    mask_own_address,
    own_addresses,
    ping,
    ready,
    receive,
    switched,
    visit,
)
from harness.place import on_far, on_host

CORE = True
CONTAINER = [
    *publish(8000, 8001),
    "--publish=28001:8001",
    "--publish=127.0.0.1:18002:8002",
    f"--publish={HOST}:18003:8003",
    "--publish=18004:8004/udp",
    "--publish=18010-18012:8010-8012",
]
pytestmark = pytest.mark.usefixtures("neighbour")
# With published ports a call that the daemon has stays open to signals, so these take another path.
test_send_timeout_limits_connect = outbound.test_send_timeout_limits_connect
test_signal_interrupts_a_connect_with_a_time_limit = outbound.test_signal_interrupts_a_connect_with_a_time_limit


def served(server, describe, address=HOST):
    """Bring one client from far, and give what `describe` says of its socket and address."""
    with client(address) as visitor:
        sock, peer = server.accept()
        result = describe(sock, peer)
        answer(sock)
        assert visitor.result() == "pong"
        return result


def family(sock):
    return socket.AddressFamily(sock.getsockopt(SOL_SOCKET, socket.SO_DOMAIN)).name


@case([("AF_INET6", "container"), ("AF_INET6", "container")])
def test_dual_stack():
    def describe(sock, _):
        return family(check_path(sock)), mask_own_address(sock.getsockname()[0].removeprefix("::ffff:"))

    server = listener(address="::")
    return [served(server, describe, address) for address in (HOST, HOST6)]


@case(["AF_INET", "AF_INET6", "AF_INET", "AF_INET6"])
def test_an_ipv4_client_has_the_family_of_each_listener_in_turn():
    def family_behind(address):
        with listener(address=address) as server:
            return served(server, lambda sock, _: family(check_path(sock)))

    return [family_behind(address) for address in ("0.0.0.0", "::", "0.0.0.0", "::")]


@case(("AF_INET", "container"))
def test_ipv6_client_of_an_ipv4_listener():
    return served(listener(), lambda sock, _: (family(sock), mask_own_address(sock.getsockname()[0])), HOST6)


@case((("0.0.0.0", 8000), "container", 8000, True))
def test_names_are_the_containers():
    def names(sock, peer):
        address, port = check_path(sock).getsockname()
        return server.getsockname(), mask_own_address(address), port, sock.getpeername() == peer

    return served(server := listener(), names)


@case(("container", 8000))
def test_listener_on_the_containers_address():
    address, port = served(listener(address=own_addresses()[0]), lambda sock, _: check_path(sock).getsockname())
    return mask_own_address(address), port


def own_port():
    sock = dial(HOST, outside(8000))
    yield sock.getsockname()[1]
    receive(sock)


@case(CLIENT_ADDRESS(stock=("container", True), bypass=(FAR, True)))
def test_client_address_and_port():
    server, visitor = listener(), on_far.serve(own_port)
    sock, peer = server.accept()
    return mask_own_address(peer[0]), sock.getpeername() == peer and (peer[1] == visitor.first or not on_bypass())


@case(CLIENT_ADDRESS(stock=["::ffff:container"] * 2, bypass=[f"::ffff:{FAR}", FAR6]))
def test_client_addresses_of_a_dual_stack_listener():
    server = listener(address="::")
    return [served(server, lambda _, peer: mask_own_address(peer[0]), address) for address in (HOST, HOST6)]


@case(CLIENT_ADDRESS(stock=["::ffff:container"] * 2, bypass=[f"::ffff:{FAR}"] * 2))
def test_multipath_listener():
    """Go makes every listener one since 1.24. First with the client waiting, then with the server."""
    server = socket.socket(socket.AF_INET6, proto=socket.IPPROTO_MPTCP)
    server.setsockopt(SOL_SOCKET, socket.SO_REUSEADDR, 1)
    server.bind(("::", 8000))
    server.listen()
    with client():
        assert ready(server)
        first = mask_own_address(server.accept()[1][0])
    return [first, served(server, lambda _, peer: mask_own_address(peer[0]))]


@case("dropped")
def test_ipv4_client_of_an_ipv6_only_listener():
    answer_all(listener(address="::", options=[(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)]))
    return on_far(published_visit)


@case((0, 16, b"x" * 12, "pong"))
def test_short_address_buffer_gets_what_fits():
    server, visitor = listener(), client()
    buffer, length = ctypes.create_string_buffer(b"x" * 16, 16), ctypes.c_int(4)
    answer(check_path(socket.socket(fileno=libc("accept", server, buffer, ctypes.byref(length)))))
    return buffer.raw[1], length.value, buffer.raw[4:], visitor.result()


@case(("pong", "dropped", "dropped"))
def test_loopback_listener_is_not_exposed():
    answer_all(listener(address="127.0.0.1"))
    return visit("127.0.0.1", 8000), on_far(published_visit), on_host(published_visit, "127.0.0.1")


@case((["pong", "ECONNREFUSED"], ["ECONNREFUSED", "pong"]))
def test_host_address_is_honoured():
    def reach(port):
        answer_all(listener(port))
        return [on_host(published_visit, "127.0.0.1", port), on_far(published_visit, HOST, port)]

    return reach(8002), reach(8003)


@case([8001, 8001])
def test_two_host_ports():
    server, ports = listener(8001), []
    for port in 18001, 28001:
        with on_far.start(visit, HOST, port):
            ports.append(check_path(server.accept()[0]).getsockname()[1])
    return ports


@case(["8010", "8011", "8012"])
def test_port_range():
    for port in 8010, 8011, 8012:
        answer_all(listener(port), str(port))
    return [on_far(published_visit, HOST, port) for port in (8010, 8011, 8012)]


def datagram():
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.connect((HOST, outside(8004)))
    return ping(sock)


@case("PING")
def test_udp():
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("0.0.0.0", 8004))
    visitor = on_far.start(datagram)
    data, peer = server.recvfrom(100)
    server.sendto(data.upper(), peer)
    return visitor.result()


@case(["pong"] * 4)
def test_localhost_and_neighbour():
    answer_all(listener())
    by_name, by_host = on_neighbour(visit, SUBJECT, 8000), on_neighbour(published_visit, "host.containers.internal")
    return [visit("127.0.0.1", 8000), by_name, by_host, on_far(published_visit)]


@case((True, False))
def test_neighbour_is_seen_by_its_own_address():
    server = listener()
    with on_neighbour.start(visit, SUBJECT, 8000):
        sock, peer = server.accept()
        return peer[0] in on_neighbour(own_addresses), switched(sock)


@case(("127.0.0.1", "container", False))
def test_clients_inside_the_container_are_seen_as_they_are():
    server = listener()
    with dial("127.0.0.1", 8000), dial(own_addresses()[0], 8000):
        (_, first), (sock, second) = server.accept(), server.accept()
        return first[0], mask_own_address(second[0]), switched(sock)


@case(["pong", "ECONNREFUSED", "ECONNREFUSED"])
def test_unpublished_port():
    answer_all(listener(8099))
    return [on_neighbour(visit, SUBJECT, 8099), on_far(visit, HOST, 8099), on_host(visit, "127.0.0.1", 8099)]


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", HOST])
@case((True, True, "pong"))
def test_client_on_the_host_is_not_trusted_as_local(address):
    """It appears with the container's address or, if it is handed over and has dialled that, with the host's."""
    server, visitor = listener(), on_host.start(published_visit, address)
    sock, peer = server.accept()
    shown_as = HOST if switched(sock) and address == HOST else "container"
    seen = mask_own_address(peer[0]) == shown_as, sock.getpeername() == peer
    answer(sock)
    return *seen, visitor.result()
