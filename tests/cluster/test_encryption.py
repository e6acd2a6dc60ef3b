"""`encrypt=on`, and the keys of nodes. On a kernel with the module `tls`, both ways of TLS are tested."""

import base64
import hashlib
import json
import os
import socket
import struct
import tempfile

import pytest

from cluster import wire
from cluster.mesh import PORT, Mesh, await_reach, greeted, reaches, settles
from cluster.programs import ask_datagram, conversation, noting_datagrams
from harness.control import ctl, diagnosis, refusal
from harness.net import attempt, dial, listener, new_port, ready, switched, visit
from stress import outages

MARKER, TCP_ULP = "a marker that stands out", 31


def has_kernel_tls(host):
    return host.root(os.path.exists, "/proc/net/tls_stat")


@pytest.fixture(scope="module", autouse=True)
def kernel_tls(nodes):
    """In a lane, two of the three hosts load the module, so that each way meets the other too."""
    for host in nodes[:2]:
        if host.testbed.kernel:
            host.root.run("modprobe", "tls")
            assert has_kernel_tls(host)


@pytest.fixture(scope="module")
def mesh(consul, nodes):
    return Mesh(consul, ipv6=True).of(*nodes, encrypt="on")


@pytest.fixture(scope="module")
def client(mesh, nodes):
    return mesh.server(nodes[0])


@pytest.fixture(scope="module")
def server(mesh, nodes, client):
    await_reach(client, box := mesh.server(nodes[1]))
    return box


def echoing(port):
    """Echoes for one client after another, and passes on a half-close."""
    server = listener(port, "::")
    yield
    while True:
        with server.accept()[0] as sock:
            attempt(lambda: [sock.sendall(data) for data in iter(lambda: sock.recv(1 << 16), b"")])


def say(address, port, text):
    with dial(address, port) as sock:
        sock.sendall(text.encode())
        return switched(sock), sock.recv(100).decode()


@pytest.mark.parametrize(("encrypt", "is_readable"), [("on", False), (None, True)])
def test_the_wire_shows_a_marker_only_without_it(consul, nodes, encrypt, is_readable):
    mesh = Mesh(consul).of(*nodes[:2], encrypt=encrypt)
    await_reach(client := mesh.server(nodes[0]), server := mesh.server(nodes[1]))
    server.serve(echoing, port := new_port())
    server.serve(noting_datagrams, port)
    with wire.capture(nodes[0]) as sent, wire.capture(nodes[1]) as answered:
        assert client(say, server.address, port, f"tcp {MARKER}") == (True, f"tcp {MARKER}")
        assert client(ask_datagram, server.address, port, f"udp {MARKER}")
    for packets in sent, answered:
        found = [any(f"{kind} {MARKER}".encode() in packet.body for packet in packets) for kind in ("tcp", "udp")]
        assert found == [is_readable, False]


def test_each_side_sees_the_others_address_and_the_way_is_shown(client, server):
    assert client(visit, server.address6, PORT).endswith(f"at {server.address6}:{PORT} greets {client.address6}")
    server.serve(echoing, port := new_port())
    assert client.serve(conversation, server.address, port).first
    way = "kernel-tls" if has_kernel_tls(client.host) else "tls-relay"
    for box in client, server:
        assert [found["way"] for found in ctl(box.host, "connections", box.name)["connections"]] == [way]
    assert "under TLS" in ctl(client.host, "explain", client.name, f"{server.address}:{port}")["text"]
    assert ("modprobe tls" in diagnosis(client.host).get("tls", "")) == (way == "tls-relay")


def own_kernel_tls(address, port):
    with dial(address, port) as sock:
        return attempt(sock.setsockopt, socket.IPPROTO_TCP, TCP_ULP, b"tls")


def test_a_program_cannot_add_the_kernels_tls(client, server):
    assert client(own_kernel_tls, server.address, PORT) == ("EEXIST" if has_kernel_tls(client.host) else "ENOENT")


