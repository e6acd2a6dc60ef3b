"""One end of a connection, held by a job in a container and worked from the test: `end(function, *args)`."""

import fcntl
import hashlib
import os
import random
import select
import socket
import struct
import termios

from harness.net import dial, listener, name_of, namespace, ready
from harness.place import from_caller
from harness.wait import TIMEOUT

# More than the helper's program sends by TCP before it starts to redirect.
WARM_UP_MESSAGES = 80
MIB = 1 << 20


class End:
    def __init__(self, job):
        self.job = job

    def start(self, function, *args):
        """The function gets the socket first. A string names one of the socket's methods."""
        self.job.send((function, args))
        return self.job

    def __call__(self, function, *args):
        return self.start(function, *args).result()


def run_commands(sock):
    sock.settimeout(TIMEOUT)
    yield
    while True:
        function, args = from_caller()
        try:
            yield getattr(sock, function)(*args) if isinstance(function, str) else function(sock, *args)
        except OSError as error:
            yield name_of(error.errno) if error.errno else "timed out"


def accepting(address, options):
    server = listener(0, address, options)
    yield server.getsockname()[1]
    yield from run_commands(server.accept()[0])


def dialling(address, port):
    yield from run_commands(dial(address, port))


def by_tcp(sock):
    """How many bytes have come as TCP segments."""
    return struct.unpack_from("Q", sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136), 128)[0]


def unread(sock):
    return struct.unpack("i", fcntl.ioctl(sock, termios.FIONREAD, bytes(4)))[0]


def is_paired(sock):
    return namespace(sock) != namespace()


def ping_pong(sock, serving):
    """Small messages to and fro, until a joined connection is redirected. Gives the path that they took."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(WARM_UP_MESSAGES):
        if serving:
            sock.sendall(b"x")
        assert sock.recv(1) == b"x"
        if not serving:
            sock.sendall(b"x")
    return "bridge" if not is_paired(sock) else "pair" if by_tcp(sock) >= WARM_UP_MESSAGES else "sockmap"


def warm(one, other):
    """The path that each end finds."""
    waiting = other.start(ping_pong, False)
    return {one(ping_pong, True), waiting.result()}


def noise(size):
    """It repeats, to save time, but at a distance that no buffer's size divides."""
    period = min(size, 1_000_003)
    return (random.Random(size).randbytes(period) * (size // period + 1))[:size]


def digest(data):
    return len(data), hashlib.sha256(data).hexdigest()


def pieces(size):
    """Sizes from one byte to a megabyte, in runs, so that a joined stream changes its path often."""
    rng = random.Random(size)
    while True:
        most = rng.choice([1, 100, 5000, 70000, MIB])
        yield from (rng.randint(1, most) for _ in range(rng.randint(1, 10 if most > 5000 else 150)))


def write_noise(sock, size, start=0):
    left, sizes = memoryview(noise(size))[start:], pieces(size)
    while left:
        left = left[sock.send(left[: next(sizes)]) :]


def read_all(sock, size=None):
    """The digest of all up to the end of the stream, or of so many bytes."""
    data, sizes = bytearray(), pieces(0)
    while len(data) != size and (piece := sock.recv(min(next(sizes), (size or 1 << 40) - len(data)))):
        data += piece
    return digest(data)


def fill(sock, data, piece):
    """Write without waiting, until the socket stays full. Gives how much it took."""
    left = memoryview(data)
    while left and ready(sock, select.POLLOUT, seconds=0.1):
        try:
            while left:
                left = left[os.write(sock.fileno(), left[:piece]) :]
        except BlockingIOError:
            pass
    return len(data) - len(left)


def fill_with_noise(sock, size, piece):
    return fill(sock, noise(size), piece)


def passes(writer, reader, size=MIB):
    """Whether checksummed traffic arrives whole."""
    writing = writer.start(write_noise, size)
    return (reader(read_all, size), writing.result()) == (digest(noise(size)), None)
