"""Addresses, and short ways to use sockets. Errors come back as their names, so that results compare."""

import contextlib
import errno
import itertools
import json
import os
import select
import socket
import threading

from harness.commands import output
from harness.place import HOST_NAME, RUN
from harness.wait import TIMEOUT, wait_for

NUMBERS = {"a": 1, "far": 2, "b": 3, "c": 4, "d": 5, "e": 6}
SO_NETNS_COOKIE = 71
# Ports on far. The first three always answer (see servers.py), CLOSED never does, and SPARE is for a test's own server.
ECHO, COUNT, WEB, CLOSED, SPARE = range(7000, 7005)
PORTS = itertools.count(21000)


def addresses(machine):
    return f"198.18.0.{NUMBERS[machine]}", f"2001:db8::{NUMBERS[machine]}"


# In a container, these variables give far's role to a neighbour.
FAR, FAR6 = os.environ.get("HARNESS_FAR", "").split() or addresses("far")
HOST, HOST6 = addresses(HOST_NAME)


def new_port():
    """A port that no other test of this run has had. Call it in the test, not in an agent."""
    return next(PORTS)


def name_of(number):
    return errno.errorcode[number] if number else "ok"


def attempt(function, *args):
    try:
        function(*args)
    except OSError as error:
        return name_of(error.errno or errno.ETIMEDOUT)
    return "ok"


def background(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def tcp(address=FAR):
    """A new socket of the family that suits the address."""
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)


def dial(address=FAR, port=ECHO):
    sock = tcp(address)
    sock.connect((address, port))
    return sock


def listener(port=8000, address="0.0.0.0", options=(), backlog=128):
    sock = tcp(address)
    for option in (socket.SOL_SOCKET, socket.SO_REUSEADDR, 1), *options:
        sock.setsockopt(*option)
    sock.bind((address, port))
    sock.listen(backlog)
    return sock


def ready(sock, event=select.POLLIN, seconds=TIMEOUT):
    poll = select.poll()
    poll.register(sock, event)
    return bool(poll.poll(seconds * 1000))


def receive(sock, seconds=TIMEOUT):
    return sock.recv(4096).decode() if ready(sock, seconds=seconds) else "nothing"


def ping(sock, seconds=TIMEOUT):
    sock.sendall(b"ping")
    return receive(sock, seconds)


def answer(sock, text="pong"):
    """Serve one `ping`, and close."""
    with sock, contextlib.suppress(ConnectionError):
        receive(sock)
        sock.sendall(text.encode())


def answer_all(server, text="pong"):
    def loop():
        while True:
            answer(server.accept()[0], text)

    background(loop)


def resolve(name):
    try:
        return {entry[4][0] for entry in socket.getaddrinfo(name, 0)}
    except socket.gaierror:
        return set()


def visit(address, port, seconds=TIMEOUT):
    """Be a client. Gives the reply, the error of connect, or "dropped" if the other end hangs up without a word."""
    if address[0].isalpha() and ":" not in address:
        # Podman does not wait for its name server to learn of a new container or network.
        wait_for(resolve, address)
    with tcp(address) as sock:
        sock.settimeout(seconds)
        if (result := attempt(sock.connect, (address, port))) != "ok":
            return "dropped" if result == "ECONNRESET" else result
        try:
            return ping(sock, max(seconds, 2)) or "dropped"
        except ConnectionError:
            return "dropped"


def own_addresses():
    links = json.loads(output("ip", "-j", "address", "show", "scope", "global"))
    return [entry["local"] for link in links for entry in link["addr_info"] if entry]


def mask_own_address(address):
    """Say "container" for this place's own addresses, which differ from run to run."""
    bare = address.removeprefix("::ffff:")
    return address.replace(bare, "container") if bare in own_addresses() else address


def namespace(sock=None):
    """The cookie of a socket's network namespace, or of this thread's."""
    return (sock or tcp()).getsockopt(socket.SOL_SOCKET, SO_NETNS_COOKIE, 8)


def switched(sock):
    """Whether the socket is in the host's network namespace."""
    return namespace(sock) == (RUN / f"{HOST_NAME}.namespace").read_bytes()


def switches(address=FAR, port=ECHO):
    """Whether a new connection to an echo server is switched. It must work either way: `assert box(switches)`."""
    with dial(address, port) as sock:
        assert ping(sock) == "ping"
        return switched(sock)
