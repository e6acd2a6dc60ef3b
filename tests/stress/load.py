"""Clients and servers. A client opens with a random name, and the server answers with its port and that name."""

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
from harness.place import told
from harness.wait import wait_for
from stress.storm import Storm

NAME = 16
# For one step of one connection. Only a lost one takes this long.
PATIENCE = 30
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
    sock.settimeout(PATIENCE)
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
        sock.settimeout(None if number // len(ports) % 2 else PATIENCE)
        sock.connect((address, port))
        greet(sock, port)
        on_failure.pop_all()
    return sock


class Tally:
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
    """Echoes. `accept` blocks on the first port, and not on the others. Each `ask` gives the tally."""
    allow_many_descriptors()
    tally, poller, clients = Tally(stormy), select.epoll(), {}

    def accept(source, port):
        while True:
            with tally.errors():
                sock = source.accept()[0]
                tally.add("accepted")
                clients[sock.fileno()] = sock, port.to_bytes(2, "big")
                poller.register(sock, select.EPOLLIN)

    def echo(sock, greeting):
        with contextlib.suppress(ConnectionError):
            if data := sock.recv(1 << 16):
                if greeting:
                    tally.add("greeted")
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
        tally.thread(accept, source, port)
    tally.thread(echo_all)
    while True:
        yield tally.read()
        told()


def connections(address, ports, count, tally, keep):
    def work(numbers):
        for number in numbers:
            with tally.errors():
                keep(dial(address, ports, number))
                tally.add("answered")

    for thread in [tally.thread(work, range(first, count, THREADS)) for first in range(THREADS)]:
        thread.join()


def churner(address, ports, stormy=False):
    """Each `ask(job, count)` opens and closes so many more connections, and gives the tally of all."""
    tally = Tally(stormy)
    while True:
        yield tally.read()
        connections(address, ports, told(), tally, socket.socket.close)


def holder(address, ports, count):
    """Opens the connections and gives the tally. Each `ask` gives that of an echo on all of them."""
    allow_many_descriptors()
    tally, held = Tally(), []
    connections(address, ports, count, tally, held.append)
    while True:
        yield tally.read()
        told()
        tally = Tally()
        for sock in held:
            with tally.errors():
                echoes(sock)
                tally.add("echoed")


def is_switched(address, ports):
    with dial(address, ports) as sock:
        return switched(sock)


def steady(address, ports, streams=4):
    """Checked streams, and one new connection after another.

    Each `ask(job, count)` waits for so many more of both, and gives the tally and the longest pause in seconds.
    """
    tally, pauses, rounds = Tally(), [0], [0] * streams

    def stream(index, sock):
        try:
            while True:
                echoes(sock, 16384)
                rounds[index] += 1
                time.sleep(0.002)
        except OSError:
            rounds[index] = float("inf")
            tally.add("broken streams")

    def redial():
        last = time.monotonic()
        for number in itertools.count():
            with tally.errors():
                dial(address, ports, number).close()
                tally.add("answered")
                pauses[0], last = max(pauses[0], time.monotonic() - last), time.monotonic()

    def progress():
        return [tally.read().get("answered", 0), *rounds]

    def reached(goals):
        return all(now >= goal for now, goal in zip(progress(), goals, strict=True))

    for index in range(streams):
        tally.thread(stream, index, dial(address, ports, index))
    tally.thread(redial)
    while True:
        yield tally.read(), pauses[0]
        more = told()
        wait_for(reached, [now + more for now in progress()], seconds=PATIENCE + 10, what="more connections")


def begin(address, port):
    """A non-blocking `connect`, left under way."""
    sock = abrupt(socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    sock.connect_ex((address, port))
    return sock


def spinner(address, port, most=200_000):
    """Eight threads that make trapped calls and nothing else. Each `ask` gives the tally."""
    tally = Tally()

    def spin():
        for _ in range(most // 8):
            with tally.errors(), begin(address, port) as sock:
                for _ in range(9):
                    sock.getsockname()
                tally.add("rounds")

    for _ in range(8):
        tally.thread(spin)
    wait_for(tally.read)
    while True:
        yield tally.read()
        told()
