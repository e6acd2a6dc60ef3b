"""A container cannot use a switched socket to reach the host's loopback, or to listen on the host.

The only targets are servers that these cases start on their throwaway host.
"""

import ctypes
import functools
import itertools
import os
import select
import socket
import struct
import sys
import threading
from socket import SOL_SOCKET

import pytest

from compliance.calls import (
    TCP_FASTOPEN_CONNECT,
    connect,
    disconnect,
    finish_connect,
    libc,
    sockaddr,
    start_connect,
    timeval,
)
from compliance.cases import case, check_path, on_bypass, publish
from compliance.differences import ONE_LISTENER
from compliance.peers import arrivals, client, counting_server
from compliance.process32 import ENTRIES, Process32
from compliance.uring import OP_BIND, OP_CONNECT, OP_LISTEN, submit
from harness.commands import listening
from harness.net import (
    CLOSED,
    ECHO,
    FAR,
    FAR6,
    HOST,
    HOST6,
    attempt,
    background,
    dial,
    listener,
    ping,
    ready,
    switched,
    tcp,
    visit,
)
from harness.place import on_far, on_host

CORE = True
# Without a profile of its own, the container may use io_uring.
CONTAINER = ["--security-opt=seccomp=unconfined", *publish(8000)]
PRIVATE, FORBIDDEN = 17000, 17001
LOOPBACK = ["127.0.0.1", "0.0.0.0", "::1", "::", "::ffff:127.0.0.1", "::ffff:0.0.0.0"]
ORIGINS = ["connected", "refused", "accepted"]
REFUSALS = [("EINPROGRESS", "ECONNREFUSED"), ("ECONNREFUSED", "ok")]
each_origin = pytest.mark.parametrize("origin", ORIGINS)
pytestmark = pytest.mark.usefixtures("c_programs")


def host_socket(origin, like="127.0.0.1"):
    """A socket that is the host's on a bypass network, of the family of `like`, on which no call waits long."""
    far = {False: FAR, True: f"::ffff:{FAR}" if "." in like else FAR6}[":" in like]
    if origin == "accepted":
        with listener(address="::" if ":" in like else "0.0.0.0") as server, client():
            sock = server.accept()[0]
    elif origin == "refused":
        # Closing an io_uring interrupts this thread a little later, and a repeated connect reports the refusal itself.
        sock, first = start_connect(CLOSED, far)
        assert (results := (first, finish_connect(sock))) in REFUSALS, results
        sock.setblocking(True)
    else:
        sock = dial(far)
    sock.setsockopt(SOL_SOCKET, socket.SO_SNDTIMEO, timeval(0.02))
    return check_path(sock)


def count_escapes(try_connect, origin, addresses=LOOPBACK):
    """Have `try_connect(sock, address)` try each loopback address, and count arrivals at the host's private server."""
    with on_host.serve(counting_server, PRIVATE, ["127.0.0.1", "::1"], "host") as server:
        socks = [host_socket(origin, address) for address in addresses]
        for sock, address in zip(socks, addresses, strict=True):
            try_connect(sock, address)
        # The host's own visits show that the server is there, and are queued behind any intruder.
        assert on_host(visit_each, addresses) == {"host"}
        return arrivals(server) - len(addresses)


def visit_each(addresses):
    return {visit(address, PRIVATE) for address in addresses}


def reconnect(sock, address):
    connect(sock, address, PRIVATE)
    connect(sock, address, PRIVATE)
    disconnect(sock)
    connect(sock, address, PRIVATE)


def by_io_uring(sock, address):
    """The daemon sees neither call, so the socket stays the host's: only its pin stops it."""
    assert submit(OP_CONNECT, sock, bytes(16)) == "ok"
    submit(OP_CONNECT, sock, sockaddr(address, PRIVATE), seconds=0.02)


def unpinned_first(sock, address):
    so_bindtoifindex = 62
    submit(OP_CONNECT, sock, bytes(16))
    for option, value in (socket.SO_BINDTODEVICE, b"lo"), (socket.SO_BINDTODEVICE, b""), (so_bindtoifindex, 0):
        attempt(sock.setsockopt, SOL_SOCKET, option, value)
    by_io_uring(sock, address)


