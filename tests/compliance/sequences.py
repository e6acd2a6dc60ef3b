"""Random sequences of socket calls, and an interpreter, `Machine`, that runs one and notes all that a program can see.

After each call the machine waits until the network has nothing more to do, so the notes do not depend on timing.
It steps around a few corners, each of which has a case of its own that the comments name.
"""

import collections
import contextlib
import ctypes
import itertools
import os
import random
import select
import signal
import socket
import struct

from compliance import calls
from harness.net import CLOSED, ECHO, FAR, FAR6, attempt, listener, own_addresses, ready, switched
from harness.place import from_caller
from harness.servers import echo, handle_all
from harness.wait import wait_for

SLOTS, EPOLLS, LOCAL = 4, 2, 7100
OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, [0, 1]),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, [10, 99]),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, [0, 50000]),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, [0, 1]),
    (socket.SOL_SOCKET, socket.SO_REUSEADDR, [0, 1]),
    (socket.SOL_SOCKET, socket.SO_OOBINLINE, [0, 1]),
    (socket.IPPROTO_IP, socket.IP_TOS, [0, 16]),
]
# On Linux 6.12, an IPv6 socket that has tried a mapped address gets no answer from an IPv6 one, on any network.
STAYS_IPV4 = os.uname().release.startswith(("5.", "6."))
TARGETS = ["far"] * 4 + ["far-other-family"] * 2 + ["far-closed"] * 2 + ["local", "local-closed"]


def generate(seed, length=40):
    """A list of (step, slot, arguments...). Any part of it is a valid sequence too."""
    choose = random.Random(seed).choice

    def flag():
        return choose([False, True])

    def option():
        level, name, values = choose(OPTIONS)
        return level, name, choose(values)

    steps = {
        "renew": (3, lambda: (flag(), flag())),
        "duplicate": (2, lambda: (choose(range(SLOTS)), flag())),
        "connect": (7, lambda: (choose(TARGETS),)),
        "disconnect": (2, tuple),
        "bind": (2, lambda: (choose(["any", "own"]), flag())),
        "listen": (1, tuple),
        "set_blocking": (2, lambda: (flag(),)),
        "set_option": (3, option),
        "take_error": (1, tuple),
        "echo": (3, tuple),
        "finish": (1, tuple),
        "watch": (3, lambda: (choose(range(EPOLLS)),)),
        "unwatch": (1, lambda: (choose(range(EPOLLS)),)),
        "share": (1, tuple),
    }
    names = [name for name, (weight, _) in steps.items() for _ in range(weight)]
    return [(name := choose(names), choose(range(SLOTS)), *steps[name][1]()) for _ in range(length)]


def socket_at(number):
    with socket.socket() as fresh:
        return socket.socket(fileno=os.dup2(fresh.fileno(), number))