def digesting(port):
    """Answers only after the client's half-close. Then resets the next client, and yields how the third has ended."""
    server = listener(port)
    yield
    with server.accept()[0] as sock, sock.makefile("rb") as stream:
        sock.sendall(hashlib.sha256(stream.read()).digest())
    with server.accept()[0] as sock:
        sock.recv(1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    with server.accept()[0] as sock:
        sock.sendall(b"!")
        yield attempt(sock.recv, 1)


def endings(address, port):
    with dial(address, port) as sock, tempfile.TemporaryFile() as file, sock.makefile("rb") as stream:
        file.write(data := os.urandom(5 << 20))
        file.seek(0)
        sock.sendfile(file)
        sock.shutdown(socket.SHUT_WR)
        is_whole = stream.read() == hashlib.sha256(data).digest()
    with dial(address, port) as sock:
        sock.sendall(b"!")
        ending = ready(sock) and attempt(sock.recv, 1)
    with dial(address, port) as sock:
        sock.recv(1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return is_whole, ending


def test_sendfile_half_closes_and_resets_are_as_on_a_bridge(mesh, nodes, client, server):
    await_reach(client, third := mesh.server(nodes[2]))
    for box in mesh.container(client.host), server, third:
        job = box.serve(digesting, port := new_port())
        assert (*client(endings, box.address, port), job.result()) == (True, "ECONNRESET", "ECONNRESET")


def test_a_connection_outlives_both_daemons(client, server):
    server.serve(echoing, port := new_port())
    talk = client.serve(conversation, server.address, port)
    for box in client, server:
        outages.kill(box.host)
    talk.send(True)
    assert talk.first and talk.result()
    await_reach(client, server)


def test_a_node_that_disagrees_is_refused(consul, nodes):
    for ours, theirs in ("on", None), (None, "on"):
        mesh = Mesh(consul).of(nodes[0], encrypt=ours)
        assert f"have encrypt={ours or 'off'}" in mesh.refusal(nodes[1], encrypt=theirs)
        # The stated way to change it.
        mesh.leave(nodes[0])
        mesh.of(*nodes[:2], encrypt=theirs)
    assert "multinode" in refusal(nodes[0], "podman", "network", "create", "-dbypass", "-oencrypt=on")


def stored(mesh):
    entries = mesh.consul.api(f"kv/bypassd/{mesh.name}/?recurse")
    return {entry["Key"]: base64.b64decode(entry["Value"] or "").decode() for entry in entries}


def public_keys(mesh, host):
    records = (json.loads(value) for key, value in stored(mesh).items() if "/nodes/" in key)
    return next(record["keys"] for record in records if record["name"] == host.name)


def test_a_nodes_key_stays_on_it_and_can_be_replaced(mesh, client, server):
    server.serve(noting_datagrams, port := new_port())
    seeds = server.host.user.sh("jq -r .seed ~/.local/state/bypassd/clusters/*/membership.json").split()
    assert seeds and not any(seed in value for seed in seeds for value in stored(mesh).values())
    old = public_keys(mesh, server.host)
    server.host.user.run("bypassctl", "nodes", "rekey", mesh.name)
    assert settles(True, lambda: not set(old.values()) & set(public_keys(mesh, server.host).values()))
    await_reach(client, server)
    assert settles(True, client, ask_datagram, server.address, port, "again")


def test_a_removed_node_is_shut_out(mesh, nodes, client):
    await_reach(client, gone := mesh.server(nodes[2], "--annotation=io.bypassd.mode=off"))
    client.serve(noting_datagrams, port := new_port())
    with outages.stopped_with_socket(gone.host):
        mesh.await_nodes(*nodes[:2])
        # Its tunnel goes on without its daemon.
        assert gone(ask_datagram, client.address, port, "down") and reaches(gone, client)
        client.host.user.run("bypassctl", "nodes", "remove", mesh.name, gone.host.name)
        assert settles(False, gone, ask_datagram, client.address, port, "removed") is False
        assert gone(visit, client.address, PORT, 2) != greeted(gone, client)
