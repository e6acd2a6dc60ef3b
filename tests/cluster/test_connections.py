"""On a multinode network a container reaches one on another host, and neither program notices a difference."""

import asyncio
import contextlib
import hashlib
import itertools
import random
import select
import socket
import struct
from socket import SO_ERROR, SOL_SOCKET

import pytest

from cluster.mesh import PORT, greeted, knows, reaches, settles
from cluster.programs import bare, connecting, greet, greeting, listening_on_many, resolve
from harness.net import (
    attempt,
    background,
    dial,
    listener,
    name_of,
    new_port,
    ping,
    ready,
    receive,
    switched,
    switches,
    tcp,
    visit,
)
from harness.place import from_caller
from harness.servers import echoing
from stress import watch
from stress.load import allow_many_descriptors, ask
from test_pending_clients import accepting_late, edge_triggered, preforked, sharing_the_port


@pytest.fixture(scope="module")
def boxes(mesh, nodes):
    return [mesh.server(node, f"--network-alias=alias-{node.name}") for node in nodes]


@pytest.fixture(scope="module")
def client(boxes):
    return boxes[0]


@pytest.fixture(scope="module")
def server(boxes):
    return boxes[1]


def test_redis_is_reached_by_name_alias_and_address(client, server):
    server.spawn("redis-server", "--protected-mode", "no", "--save", "", port=6379)

    def redis(address, *command):
        return client.run("redis-cli", "-h", address, *command, check=False).stdout

    assert knows(client, server) and redis(server.name, "set", "colour", "green") == "OK"
    for address in f"alias-{server.host.name}", server.address, server.address6:
        assert redis(address, "get", "colour") == "green"
    assert f"addr={client.address}:" in redis(server.address, "client", "info")


def test_every_container_reaches_every_other_and_the_world(boxes):
    assert all(reaches(one, other) for one, other in itertools.product(boxes, repeat=2))
    assert all(box(switches) for box in boxes)


def test_names_come_and_go_with_their_containers(mesh, client, server, nodes):
    assert knows(client, server)
    assert client(resolve, server.name, socket.AF_INET6) == [server.address6]
    with mesh.server(nodes[2]) as newcomer:
        assert knows(client, newcomer)
        assert client(visit, newcomer.name, PORT) == greeted(client, newcomer)
        # A new container knows the old names from its start, and its own host's too.
        assert knows(newcomer, server) and knows(newcomer, newcomer)
    assert settles([], client, resolve, newcomer.name) == []


def ends(sock):
    return [(bare(end[0]), end[1]) for end in (sock.getsockname(), sock.getpeername())], switched(sock)


def telling_its_ends(port, address):
    server = listener(port, address)
    yield
    sock, peer = server.accept()
    assert peer == sock.getpeername() and sock.family == server.family
    sock.sendall(b"hello")
    yield ends(sock)
    from_caller()


def dialling(address, port, bound):
    sock = tcp(address)
    if bound:
        sock.bind(("", bound))
    sock.connect((address, port))
    assert receive(sock) == "hello"
    return ends(sock)


@pytest.mark.parametrize("bound", [False, True], ids=["any-port", "bound-port"])
@pytest.mark.parametrize(
    ("listen", "to"),
    [("0.0.0.0", "{4}"), ("::", "{4}"), ("{4}", "::ffff:{4}"), ("::", "{6}"), ("{6}", "{6}")],
)
def test_both_sides_see_the_containers_addresses(client, server, listen, to, bound):
    own = client.address6 if "{6}" in to else client.address
    listen, to = (text.replace("{4}", server.address).replace("{6}", server.address6) for text in (listen, to))
    port, source = new_port(), new_port() if bound else 0
    job = server.serve(telling_its_ends, port, listen)
    (local, peer), is_switched = client(dialling, to, port, source)
    assert (local, peer, is_switched) == ((own, source or local[1]), (bare(to), port), True)
    assert job.result() == ([peer, local], True)


def blocking(sock, to):
    return attempt(sock.connect, to)


def with_a_timeout(sock, to):
    sock.setsockopt(SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 30, 0))
    return blocking(sock, to)


