"""The hand-over of clients from other containers, for every kind of server.

A client is pending from when the daemon has its socket until the server accepts it. Pending clients survive a crash or
a restart of the daemon, which keeps a copy of each socket in its crash store, the queue of a Unix socket.
"""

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
from harness.place import from_caller
from harness.wait import eventually, wait_for
from stress import outages, watch
from stress.load import ask

REUSE_PORT = socket.SOL_SOCKET, socket.SO_REUSEPORT, 1
DEFER = socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30
DEVICE = socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0"
# `accept` through io_uring, or in a member that has opted out, is all the same to the daemon.
OPTED_OUT = "--annotation=io.bypassd.mode=off"


class Peers(NamedTuple):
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
def peers(host):
    network = host.network("-olocal=pair")
    return Peers.between(host.container(network=network), host.container(network=network))


def describe(sock, peer):
    """How a connection arrived, and its addresses as the server sees them."""
    own = sock.getsockname()
    assert sock.getpeername() == peer
    kind = "own" if namespace(sock) == namespace() else "handed"
    return f"{kind} {peer[0]} {own[0]}:{own[1]}".replace("::ffff:", "")


def serve_one(server):
    sock, peer = server.accept()
    sock.setblocking(True)
    answer(sock, describe(sock, peer))


def forever(function, *args):
    while True:
        function(*args)


def blocking(port, address="0.0.0.0", options=()):
    server = listener(port, address, options)
    yield
    forever(serve_one, server)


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
            forever(serve_one, server)


def deferring_after_listen(port):
    server = listener(port)
    server.setsockopt(*DEFER)
    yield
    while ready(server):
        serve_one(server)


def preforked(port):
    server = listener(port)
    for _ in range(3):
        if os.fork() == 0:
            forever(serve_one, server)
    yield
    signal.pause()


def sharing_the_port(port):
    for _ in range(3):
        background(forever, serve_one, listener(port, options=[REUSE_PORT]))
    yield
    signal.pause()


def with_receive_timeout(port):
    server = listener(port, options=[(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 2000))])
    yield
    while True:
        with contextlib.suppress(BlockingIOError):
            serve_one(server)


def interrupted(port):
    server = listener(port)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    forever(serve_one, server)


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
    sock.sendall(f"{describe(sock, peer)} {sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)}".encode())
    from_caller()


def listening_to(address, port):
    with dial(address, port) as sock:
        return receive(sock)


def accepting_late(port):
    """Accepts nothing until it is told to, and then serves or closes."""
    server = listener(port, backlog=1024)
    yield
    if from_caller() == "close":
        server.close()
        yield
        from_caller()
    yield
    forever(serve_one, server)


def waiting(address, port, count):
    socks = [dial(address, port) for _ in range(count)]
    for sock in socks:
        sock.sendall(b"ping")
    yield
    from_caller()

    def hear(sock):
        try:
            return receive(sock)
        except ConnectionResetError:
            return "reset"

    yield [hear(sock) for sock in socks]


def queued_descriptors(pid):
    """The descriptors that wait in the queues of the daemon's main thread."""
    texts = []
    for info in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            texts.append(info.read_text())
    return sum(map(int, re.findall(r"scm_fds:\s*(\d+)", "".join(texts))))


def stored_descriptors(host):
    return host.root(queued_descriptors, host.daemon_pid())


def await_crash_store(host, descriptors):
    """Twice in a row, since a socket also counts for the moment that it spends in an inbox."""
    wait_for(
        lambda: [stored_descriptors(host), stored_descriptors(host)] == [descriptors] * 2,
        what=f"{descriptors} descriptors in the crash stores",
    )


def descriptors_for(peers, clients):
    """A pair's socket is stored together with the connection that checked the bridge."""
    return clients * (2 if peers.client.host is peers.server.host else 1)


def shared_port_accepting_late(port):
    servers = [listener(port, options=[REUSE_PORT]) for _ in range(2)]
    for server in servers:
        server.setblocking(False)
        # The daemon learns at an `accept` that the port is shared.
        assert attempt(server.accept) == "EAGAIN"
        server.setblocking(True)
    yield
    from_caller()
    for server in servers:
        background(forever, serve_one, server)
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