class Machine:
    """Each step takes a slot's socket, and gives what the call gave."""

    def __init__(self, own, ports):
        self.own, self.ports, self.bound, self.children, self.switches = own, ports, {}, [], 0
        self.epolls = [select.epoll() for _ in range(EPOLLS)]
        self.socks = [socket_at(100 + slot) for slot in range(SLOTS)]
        # The history of each slot's socket, shared between duplicates.
        self.facts = {sock: collections.defaultdict(bool) for sock in self.socks}

    def close(self):
        for child in self.children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        for each in self.socks + self.epolls:
            each.close()

    def is_ipv6(self, sock):
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET6

    def spell(self, sock, address):
        return f"::ffff:{address}" if self.is_ipv6(sock) and ":" not in address else address

    def forget(self, sock):
        """Before its number is reused: see test_epoll_registration_outlives_its_descriptor."""
        for epoll in range(EPOLLS):
            self.unwatch(sock, epoll)

    def renew(self, sock, ipv6, inheritable):
        self.forget(sock)
        with socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET) as fresh:
            os.dup2(fresh.fileno(), sock.fileno(), inheritable)
        self.facts[sock] = collections.defaultdict(bool)

    def duplicate(self, sock, source, inheritable):
        if self.socks[source] is not sock:
            self.forget(sock)
            os.dup2(self.socks[source].fileno(), sock.fileno(), inheritable)
            self.facts[sock] = self.facts[self.socks[source]]

    def connect(self, sock, target):
        other = FAR6 if self.is_ipv6(sock) else FAR
        address = {"far-other-family": other, "local": "127.0.0.1", "local-closed": "127.0.0.1"}.get(target, FAR)
        port = CLOSED if target.endswith("closed") else LOCAL if target == "local" else ECHO
        if address == FAR6 and self.facts[sock]["mapped"] and STAYS_IPV4:
            return "left out"
        self.facts[sock].update(used=True, recycled=False)
        self.facts[sock]["mapped"] |= address != FAR6
        result = calls.connect(sock, self.spell(sock, address), port)
        wait_for(lambda: calls.state(sock) != calls.SYN_SENT)
        self.switches += switched(sock)
        return result

    def disconnect(self, sock):
        return calls.disconnect(sock)

    def bind(self, sock, where, fixed):
        address = self.spell(sock, self.own[0]) if where == "own" else "::" if self.is_ipv6(sock) else "0.0.0.0"
        port = next(self.ports) if fixed else 0
        self.bound[port] = f"port of bind {len(self.bound)}"
        packed = calls.sockaddr(address, port)
        return calls.libc("bind", sock, packed, len(packed))

    def listen(self, sock):
        self.facts[sock]["listened"] |= calls.state(sock) == calls.CLOSE
        return attempt(sock.listen)

    def set_blocking(self, sock, blocking):
        os.set_blocking(sock.fileno(), blocking)

    def set_option(self, sock, *option):
        return attempt(sock.setsockopt, *option)

    def take_error(self, sock):
        return calls.pending_error(sock)

    def echo(self, sock):
        if (result := attempt(sock.send, b"ping", socket.MSG_DONTWAIT)) != "ok":
            return result
        return ready(sock) and sock.recv(100)

    def finish(self, sock):
        """Shut down, and wait for the server to close in turn."""
        if calls.state(sock) != calls.ESTABLISHED:
            return None
        sock.shutdown(socket.SHUT_WR)
        wait_for(lambda: calls.state(sock) == calls.CLOSE)
        return sock.recv(100)

    def watch(self, sock, epoll):
        return attempt(self.epolls[epoll].register, sock, select.EPOLLIN | select.EPOLLOUT | select.EPOLLRDHUP)

    def unwatch(self, sock, epoll):
        return attempt(self.epolls[epoll].unregister, sock)

    def share(self, sock):
        """Let another process hold this socket, and nothing else."""
        reader, writer = os.pipe()
        self.facts[sock]["shared"] = True

        def hold():
            for other in {*self.socks, *self.epolls} - {sock}:
                other.close()
            os.close(writer)
            signal.pause()

        self.children.append(calls.in_child(hold))
        os.close(writer)
        os.read(reader, 1)
        os.close(reader)

    def name(self, call, sock):
        buffer = ctypes.create_string_buffer(28)
        if error := calls.libc(call, sock, buffer, ctypes.byref(ctypes.c_int(28))):
            return error
        [family], [port] = struct.unpack_from("H", buffer), struct.unpack_from("!H", buffer, 2)
        address = socket.inet_ntop(family, buffer[4:8] if family == socket.AF_INET else buffer[8:24])
        bare = address.removeprefix("::ffff:")
        known = port if port in (0, ECHO, CLOSED, LOCAL) else self.bound.get(port, "some port")
        return address.replace(bare, "container") if bare in self.own else address, known

    def look(self, sock):
        poll = select.poll()
        poll.register(sock, select.POLLIN | select.POLLOUT | select.POLLRDHUP)
        return {
            "state": calls.state(sock),
            "name": self.name("getsockname", sock),
            "peer": self.name("getpeername", sock),
            "flags": calls.flags_of(sock.fileno()),
            "events": [events for _, events in poll.poll(0)],
            "options": [sock.getsockopt(level, name) for level, name, _ in OPTIONS],
        }

    def take(self, step, sock, args):
        facts, closed = self.facts[sock], calls.state(sock) == calls.CLOSE
        reuses = closed and facts["used"] and step in ("connect", "bind", "disconnect")
        # See test_closed_socket_changes_its_role, test_child_follows_a_reconnect, test_bind_after_a_connection
        # and test_leftovers_of_a_connection.
        if (
            (closed and (step, True) in [("listen", facts["used"]), ("connect", facts["listened"])])
            or (reuses and (facts["shared"] or step == "bind"))
            or (facts["recycled"] and step in ("take_error", "echo"))
        ):
            return "left out"
        facts["recycled"] |= reuses
        return getattr(self, step)(sock, *args)

    def run(self, step, slot, *args):
        notes = {"result": self.take(step, self.socks[slot], args)}
        recycled = {sock.fileno() for sock in self.socks if self.facts[sock]["recycled"]}
        for number, sock in enumerate(self.socks):
            seen = self.look(sock) | ({"name": None, "events": None} if sock.fileno() in recycled else {})
            notes |= {f"{key} of {number}": value for key, value in seen.items()}
        for number, epoll in enumerate(self.epolls):
            notes[f"epoll {number}"] = sorted(event for event in epoll.poll(0) if event[0] not in recycled)
        return notes


def interpreter():
    """Run each sequence that it is told, and yield its notes and how many of its connects were switched."""
    server = listener(LOCAL)
    calls.in_child(handle_all, server, echo)
    own, ports = own_addresses(), itertools.count(10000)
    yield
    while True:
        sequence = from_caller()
        with contextlib.closing(Machine(own, ports)) as machine:
            notes = [machine.run(*step) for step in sequence]
        yield notes, machine.switches
