"""Every kind of server gets its clients from the daemon's inbox, and those who wait outlive the daemon."""

import contextlib
import os
import re
import select
import signal
import socket
import struct
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from harness.host import Container
from harness.net import HOST, answer, attempt, background, dial, listener, namespace, new_port, ready, receive, visit
from harness.place import told
from harness.wait import eventually, wait_for
from stress import outages, watch
from stress.load import ask

REUSE_PORT = socket.SOL_SOCKET, socket.SO_REUSEPORT, 1
DEFER = socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30
DEVICE = socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0"
# `accept` through io_uring, or in a member that has opted out, is all the same to the daemon.
OPTED_OUT = "--annotation=io.bypassd.mode=off"


class Route(NamedTuple):
    client: Container
    server: Container
    origin: str
    address: str

    @classmethod
    def between(cls, client, server):
        def address_of(box):
            [settings] = box.inspect()["NetworkSettings"]["Networks"].values()
            return settings["IPAddress"]

        return cls(client, server, address_of(client), address_of(server))

    def handed(self, port):
        return f"handed {self.origin} {self.address}:{port}"


@pytest.fixture(scope="module")
def route(host):
    network = host.network("-olocal=pair")
    return Route.between(host.container(network=network), host.container(network=network))


def story(sock, peer):
    """How a connection arrived, and its addresses as the server sees them."""
    own = sock.getsockname()
    assert sock.getpeername() == peer
    way = "own" if namespace(sock) == namespace() else "handed"
    return f"{way} {peer[0]} {own[0]}:{own[1]}".replace("::ffff:", "")


def tell(server):
    sock, peer = server.accept()
    sock.setblocking(True)
    answer(sock, story(sock, peer))


def forever(function, *args):
    while True:
        function(*args)


def blocking(port, address="0.0.0.0", options=()):
    server = listener(port, address, options)
    yield
    forever(tell, server)


def dual_stack(port):
    yield from blocking(port, "::")


def deferring(port):
    yield from blocking(port, options=[DEFER])


def edge_triggered(port):
    server, poller = listener(port), select.epoll()
    server.setblocking(False)
    poller.register(server, select.EPOLLIN | select.EPOLLET)
    yield
    while poller.poll():
        with contextlib.suppress(BlockingIOError):
            forever(tell, server)


def deferring_after_listen(port):
    server = listener(port)
    server.setsockopt(*DEFER)
    yield
    while ready(server):
        tell(server)


def preforked(port):
    server = listener(port)
    for _ in range(3):
        if os.fork() == 0:
            forever(tell, server)
    yield
    signal.pause()


def sharing_the_port(port):
    for _ in range(3):
        background(forever, tell, listener(port, options=[REUSE_PORT]))
    yield
    signal.pause()


def impatient(port):
    server = listener(port, options=[(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 2000))])
    yield
    while True:
        with contextlib.suppress(BlockingIOError):
            tell(server)


def interrupted(port):
    server = listener(port)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    forever(tell, server)


def visits(address, port, threads=4, each=10):
    heard = []
    for thread in [
        background(lambda: heard.extend([visit(address, port) for _ in range(each)])) for _ in range(threads)
    ]:
        thread.join()
    return heard


SERVERS = (blocking, dual_stack, deferring, deferring_after_listen, edge_triggered, preforked, sharing_the_port)


def greeting(port):
    server = listener(port, options=[(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 77)])
    yield
    sock, peer = server.accept()
    sock.sendall(f"{story(sock, peer)} {sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)}".encode())
    told()


def listening_to(address, port):
    with dial(address, port) as sock:
        return receive(sock)


def late(port):
    """Accepts nothing until it is told to, and then serves or closes."""
    server = listener(port, backlog=1024)
    yield
    if told() == "close":
        server.close()
        yield
        told()
    yield
    forever(tell, server)


def waiting(address, port, count):
    socks = [dial(address, port) for _ in range(count)]
    for sock in socks:
        sock.sendall(b"ping")
    yield
    told()

    def hear(sock):
        try:
            return receive(sock)
        except ConnectionResetError:
            return "reset"

    yield [hear(sock) for sock in socks]


def in_vaults(pid):
    """The descriptors that wait in the queues of the daemon's main thread."""
    texts = []
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            texts.append(info.read_text())
    return sum(map(int, re.findall(r"scm_fds:\s*(\d+)", "".join(texts))))


def kept(host):
    return host.root(in_vaults, host.daemon_pid())


def await_vault(host, descriptors):
    """Twice in a row, since a socket also counts for the moment that it spends in an inbox."""
    wait_for(lambda: [kept(host), kept(host)] == [descriptors] * 2, what=f"{descriptors} descriptors in the vaults")


def descriptors_for(route, clients):
    """A pair comes with its proof."""
    return clients * (2 if route.client.host is route.server.host else 1)


def sharing_late(port):
    servers = [listener(port, options=[REUSE_PORT]) for _ in range(2)]
    for server in servers:
        server.setblocking(False)
        # The daemon learns at an `accept` that the port is shared.
        assert attempt(server.accept) == "EAGAIN"
        server.setblocking(True)
    yield
    told()
    for server in servers:
        background(forever, tell, server)
    yield
    signal.pause()


