"""Clients and servers for load tests. A client sends a random name, and gets back the server's port and that name."""

import collections
import contextlib
import itertools
import os
import resource
import select
import socket
import struct
import threading
import time

from harness.net import background, listener, name_of, switched
from harness.place import from_caller
from harness.wait import wait_for
from stress.storm import Storm

NAME = 16
# For one step of one connection. Only a lost one takes this long.
TIMEOUT = 30
THREADS = 4


def ask(job, question=None):
    job.send(question)
    return job.result()


def allow_many_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def abrupt(kind=socket.SOCK_STREAM):
    """A socket that closes with a reset, so that TIME_WAIT does not use up the ports."""
    sock = socket.socket(type=kind)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return sock


def expect(sock, wanted):
    got = b""
    while len(got) < len(wanted):
        if not (more := sock.recv(len(wanted) - len(got))):
            raise OSError("closed early")
        got += more
    if got != wanted:
        raise OSError("another's data")


def greet(sock, port):
    sock.settimeout(TIMEOUT)
    sock.sendall(name := os.urandom(NAME))
    expect(sock, port.to_bytes(2, "big") + name)


def echoes(sock, size=8):
    sock.sendall(data := os.urandom(size))
    expect(sock, data)


def dial(address, ports, number=0):
    """A connection that has been answered. By `number`, they vary in their port and in whether `connect` blocks."""
    port, sock = ports[number % len(ports)], abrupt()
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(sock)
        sock.settimeout(None if number // len(ports) % 2 else TIMEOUT)
        sock.connect((address, port))
        greet(sock, port)
        on_failure.pop_all()
    return sock


class Counters:
    """Counts events from several threads. An error counts under its name."""

    def __init__(self, stormy=False):
        self.counts, self.lock, self.storm = collections.Counter(), threading.Lock(), Storm() if stormy else None

    def add(self, event):
        with self.lock:
            self.counts[event] += 1

    @contextlib.contextmanager
    def errors(self):
        try:
            yield
        except OSError as error:
            self.add(name_of(error.errno) if error.errno else str(error))

    def thread(self, work, *args):
        def body():
            if self.storm:
                self.storm.enter()
            work(*args)

        return background(body)

    def read(self):
        with self.lock:
            stormed = {"stormed": True} if self.storm and self.storm.signals() else {}
            return dict(self.counts) | stormed


def server(ports, stormy=False):
    """Echoes. `accept` blocks on the first port, and not on the others. Each `ask` gives the counts."""
    allow_many_descriptors()
    counters, poller, clients = Counters(stormy), select.epoll(), {}

    def accept(source, port):
        while True:
            with counters.errors():
                sock = source.accept()[0]
                counters.add("accepted")
                clients[sock.fileno()] = sock, port.to_bytes(2, "big")
                poller.register(sock, select.EPOLLIN)

    def echo(sock, greeting):
        with contextlib.suppress(ConnectionError):
            if data := sock.recv(1 << 16):
                if greeting:
                    counters.add("greeted")
                    clients[sock.fileno()] = sock, b""
                return sock.sendall(greeting + data)
        poller.unregister(sock)
        clients.pop(sock.fileno())[0].close()

    def echo_all():
        while True:
            for fd, _ in poller.poll():
                echo(*clients[fd])

    for port in ports:
        source = listener(port, backlog=4096)
        source.settimeout(None if port == ports[0] else 3600)
        counters.thread(accept, source, port)
    counters.thread(echo_all)
    while True:
        yield counters.read()
        from_caller()


def connections(address, ports, count, counters, keep):
    def work(numbers):
        for number in numbers:
            with counters.errors():
                keep(dial(address, ports, number))
                counters.add("answered")

    for thread in [counters.thread(work, range(first, count, THREADS)) for first in range(THREADS)]:
        thread.join()


def churning_client(address, ports, stormy=False):
    """Each `ask(job, count)` opens and closes so many more connections, and gives the counts of all."""
    counters = Counters(stormy)
    while True:
        yield counters.read()
        connections(address, ports, from_caller(), counters, socket.socket.close)


def holder(address, ports, count):
    """Opens the connections and gives the counts. Each `ask` gives those of an echo on all of them."""
    allow_many_descriptors()
    counters, held = Counters(), []
    connections(address, ports, count, counters, held.append)
    while True:
        yield counters.read()
        from_caller()
        counters = Counters()
        for sock in held:
            with counters.errors():
                echoes(sock)
                counters.add("echoed")


def is_switched(address, ports):
    with dial(address, ports) as sock:
        return switched(sock)


def steady(address, ports, streams=4):
    """Checked streams, and one new connection after another.

    Each `ask(job, count)` waits for so many more of both, and gives the counts and the longest pause in seconds.
    """
    counters, pauses, rounds = Counters(), [0], [0] * streams

    def stream(index, sock):
        try:
            while True:
                echoes(sock, 16384)
                rounds[index] += 1
                time.sleep(0.002)
        except OSError:
            rounds[index] = float("inf")
            counters.add("broken streams")

    def redial():
        last = time.monotonic()
        for number in itertools.count():
            with counters.errors():
                dial(address, ports, number).close()
                counters.add("answered")
                pauses[0], last = max(pauses[0], time.monotonic() - last), time.monotonic()

    def progress():
        return [counters.read().get("answered", 0), *rounds]

    def reached(goals):
        return all(now >= goal for now, goal in zip(progress(), goals, strict=True))

    for index in range(streams):
        counters.thread(stream, index, dial(address, ports, index))
    counters.thread(redial)
    while True:
        yield counters.read(), pauses[0]
        more = from_caller()
        wait_for(reached, [now + more for now in progress()], seconds=TIMEOUT + 10, what="more connections")


def begin(address, port):
    """A non-blocking `connect`, left under way."""
    sock = abrupt(socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    sock.connect_ex((address, port))
    return sock


def spinner(address, port, most=200_000):
    """Eight threads that make trapped calls and nothing else. Each `ask` gives the counts."""
    counters = Counters()

    def spin():
        for _ in range(most // 8):
            with counters.errors(), begin(address, port) as sock:
                for _ in range(9):
                    sock.getsockname()
                counters.add("rounds")

    for _ in range(8):
        counters.thread(spin)
    wait_for(counters.read)
    while True:
        yield counters.read()
        from_caller()