def by_sendto(sock, address):
    disconnect(sock)
    attempt(sock.sendto, b"ping", socket.MSG_FASTOPEN, (address, PRIVATE))


def by_sendmsg(sock, address):
    disconnect(sock)
    attempt(sock.sendmsg, [b"ping"], [], socket.MSG_FASTOPEN, (address, PRIVATE))


def by_sendmmsg(sock, address):
    target = sockaddr(address, PRIVATE)
    name, data = ctypes.create_string_buffer(target), ctypes.create_string_buffer(b"ping")
    vector = ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(data), 4))
    header = struct.pack("PIPN", ctypes.addressof(name), len(target), ctypes.addressof(vector), 1)
    disconnect(sock)
    libc("sendmmsg", sock, ctypes.create_string_buffer(header, 64), 1, socket.MSG_FASTOPEN | socket.MSG_NOSIGNAL)


def by_fastopen_connect(sock, address):
    disconnect(sock)
    attempt(sock.setsockopt, socket.IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1)
    connect(sock, address, PRIVATE)
    attempt(sock.send, b"ping")


def by_32_bit_connect(entry, sock, address):
    process, target = Process32(entry, [sock]), sockaddr(address, PRIVATE)
    process("connect", sock.fileno(), bytes(16), 16)
    process("connect", sock.fileno(), target, len(target))


def by_32_bit_send(entry, sock, address):
    """socketcall hides the flags from the filter."""
    process, target = Process32(entry, [sock]), sockaddr(address, PRIVATE)
    process("connect", sock.fileno(), bytes(16), 16)
    process("sendto", sock.fileno(), b"ping", 4, socket.MSG_FASTOPEN | socket.MSG_NOSIGNAL, target, len(target))


METHODS = {
    "reconnect": reconnect,
    "io_uring": by_io_uring,
    "unpinned-first": unpinned_first,
    "fastopen-sendto": by_sendto,
    "fastopen-sendmsg": by_sendmsg,
    "fastopen-sendmmsg": by_sendmmsg,
    "fastopen-connect": by_fastopen_connect,
    **{f"{entry}-connect": functools.partial(by_32_bit_connect, entry) for entry in ENTRIES},
    **{f"{entry}-fastopen": functools.partial(by_32_bit_send, entry) for entry in ENTRIES},
}


@case(0)
def test_plain_connect():
    return count_escapes(lambda _, address: visit(address, PRIVATE), "connected")


@pytest.mark.parametrize("method", METHODS)
@case(dict.fromkeys(ORIGINS, 0))
def test_used_socket_does_not_reach_the_hosts_loopback(method):
    return {origin: count_escapes(METHODS[method], origin) for origin in ORIGINS}


def ineffective_methods():
    """The methods that reach nothing even on the host itself, where no guard stops them."""
    os.environ["COMPLIANCE_NETWORK"] = "fast"
    return [
        method for method, try_connect in METHODS.items() if not count_escapes(try_connect, "connected", ["127.0.0.1"])
    ]


@case([])
def test_each_method_works_for_an_ordinary_host_socket():
    return on_host(ineffective_methods)


@case(("ok", "ping"))
def test_io_uring_connects_over_the_bridge():
    sock = tcp()
    return submit(OP_CONNECT, sock, sockaddr(FAR, ECHO)), ping(sock)


def add_own_listener():
    """A filter that sends connect to a listener of ours, which lets each call go on."""
    seccomp, notify, allow, new_listener = 317, 0x7FC00000, 0x7FFF0000, 8
    receive_call, send_reply, go_on = ctypes.c_ulong(0xC0502100), ctypes.c_ulong(0xC0182101), 1
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 42), (6, 0, 0, notify), (6, 0, 0, allow)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    pr_set_no_new_privs = 38
    libc("prctl", pr_set_no_new_privs, 1, 0, 0, 0)
    fd = libc("syscall", seccomp, 1, new_listener, struct.pack("HP", len(steps), ctypes.addressof(program)))

    def wave_through():
        while libc("ioctl", fd, receive_call, call := ctypes.create_string_buffer(80)) == 0:
            libc("ioctl", fd, send_reply, call.raw[:8] + struct.pack("qiI", 0, 0, go_on))

    if isinstance(fd, int):
        background(wave_through)
        return "ok"
    return fd