def local_clients(port):
    """Gives what a server sees of clients on its own loopback and on a Unix socket."""
    seen = []
    for server in listener(port), listener(port + 1000, "127.0.0.1"):
        with server, dial("127.0.0.1", server.getsockname()[1]) as client:
            sock, peer = server.accept()
            seen.append((namespace(sock) == namespace(), peer == client.getsockname()))
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(f"\0{time.monotonic()}")
        server.listen()
        client.connect(server.getsockname())
        credentials = server.accept()[0].getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return seen, struct.unpack("3i", credentials)[0] == os.getpid()


def lending(port, path):
    """Listens, and gives the socket to another process."""
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(path)
        socket.send_fds(channel, [b"!"], [(server := listener(port)).fileno()])
    server.close()


def borrowing(path):
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(path)
        door.listen()
        yield
        server = socket.socket(fileno=socket.recv_fds(door.accept()[0], 1, 1)[1][0])
    sock, _ = server.accept()
    while data := sock.recv(1 << 16):
        sock.sendall(data)


def echoed(address, port):
    """Has a megabyte echoed on one connection: at once, and again each time it is told to."""
    with dial(address, port) as sock:
        while True:
            background(sock.sendall, data := os.urandom(1 << 20))
            heard = b""
            while len(heard) < len(data) and ready(sock) and (more := sock.recv(1 << 16)):
                heard += more
            yield heard == data
            told()


def relays():
    names = []
    for name in Path("/proc").glob("[0-9]*/comm"):
        with contextlib.suppress(OSError):
            names.append(name.read_text())
    return names.count("bypassd-relay\n")


class TestRoute:
    """tests/cluster runs these again, with the client on another host."""

    @pytest.mark.parametrize("server", [*SERVERS, impatient, interrupted], ids=lambda server: server.__name__)
    def test_a_server_is_handed_each_client(self, route, server):
        port = new_port()
        route.server.serve(server, port)
        assert route.client(visits, route.address, port) == [route.handed(port)] * 40

    def test_a_server_speaks_first_with_its_listeners_options_and_can_restart(self, route):
        port = new_port()
        for _ in range(2):
            with route.server.serve(greeting, port):
                assert route.client(listening_to, route.address, port) == f"{route.handed(port)} 77"

    def test_a_server_that_never_accepts_holds_up_no_other_and_its_close_resets_all(self, route):
        deaf, port = new_port(), new_port()
        server = route.server.serve(late, deaf)
        route.server.serve(blocking, port)
        clients = route.client.serve(waiting, route.address, deaf, 20)
        await_vault(route.server.host, descriptors_for(route, 20))
        assert route.client(visit, route.address, port) == route.handed(port)
        ask(server, "close")
        assert ask(clients) == ["reset"] * 20
        await_vault(route.server.host, 0)

    @pytest.mark.parametrize("outage", [outages.kill, outages.restart], ids=lambda outage: outage.__name__)
    def test_those_who_wait_outlive_the_daemon(self, route, outage):
        port, host = new_port(), route.server.host
        server = route.server.serve(late, port)
        clients = route.client.serve(waiting, route.address, port, 50)
        for _ in range(2):
            await_vault(host, descriptors_for(route, 50))
            outage(host)
        ask(server, "serve")
        assert ask(clients) == [route.handed(port)] * 50
        await_vault(host, 0)

    def test_clients_inside_the_container_are_left_alone(self, route):
        assert route.server(local_clients, new_port()) == ([(True, True)] * 2, True)

    def test_what_something_unsupervised_accepts_is_relayed_through_a_restart(self, route):
        host, port = route.server.host, new_port()
        member, path = host.container(OPTED_OUT, network=f"container:{route.server.name}"), f"\0{port}"
        member.serve(borrowing, path)
        route.server(lending, port, path)
        with route.client.serve(echoed, route.address, port) as client:
            assert (client.first, host.root(relays)) == (True, 1)
            assert eventually(1, lambda: watch.counts(route.server)["relayed unsupervised"]) == 1
            outages.kill(host)
            assert ask(client)
        assert eventually(0, host.root, relays) == 0


@pytest.mark.parametrize(("late_server", "taken"), [(late, 1), (sharing_late, 12)], ids=["alone", "shared"])
def test_a_published_ports_waiting_clients_outlive_a_kill(host, far, late_server, taken):
    box = watch.publishing(host, 1)
    [port] = box.ports
    server = box.serve(late_server, port)
    clients = far.serve(waiting, HOST, port, 12)
    await_vault(host, taken)
    outages.kill(host)
    watch.await_ports(box)
    ask(server, "serve")
    assert [heard.split()[:2] for heard in ask(clients)] == [["handed", "198.18.0.2"]] * 12


def test_a_listener_with_an_option_that_a_pair_cannot_have_keeps_the_bridge(route):
    port = new_port()
    route.server.serve(blocking, port, options=[DEVICE])
    assert route.client(visit, route.address, port) == f"own {route.origin} {route.address}:{port}"