def passing_listener(port, path):
    """Listens, and gives the socket to another process."""
    with socket.socket(socket.AF_UNIX) as channel:
        channel.connect(path)
        socket.send_fds(channel, [b"!"], [(server := listener(port)).fileno()])
    server.close()


def receiving_listener(path):
    with socket.socket(socket.AF_UNIX) as unix_server:
        unix_server.bind(path)
        unix_server.listen()
        yield
        server = socket.socket(fileno=socket.recv_fds(unix_server.accept()[0], 1, 1)[1][0])
    # For a client of another machine, the wake-up connection is reset, and one from that client's address follows.
    while True:
        with contextlib.suppress(ConnectionResetError), server.accept()[0] as sock:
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
            from_caller()


class TestHandOver:
    """tests/cluster runs these again, with the client on another host."""

    @pytest.mark.parametrize(
        "server", [*SERVERS, with_receive_timeout, interrupted], ids=lambda server: server.__name__
    )
    def test_a_server_is_handed_each_client(self, peers, server):
        port = new_port()
        peers.server.serve(server, port)
        assert peers.client(visits, peers.address, port) == [peers.handed(port)] * 40

    def test_a_server_speaks_first_with_its_listeners_options_and_can_restart(self, peers):
        port = new_port()
        for _ in range(2):
            with peers.server.serve(greeting, port):
                assert peers.client(listening_to, peers.address, port) == f"{peers.handed(port)} 77"

    def test_a_server_that_never_accepts_holds_up_no_other_and_its_close_resets_all(self, peers):
        stalled_port, port = new_port(), new_port()
        server = peers.server.serve(accepting_late, stalled_port)
        peers.server.serve(blocking, port)
        clients = peers.client.serve(waiting, peers.address, stalled_port, 20)
        await_crash_store(peers.server.host, descriptors_for(peers, 20))
        assert peers.client(visit, peers.address, port) == peers.handed(port)
        ask(server, "close")
        assert ask(clients) == ["reset"] * 20
        await_crash_store(peers.server.host, 0)

    @pytest.mark.parametrize("outage", [outages.kill, outages.restart], ids=lambda outage: outage.__name__)
    def test_pending_clients_outlive_the_daemon(self, peers, outage):
        port, host = new_port(), peers.server.host
        server = peers.server.serve(accepting_late, port)
        clients = peers.client.serve(waiting, peers.address, port, 50)
        for _ in range(2):
            await_crash_store(host, descriptors_for(peers, 50))
            outage(host)
        ask(server, "serve")
        assert ask(clients) == [peers.handed(port)] * 50
        await_crash_store(host, 0)

    def test_clients_inside_the_container_are_left_alone(self, peers):
        assert peers.server(local_clients, new_port()) == ([(True, True)] * 2, True)

    def test_what_something_unsupervised_accepts_is_relayed_through_a_restart(self, peers):
        host, port = peers.server.host, new_port()
        member, path = host.container(OPTED_OUT, network=f"container:{peers.server.name}"), f"\0{port}"
        member.serve(receiving_listener, path)
        peers.server(passing_listener, port, path)
        with peers.client.serve(echoed, peers.address, port) as client:
            assert client.first
            assert eventually(1, lambda: watch.counts(peers.server)["relayed unsupervised"]) == 1
            outages.kill(host)
            assert ask(client)


@pytest.mark.parametrize(
    ("late_server", "taken"), [(accepting_late, 1), (shared_port_accepting_late, 12)], ids=["alone", "shared"]
)
def test_a_published_ports_waiting_clients_outlive_a_kill(host, far, late_server, taken):
    box = watch.publishing(host, 1)
    [port] = box.ports
    server = box.serve(late_server, port)
    clients = far.serve(waiting, HOST, port, 12)
    await_crash_store(host, taken)
    outages.kill(host)
    watch.await_ports(box)
    ask(server, "serve")
    assert [heard.split()[:2] for heard in ask(clients)] == [["handed", "198.18.0.2"]] * 12


def test_a_listener_with_an_option_that_a_pair_cannot_have_keeps_the_bridge(peers):
    port = new_port()
    peers.server.serve(blocking, port, options=[DEVICE])
    assert peers.client(visit, peers.address, port) == f"own {peers.origin} {peers.address}:{port}"