def without_blocking(sock, to):
    sock.setblocking(False)
    if (result := blocking(sock, to)) != "EINPROGRESS":
        return result
    assert ready(sock, select.POLLOUT, 30)
    return name_of(sock.getsockopt(SOL_SOCKET, SO_ERROR))


def registered_with_epoll_first(sock, to):
    sock.setblocking(False)
    with select.epoll() as poll:
        poll.register(sock, select.EPOLLOUT | select.EPOLLET)
        poll.poll(0)
        if (result := blocking(sock, to)) != "EINPROGRESS":
            return result
        assert poll.poll(30)
    return name_of(sock.getsockopt(SOL_SOCKET, SO_ERROR))


def visit_by(connect, address, port):
    with tcp(address) as sock:
        return ping(sock) if (result := connect(sock, (address, port))) == "ok" else result


@pytest.mark.parametrize("connect", [blocking, with_a_timeout, without_blocking, registered_with_epoll_first])
def test_each_kind_of_connect_meets_open_closed_and_absent_ports(mesh, client, server, connect):
    assert settles(True, lambda: PORT in mesh.listed(client.host, server))
    assert client(visit_by, connect, server.address, PORT) == greeted(client, server)
    for address in server.address, server.address6:
        assert client(visit_by, connect, address, new_port()) == "ECONNREFUSED"
    for address in str(mesh.lease(server.host)[0][200]), mesh.unleased_address(client.host):
        assert client(visit_by, connect, address, PORT) == "EHOSTUNREACH"


def opening_and_visiting(name, address, client, ports):
    """Each port is visited as soon as it listens."""
    for port in ports:
        with listener(port) as server, client.start(visit, address, port) as visitor:
            background(lambda server=server: greet(server.accept()[0], name))
            yield visitor.result()


def test_a_port_that_opened_a_moment_ago_works(client, server):
    ports = [new_port() for _ in range(20)]
    # Having been refused must not be remembered.
    assert client(connecting, server.address, ports[0]) == "ECONNREFUSED"
    job = server.start(opening_and_visiting, server.name, server.address, client, ports)
    assert [job.result() for _ in ports] == [greeted(client, server, port) for port in ports]


def test_a_port_that_closed_a_moment_ago_is_refused(mesh, client, server):
    port = new_port()
    with server.serve(greeting, server.name, port):
        assert settles(True, lambda: port in mesh.listed(client.host, server))
    # While the entry is stale, the client is reset instead.
    assert client(visit, server.address, port) in ("ECONNREFUSED", "dropped")
    assert settles("ECONNREFUSED", client, connecting, server.address, port) == "ECONNREFUSED"
    server.serve(greeting, server.name, port)
    assert reaches(client, server, port)


def test_a_listener_that_the_bridge_would_not_reach_is_not_reached(client, server):
    hidden, only4 = new_port(), new_port()
    server.serve(greeting, server.name, hidden, "127.0.0.1")
    server.serve(greeting, server.name, only4, "0.0.0.0")
    assert client(connecting, server.address, hidden) == client(connecting, server.address6, only4) == "ECONNREFUSED"


def on_asyncio(port):
    async def handle(reader, writer):
        await reader.read(4)
        writer.write(b"pong")
        writer.close()

    loop = asyncio.new_event_loop()
    loop.run_until_complete(asyncio.start_server(handle, port=port))
    yield
    loop.run_forever()


def many_clients(address, port, count):
    """All connect before the first one speaks."""
    socks = [dial(address, port) for _ in range(count)]
    for sock in socks:
        sock.sendall(b"ping")
    return [receive(sock) for sock in socks]


@pytest.mark.parametrize("kind", [preforked, edge_triggered, sharing_the_port, on_asyncio])
def test_each_kind_of_server_serves_many_clients_at_once(client, server, kind):
    server.serve(kind, port := new_port())
    want = "pong" if kind is on_asyncio else f"handed {client.address} {server.address}:{port}"
    assert client(many_clients, server.address, port, 50) == [want] * 50


def listening_on_any_port(name):
    with tcp() as server:
        server.listen()
        yield server.getsockname()[1]
        greet(server.accept()[0], name)
        from_caller()


