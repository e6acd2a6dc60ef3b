"""A multinode network admits only its members, and obeys their firewalls."""

import collections
import contextlib
import random
import socket

import pytest

from cluster import wire
from cluster.consul import Consul
from cluster.mesh import PORT, Mesh, await_reach, greeted, knows, reaches, settles
from cluster.programs import asked, connecting, resolve
from harness.net import FAR, answer, attempt, background, dial, listener, new_port, receive, visit
from harness.place import from_caller
from harness.scope import defer

NOT_SERVED = "dropped", "ECONNREFUSED", "EHOSTUNREACH", "ENETUNREACH", "ETIMEDOUT"


@pytest.fixture(scope="module")
def client(mesh, nodes):
    return mesh.server(nodes[0], "--cap-add=NET_ADMIN")


@pytest.fixture(scope="module")
def server(mesh, nodes):
    return mesh.server(nodes[1], "--cap-add=NET_ADMIN")


def counting(port):
    """Answer each `visit`, and when told, yield how many clients have been accepted."""
    server, accepted = listener(port), []

    def serve():
        while True:
            accepted.append(server.accept()[0])
            answer(accepted[-1])

    background(serve)
    yield
    while from_caller():
        yield len(accepted)


def answer_to(address, port, data):
    """All that a node port says to these bytes, until it hangs up."""
    with contextlib.suppress(ConnectionError), dial(address, port) as sock:
        sock.sendall(data)
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        return receive(sock)
    return ""


def recorded_visit(mesh, client, server, port):
    """The bytes that a good connection to a listed port sends to the node port, which end with "ping"."""
    assert settles(True, lambda: port in mesh.listed(client.host, server))
    with wire.capture(client.host) as packets:
        assert client(visit, server.address, port) == "pong"
    # The daemon's pings go to the same port. A segment that was sent again counts once.
    node_port, streams = mesh.node_port(server.host), collections.defaultdict(dict)
    for packet in packets:
        if data := packet.payload_for(node_port):
            streams[packet.to, packet.source_port].update(enumerate(data, packet.first_byte))
    # Without `encrypt`, the payload is in the clear.
    [sent] = (data for stream in streams.values() if (data := bytes(stream.values())).endswith(b"ping"))
    assert len(sent) > 16
    return sent


def test_the_node_port_serves_no_outsider_and_no_ticket_twice(mesh, far, client, server):
    counter = server.serve(counting, port := new_port())
    good, node = recorded_visit(mesh, client, server, port), (server.host.address, mesh.node_port(server.host))
    altered = bytes([*good[:12], good[12] ^ 1, *good[13:]])
    wrong = b"", b"GET / HTTP/1.0\r\n\r\n", bytes(len(good)), random.Random(1).randbytes(5000), good[:9], altered, good
    # From across the wire, from the very host that the ticket was made on, and from containers.
    for place in far, client.host.user, client, client.host.container():
        assert [place(answer_to, *node, data) for data in wrong] == [""] * len(wrong), place

    server.host.systemctl("restart", "bypassd")
    assert client.host.user(answer_to, *node, good) == ""
    assert settles("pong", client, visit, server.address, port) == "pong"
    assert asked(counter) == 2


def idle_clients(address, port, count):
    socks = [dial(address, port) for _ in range(count)]
    for sock in socks[::2]:
        attempt(sock.send, b"b")
    yield
    from_caller()


def test_clients_that_say_nothing_keep_no_member_out(mesh, far, client, server):
    far.serve(idle_clients, server.host.address, mesh.node_port(server.host), 600)
    assert all(reaches(client, server) for _ in range(5))


def test_a_container_on_another_network_reaches_nothing(consul, nodes, client, server):
    other = Mesh(consul).of(*nodes[:2])
    assert reaches(client, server) and knows(client, server)
    for stranger in other.container(nodes[0]), nodes[0].container():
        assert stranger(visit, server.address, PORT, 1) in NOT_SERVED
    neighbour = other.server(nodes[0])
    assert neighbour(resolve, server.name) == []


def test_a_cluster_with_the_same_name_and_addresses_does_not_get_in(testbed, consul, nodes):
    ours, other_host, caller_host = nodes
    mesh = Mesh(consul).of(ours)
    other_mesh = Mesh(Consul(testbed), like=mesh)
    other_mesh.join(other_host, f"--subnet={mesh.lease(ours)[0]}")
    other_mesh.join(caller_host)
    other_mesh.await_nodes(other_host, caller_host)
    target, double, caller = mesh.container(ours), other_mesh.server(other_host), other_mesh.container(caller_host)
    counter = target.serve(counting, PORT)
    assert target.address == double.address and reaches(caller, double)

    theirs, port = f"ip daddr {other_host.address} tcp dport {other_mesh.node_port(other_host)}", mesh.node_port(ours)
    redirect = "nat", "output", f"{theirs} dnat ip to {ours.address}:{port}"
    with wire.rules(caller_host.root, redirect), wire.capture(caller_host) as packets:
        assert caller(visit, double.address, PORT) in NOT_SERVED
    assert any(str(packet.to) == ours.address and packet.payload_for(port) for packet in packets)
    assert asked(counter) == 0


def test_a_stale_entry_never_leads_to_the_container_that_took_the_address(mesh, client, nodes):
    old = mesh.server(nodes[2])
    assert settles([PORT], mesh.listed, client.host, old) == [PORT]
    with wire.partition(client.host, FAR):
        old.remove()
        successor = mesh.container(nodes[2], f"--ip={old.address}")
        counter = successor.serve(counting, PORT)
        assert client(visit, old.address, PORT) in NOT_SERVED
        assert asked(counter) == 0
    assert knows(client, successor)
    assert settles("pong", client, visit, successor.name, PORT) == "pong"
    mesh.await_nodes(*nodes)


def test_the_clients_firewall_and_routes_hold(client, server):
    await_reach(client, server)
    with wire.rules(client, ("filter", "output", f"ip daddr {server.address} reject with tcp reset")):
        assert client(visit, server.address, PORT, 2) in NOT_SERVED
    assert reaches(client, server)
    client.run("ip", "route", "add", "prohibit", server.address)
    defer(client.run, "ip", "route", "delete", "prohibit", server.address)
    assert client(connecting, server.address, PORT) == "EACCES"


@pytest.mark.parametrize("verdict", ["drop", "reject with tcp reset"])
def test_the_servers_firewall_holds(client, server, verdict):
    counter = server.serve(counting, port := new_port())
    with wire.rules(server, ("filter", "input", f"ip saddr {client.address} {verdict}")):
        assert client(visit, server.address, port, 2) in (*NOT_SERVED, "nothing")
        assert asked(counter) == 0
    assert settles("pong", client, visit, server.address, port) == "pong"


def test_a_container_that_has_left_the_network_is_out(mesh, client, nodes):
    box = mesh.server(nodes[2])
    await_reach(client, box)
    nodes[2].podman("network", "disconnect", mesh.name, box.name)
    assert client(visit, box.address, PORT) in NOT_SERVED and box(visit, client.address, PORT) in NOT_SERVED
    assert settles([], mesh.listed, client.host, box) == []
    nodes[2].podman("network", "connect", f"--ip={box.address}", mesh.name, box.name)
    assert settles(greeted(client, box), client, visit, box.address, PORT) == greeted(client, box)
