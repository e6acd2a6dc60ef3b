"""Calls and clients that wait until the test lets them go on."""

import contextlib
import socket
import struct
import threading
from pathlib import Path

from harness import net
from harness.place import from_caller
from harness.wait import wait_for
from stress.load import abrupt, allow_many_descriptors, begin


def is_trapped(thread):
    return "seccomp" in Path(f"/proc/self/task/{thread.native_id}/wchan").read_text()


def await_parking(threads):
    for thread in threads:
        wait_for(is_trapped, thread)
    # Calls reach the daemon in order, so it has received those once it has answered this one.
    net.tcp().getsockname()


def with_limit(sock, option, seconds):
    """The kernel's own time limit. Python's `settimeout` makes a socket non-blocking instead."""
    sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(seconds % 1 * 10**6)))
    return sock


def black_hole(port):
    """A full backlog, so that a `connect` gets no answer. After an `ask`, clients get their "pong"."""
    server = net.listener(port, backlog=0)
    net.dial("127.0.0.1", port).close()
    yield
    from_caller()
    server.listen(128)
    net.answer_all(server)
    yield
    from_caller()


def stalled_server(port, backlog=16):
    """Accepts nothing until an `ask`."""
    server = net.listener(port, backlog=backlog)
    yield
    from_caller()
    net.answer_all(server)
    yield
    from_caller()


def parked_accepts(port, count=1):
    """So many threads in a blocking `accept`. Each answers one `visit` with whether it was switched."""
    allow_many_descriptors()
    threading.stack_size(128 << 10)
    server = net.listener(port)

    def serve():
        sock = server.accept()[0]
        net.answer(sock, "switched" if net.switched(sock) else "unswitched")

    await_parking([net.background(serve) for _ in range(count)])
    yield
    from_caller()


def parked_connect(address, port):
    """A blocking `connect` with a time limit. The second result is how it ended, and the server's answer."""
    sock, ended = with_limit(abrupt(), socket.SO_SNDTIMEO, 120), []
    thread = net.background(lambda: ended.append(net.attempt(sock.connect, (address, port))))
    await_parking([thread])
    yield
    thread.join()
    yield *ended, net.ping(sock)


def held_up_connect():
    """For while the daemon is away. The second result is whether the connection was switched."""
    results = []
    thread = net.background(lambda: results.append(net.switches()))
    wait_for(is_trapped, thread)
    yield
    thread.join()
    yield from results


def blocked_connects(address, port, count):
    for _ in range(count):
        net.background(abrupt().connect_ex, (address, port))
    yield
    from_caller()


def waiting_clients(address, port, count):
    """They have connected and spoken. After an `ask`, gives what each has heard."""
    clients = [net.dial(address, port) for _ in range(count)]
    for sock in clients:
        sock.sendall(b"ping")
    yield
    from_caller()

    def heard(sock):
        with contextlib.suppress(ConnectionError):
            return net.receive(sock) or "dropped"
        return "dropped"

    yield [heard(sock) for sock in clients]


def many_clients(address, port, count):
    """Clients that send 16 KiB if they get through, and stay. Gives how many did."""
    allow_many_descriptors()
    clients = [begin(address, port) for _ in range(count)]
    yield sum(net.attempt(sock.send, bytes(16384)) == "ok" for sock in clients)
    from_caller()