def test_a_server_under_podman_exec_on_a_port_of_the_kernels_choice(client, server):
    port = server.exec().serve(listening_on_any_port, server.name).first
    assert reaches(client, server, port)


NGINX = """daemon off; pid /tmp/nginx.pid; worker_processes 2; events {}
http { access_log off; server { listen %d; return 200 "$remote_addr $server_addr:$server_port"; } }"""
NODE = """require("http").createServer(({socket: s}, reply) =>
    reply.end(`${s.remoteAddress} ${s.localAddress}:${s.localPort}`)).listen(%d, "0.0.0.0")"""


def test_nginx_and_node_log_the_clients_container_address(client, server):
    ports = new_port(), new_port()
    server.spawn("nginx", "-c", server.write("/tmp/nginx.conf", NGINX % ports[0]), port=ports[0])
    server.spawn("node", "-e", NODE % ports[1], port=ports[1])
    for port in ports:
        assert client.out("curl", "-sS", f"{server.address}:{port}") == f"{client.address} {server.address}:{port}"


def test_a_published_port_serves_both_the_cluster_and_the_world(mesh, far, client, nodes):
    port = new_port()
    box = mesh.server(nodes[1], f"-p{port}:{PORT}")
    assert reaches(client, box)
    assert far(visit, nodes[1].address, port).endswith(f"{box.address}:{PORT} greets 198.18.0.2")


def test_a_member_of_a_pod_is_a_server_and_a_client(mesh, client, server):
    member = server.host.container(network=f"container:{server.name}")
    member.address, port = server.address, new_port()
    member.serve(greeting, member.name, port)
    assert reaches(client, member, port) and reaches(member, client)


def echoed_exactly(address, port, seed):
    """Send random pieces, the first before anything is read, then half close. Gives whether all came back."""
    rng = random.Random(seed)
    pieces = [rng.randbytes(rng.choice([1, 7, 1500, 70_000, 400_000])) for _ in range(rng.choice([0, 1, 40]))]
    with dial(address, port) as sock:

        def send():
            for piece in pieces:
                sock.sendall(piece)
            sock.shutdown(socket.SHUT_WR)

        background(send)
        return hashlib.file_digest(sock.makefile("rb"), "sha256").digest() == hashlib.sha256(b"".join(pieces)).digest()


def test_the_stream_is_exact(client, server):
    server.serve(echoing, port := new_port())
    addresses = itertools.cycle([server.address, server.address6])
    jobs = [client.start(echoed_exactly, next(addresses), port, seed) for seed in range(12)]
    assert all(job.result() for job in jobs)


def host_ports(host):
    return sorted(int(line.split()[4].rsplit(":", 1)[1]) for line in host.root.out("ss", "-Hlntu").splitlines())


def visits(address, ports):
    return {visit(address, port) for port in ports}


def test_a_node_has_one_port_however_much_it_runs(mesh, client, server):
    node, ports = server.host, range(9000, 9100)
    # One for TCP, and one for UDP.
    only = [mesh.node_port(node)] * 2
    assert settles(only, host_ports, node) == only
    for box in mesh.container(node), mesh.container(node):
        box.serve(listening_on_many, ports)
        assert client(visits, box.address, ports) == {"pong"}
    assert host_ports(node) == only


def flooding(address, port, count):
    """When asked, gives how many of its connections have been reset."""
    allow_many_descriptors()
    socks = []
    for _ in range(count):
        with contextlib.suppress(ConnectionResetError):
            socks.append(dial(address, port))
        # So that no queue on the way overflows first.
        if len(socks) % 100 == 0:
            assert visit(address, PORT).startswith("box")
    while True:
        yield count - sum(not ready(sock, seconds=0) for sock in socks)
        from_caller()


def test_a_server_that_never_accepts_holds_a_bounded_number_of_clients(mesh, client, nodes):
    server, port, most, more = mesh.server(nodes[1]), new_port(), 4096, 50
    server.serve(accepting_late, port)
    assert settles([PORT, port], mesh.listed, client.host, server) == [PORT, port]
    flood = client.serve(flooding, server.address, port, most + more)
    assert settles(more, ask, flood) == more == watch.counts(server)["refused limit"]
    assert reaches(client, server)