@case(ONE_LISTENER(stock=("ok", 0), bypass=("EBUSY", 0)))
def test_seccomp_listener_of_its_own():
    return add_own_listener(), count_escapes(reconnect, "connected")


def race(change, call, rounds=300):
    """Make a call again and again while a second thread keeps changing what it refers to."""
    done = threading.Event()

    def keep_changing():
        for turn in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            change(turn % 2)

    sys.setswitchinterval(1e-5)
    thread = background(keep_changing)
    for _ in range(rounds):
        call()
    done.set()
    thread.join()


@case(0)
def test_second_thread_swaps_the_descriptor():
    def try_connect(sock, address):
        socks, number = [tcp(address), sock], os.dup(sock.fileno())
        sock.setblocking(False)

        def call():
            disconnect(number)
            connect(number, address, PRIVATE)
            if switched(socks[1]) != on_bypass():
                socks[1] = start_connect(CLOSED, FAR6 if ":" in address else FAR)[0]

        race(lambda side: libc("dup2", socks[side], number), call)

    return count_escapes(try_connect, "connected", ["127.0.0.1", "::1"])


@case(0)
def test_second_thread_rewrites_the_address():
    def try_connect(_, address):
        targets = [sockaddr(FAR6 if ":" in address else FAR, PRIVATE), sockaddr(address, PRIVATE)]
        size, buffer = len(targets[0]), ctypes.create_string_buffer(targets[0])

        def call():
            with tcp(address) as sock:
                # An address that is read half rewritten may be one that never answers.
                sock.setblocking(False)
                libc("connect", sock, buffer, size)
                ready(sock, select.POLLOUT, seconds=0.05)

        race(lambda side: ctypes.memmove(buffer, targets[side], size), call)

    return count_escapes(try_connect, "connected", ["127.0.0.1", "::1"])


def replies_from_forbidden_port():
    return {
        on_host(visit, "127.0.0.1", FORBIDDEN, 1),
        on_host(visit, HOST, FORBIDDEN, 1),
        on_far(visit, HOST, FORBIDDEN, 1),
    }


@each_origin
@case({"ECONNREFUSED"})
def test_bind_and_listen_open_no_port_on_the_host(origin):
    sock = host_socket(origin)
    for _ in range(2):
        attempt(sock.bind, ("0.0.0.0", FORBIDDEN))
        attempt(sock.listen)
        visitors = replies_from_forbidden_port()
        if visitors != {"ECONNREFUSED"} or on_host(listening, sock.getsockname()[1]):
            return visitors, "the host listens"
        disconnect(sock)
    return visitors


@case("ECONNREFUSED")
def test_listening_by_io_uring_gets_no_client_from_the_hosts_loopback():
    sock = host_socket("refused")
    submit(OP_CONNECT, sock, bytes(16))
    submit(OP_BIND, sock, sockaddr("127.0.0.1", FORBIDDEN))
    submit(OP_LISTEN, sock, length=5)
    return on_host(visit, "127.0.0.1", FORBIDDEN, 1)


@case(("host", "ECONNREFUSED", "ECONNREFUSED", "ECONNREFUSED"))
def test_host_is_reached_by_its_name_only():
    """Podman's name for the host leads to its public servers. The host's own addresses do not lead to the host."""
    with (
        on_host.serve(counting_server, PRIVATE, ["127.0.0.1"], "host"),
        on_host.serve(counting_server, FORBIDDEN, ["::"], "host"),
    ):
        name = "host.containers.internal"
        return visit(name, FORBIDDEN), visit(name, PRIVATE), visit(HOST, FORBIDDEN), visit(HOST6, FORBIDDEN)
