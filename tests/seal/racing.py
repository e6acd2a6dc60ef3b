"""Making a switched socket that has been disconnected, passing it on, and running race.c on it. Agents run this."""

import socket
import struct
import subprocess

from compliance.calls import disconnect, finish_connect, start_connect
from harness.net import CLOSED, ECHO, FAR, FAR6, HOST, HOST6, attempt, dial, listener, namespace, ping, visit
from harness.place import RUN, on_far
from harness.wait import wait_for

IP_LOCAL_PORT_RANGE = 51
ORIGINS = ["outbound", "accepted", "failed", "pair"]


def socket_path(name):
    """Beside the agents' sockets: in a virtual machine, the rest of the shared directory cannot hold one."""
    return str(RUN / "agents" / name)


def is_foreign(sock):
    return namespace(sock) != namespace()


def paired(address):
    sock = dial(address, 8000)
    return ping(sock) == "ping" and is_foreign(sock) and sock


def used_socket(origin, ipv6, published=None, neighbour=None):
    """A switched socket that has been disconnected."""
    if origin == "accepted":
        with (
            listener(address="::" if ipv6 else "0.0.0.0") as server,
            on_far.start(visit, HOST6 if ipv6 else HOST, published),
        ):
            sock = server.accept()[0]
    elif origin == "listener":
        sock = listener(address="::" if ipv6 else "0.0.0.0")
    elif origin == "failed":
        sock = start_connect(CLOSED, FAR6 if ipv6 else FAR)[0]
        assert finish_connect(sock) == "ECONNREFUSED"
    else:
        # A busy machine can make the daemon give up on a pair.
        sock = wait_for(paired, neighbour) if origin == "pair" else dial(FAR6 if ipv6 else FAR)
    assert is_foreign(sock) and disconnect(sock) == 0
    sock.setblocking(False)
    return sock


def used_socket_can_listen():
    """On the host. Linux 7.3, unlike 6.12, lets no socket listen that has ever connected."""
    with dial() as sock:
        return disconnect(sock) == 0 and attempt(sock.listen) == "ok"


def former_listener_can_connect():
    """On the host. Linux 7.3, unlike 6.12, lets no socket connect that has ever listened."""
    with listener(0) as sock:
        return disconnect(sock) == 0 and attempt(sock.connect, (FAR, ECHO)) == "ok"


def lend(name, sock):
    """Wait under a name in the shared directory, and give the socket to each who comes."""
    with socket.socket(socket.AF_UNIX) as server, sock:
        server.bind(socket_path(name))
        server.listen()
        yield
        while True:
            with server.accept()[0] as taker:
                socket.send_fds(taker, [b"."], [sock.fileno()])


def offer(name, *origin):
    yield from lend(name, used_socket(*origin))


def offer_sealed_with_a_named_port(name, port, seal_port):
    """On the host. It is all that a listener is after its shutdown, except that it has never listened."""
    sock = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    sock.bind(("0.0.0.0", port))
    sock.setsockopt(socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, struct.pack("=HH", seal_port, seal_port))
    yield from lend(name, sock)


def queue_with(name):
    """A Unix socket in which an offered socket waits."""
    queue = socket.socket(socket.AF_UNIX)
    queue.connect(socket_path(name))
    return queue


def take(name):
    with queue_with(name) as queue:
        return socket.socket(fileno=socket.recv_fds(queue, 1, 1)[1][0])


def sealing_port(name):
    with take(name) as sock:
        first, last = struct.unpack("=HH", sock.getsockopt(socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, 4))
    return first if first == last else None


def move_seal_to_a_free_port(name):
    """On the host, where no filter is in the way. The daemon still takes the socket for a sealed one."""
    with socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True) as server:
        port = server.getsockname()[1]
    with take(name) as sock:
        sock.setsockopt(socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, struct.pack("=HH", port, port))


def race(name, variant, target, tries):
    """Gives the tries made, how many of them met the seal, and whether one escaped."""
    with queue_with(name) as queue:
        command = [RUN / "race", queue.fileno(), *variant, *target, tries]
        printed = subprocess.check_output(list(map(str, command)), pass_fds=[queue.fileno()])
    tried, stopped, escaped = map(int, printed.split())
    return tried, stopped, bool(escaped)
