"""All that is not switched crosses between hosts in one WireGuard tunnel, with the containers' own addresses."""

import hashlib
import ipaddress
import json
import os
import socket

import pytest

from cluster import wire
from cluster.mesh import PORT, Mesh, await_reach, greeted, reaches, settles
from cluster.programs import ask_datagram, asked, bare, connecting, noting_datagrams
from harness.control import ctl
from harness.net import ECHO, FAR, attempt, new_port, ready, receive, visit
from harness.wait import eventually
from stress import outages

IP_MTU, IP_TRANSPARENT = 14, 19


@pytest.fixture(scope="module")
def client(mesh, nodes):
    return mesh.server(nodes[0], "--cap-add=NET_ADMIN")


@pytest.fixture(scope="module")
def server(mesh, nodes, client):
    await_reach(client, box := mesh.server(nodes[1], "--cap-add=NET_ADMIN"))
    return box


def describing_datagrams(port):
    """Answers each with its sender and its digest, and then sends it back."""
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as sock:
        sock.bind(("::", port))
        yield
        while True:
            data, sender = sock.recvfrom(1 << 16)
            sock.sendto(f"{bare(sender[0])} {hashlib.sha256(data).hexdigest()}".encode(), sender)
            sock.sendto(data, sender)


def exchange(address, port, size):
    """Who the server takes this client for, whether both ways kept the data, and the path's MTU for IPv4."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.connect((address, port))
        sock.send(data := os.urandom(size))
        seen, digest = receive(sock).split()
        is_whole = ready(sock) and sock.recv(1 << 16) == data and digest == hashlib.sha256(data).hexdigest()
        return seen, is_whole, None if ":" in address else sock.getsockopt(socket.SOL_IP, IP_MTU)


def pings(address):
    ipv6 = ":" in address
    family, icmp = (socket.AF_INET6, socket.IPPROTO_ICMPV6) if ipv6 else (socket.AF_INET, socket.IPPROTO_ICMP)
    with socket.socket(family, socket.SOCK_DGRAM, icmp) as sock:
        sock.sendto(bytes([128 if ipv6 else 8]) + bytes(7) + b"abc", (address, 0))
        return ready(sock, seconds=3) and sock.recv(100).endswith(b"abc")


def test_udp_of_any_size_and_ping_cross_with_the_containers_addresses(client, server):
    server.serve(describing_datagrams, port := new_port())
    assert client(pings, server.address) and client(pings, server.address6) and server(pings, client.address)
    for size in 0, 1392, 1393, 60_000:
        assert client(exchange, server.address, port, size) == (client.address, True, 1420), size
        assert client(exchange, server.address6, port, size) == (client.address6, True, None), size


def test_tcp_that_is_not_switched_crosses_in_both_directions(mesh, client, nodes):
    box = mesh.server(nodes[1], "--annotation=io.bypassd.mode=off")
    await_reach(client, box)
    assert box(visit, client.address6, PORT).endswith(f"greets {box.address6}")
    found = ctl(client.host, "explain", client.name, f"{box.address}:{PORT}")
    assert (found["switched"], found["way"], found["reason"]) == (False, "tunnel", "tunnel")


def test_a_containers_firewall_judges_each_client_and_port(mesh, client, server):
    other, notes = mesh.container(client.host), server.serve(noting_datagrams, PORT)
    with wire.rules(server, ("filter", "input", f"ip saddr {client.address} reject")):
        assert settles(greeted(other, server), other, visit, server.address, PORT, 2) == greeted(other, server)
        assert settles("ECONNREFUSED", client, connecting, server.address, PORT) == "ECONNREFUSED"
        assert [box(ask_datagram, server.address, PORT, box.name) for box in (client, other)] == [False, True]
        assert asked(notes) == [other.name]
    with wire.rules(client, ("filter", "output", "tcp dport 1 reject")):
        assert reaches(client, server)


def send_all(datagrams, address, port):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        for datagram in datagrams:
            sock.sendto(datagram, (address, port))


def test_changed_replayed_and_outsiders_packets_reach_nothing(mesh, far, client, server):
    notes, node = server.serve(noting_datagrams, port := new_port()), (server.host.address, mesh.node_port(server.host))
    assert client(ask_datagram, server.address, port, "first")
    held_back = "filter", "input", f"udp dport {node[1]} drop"
    with wire.rules(server.host.root, held_back), wire.capture(client.host) as packets:
        assert not client(ask_datagram, server.address, port, text := "held back " * 30)
    [good] = (data for packet in packets if len(data := packet.datagram_for(node[1])) > len(text))
    changed = [bytes([*good[:at], good[at] ^ 1, *good[at + 1 :]]) for at in (0, 5, 8, 16, 100, len(good) - 1)]
    for place in far, client.host.user:
        place(send_all, [*changed, good[:-1], b"", b"\1" + os.urandom(147), os.urandom(1400)], *node)
    assert client(ask_datagram, server.address, port, "second") and asked(notes) == ["first", "second"]
    # Unchanged it does arrive, and only once.
    client.host.user(send_all, [good] * 3, *node)
    assert client(ask_datagram, server.address, port, "third") and asked(notes)[2:] == [text, "third"]


def send_as(source, address, port):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.SOL_IP, IP_TRANSPARENT, 1)
        sock.bind((source, 0))
        sock.sendto(source.encode(), (address, port))


def test_a_node_sends_only_from_its_own_lease(mesh, nodes, client, server):
    notes, own = server.serve(noting_datagrams, port := new_port()), str(mesh.lease(nodes[0])[0][200])
    for source in str(mesh.lease(nodes[2])[0][2]), str(mesh.lease(nodes[1])[0][200]), FAR, own:
        client(send_as, source, server.address, port)
    assert eventually([own], asked, notes) == [own]


def test_the_tunnel_joins_no_other_network_and_no_packet_leaves_beside_it(mesh, nodes, client, server):
    notes, stranger = server.serve(noting_datagrams, port := new_port()), nodes[0].container()
    with wire.capture(client.host) as packets:
        assert not stranger(ask_datagram, server.address, port, "stranger")
        assert client(connecting, nowhere := mesh.unleased_address(client.host), PORT) == "EHOSTUNREACH"
        assert not client(ask_datagram, nowhere, port, "lost")
        assert client(ask_datagram, server.address, port, "member") and client(ask_datagram, FAR, ECHO, "last")
    assert asked(notes) == ["member"] and any(packet.body.endswith(b"last") for packet in packets)
    subnets = [ipaddress.ip_network(subnet) for subnet in mesh.subnets]
    assert [packet for packet in packets if any(packet.to in subnet for subnet in subnets)] == []


def test_ten_containers_share_one_session(mesh, client, server):
    server.serve(noting_datagrams, port := new_port())
    boxes, node_port = [mesh.container(client.host) for _ in range(10)], mesh.node_port(server.host)
    with wire.capture(client.host) as packets:
        assert all(box(ask_datagram, server.address, port, "hello") for box in boxes)
    data = [(one.source_port, sent[4:8]) for one in packets if (sent := one.datagram_for(node_port))[:1] == b"\4"]
    # A session's index changes every two minutes, and the rest of it stands for the peer.
    assert len(data) >= 10 and len({(source, index[1:]) for source, index in data}) == 1


def test_it_runs_without_the_daemons_and_is_started_again_if_it_dies(client, server):
    with outages.stopped_with_socket(client.host), outages.stopped_with_socket(server.host):
        assert client(pings, server.address)
    await_reach(client, server)
    for pid in server.host.user.out("pgrep", "--exact", "bypassd-tunnel").split():
        server.host.user(attempt, os.kill, int(pid), 9)
    assert eventually(True, client, pings, server.address)


def test_a_name_on_two_nodes_is_reported(mesh, nodes):
    boxes = [mesh.container(host, "--network-alias=shared") for host in nodes[:2]]
    want = [{"network": mesh.name, "name": "shared", "nodes": ["a", "b"]}]
    assert settles(want, lambda: ctl(nodes[2], "endpoints").get("shared_names")) == want
    assert "the name shared leads to containers of several nodes: a, b" in nodes[2].user.out("bypassctl", "endpoints")
    assert settles(True, lambda: "a container of node b has the name shared too" in nodes[0].journal())
    boxes[1].remove()
    assert settles(None, lambda: ctl(nodes[2], "endpoints").get("shared_names")) is None


def test_a_consul_of_containers_survives_the_loss_of_a_node_and_of_the_networks_consul(consul, nodes):
    mesh, program = Mesh(consul).of(*nodes, encrypt="on"), "/mnt/consul"
    boxes = [mesh.server(host, f"-v{consul.program}:{program}:ro") for host in nodes]
    await_reach(*boxes)
    for box in boxes:
        settings = {"performance": {"raft_multiplier": 1}, "disable_update_check": True, "bootstrap_expect": 3}
        box.write("/tmp/consul.json", json.dumps(settings | {"retry_join": [other.name for other in boxes]}))
        box.spawn(
            program, "agent", "-server", f"-bind={box.address}", "-data-dir=/tmp/data", "-config-file=/tmp/consul.json"
        )

    def works(writer, reader, value):
        put = writer.run(program, "kv", "put", "key", value, check=False)
        return put.returncode == 0 and reader.run(program, "kv", "get", "key", check=False).stdout.strip() == value

    assert settles(True, works, boxes[0], boxes[2], "three")
    consul.stop()
    try:
        with wire.partition(nodes[2], nodes[0].address, nodes[1].address):
            assert settles(True, works, boxes[0], boxes[1], "two")
        assert settles(True, works, boxes[2], boxes[0], "three again")
    finally:
        consul.start()
