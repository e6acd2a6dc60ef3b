"""Bad arguments get the kernel's own answer. The `pair` fixture checks that the daemon lives through them."""

import contextlib
import ctypes
import mmap
import os
import platform
import resource
import select
import socket
import struct

import pytest

from compliance.calls import LIBC, connect, libc, sockaddr, start_connect
from compliance.cases import check_path
from compliance.peers import talked
from harness.net import CLOSED, ECHO, FAR, FAR6, HOST, answer, attempt, dial, listener, ping, ready, tcp, visit
from harness.place import on_far

PAGE = mmap.PAGESIZE
HUGE = 0x7FFFFFFF


def pointers(content):
    """Ways to pass a buffer. Each gives a new pointer."""

    def mapped(offset, protect):
        LIBC.mmap.restype = ctypes.c_void_p
        start = LIBC.mmap(
            None, ctypes.c_size_t(2 * PAGE), 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long()
        )
        ctypes.memmove(start + PAGE + offset, content, len(content))
        assert libc("mprotect", ctypes.c_void_p(start + PAGE), PAGE, protect) == 0
        return ctypes.c_void_p(start + PAGE + offset)

    return {
        "good": lambda: ctypes.create_string_buffer(content, 256),
        "null": lambda: None,
        "wild": lambda: ctypes.c_void_p(8),
        "kernel": lambda: ctypes.c_void_p(0xFFFFFFFFFFFFFFF0),
        "read-only": lambda: mapped(0, mmap.PROT_READ),
        "no access": lambda: mapped(0, 0),
        "half mapped": lambda: mapped(-2, 0),
        "at the end of a page": lambda: mapped(-len(content), 0),
    }


def bound():
    sock = tcp()
    sock.bind(("0.0.0.0", 0))
    return sock


def refused():
    sock, _ = start_connect(CLOSED)
    ready(sock, select.POLLOUT)
    return sock


def idle_listener():
    server = listener(0)
    server.setblocking(False)
    return server


def accepted(port):
    with listener() as server, on_far.start(visit, HOST, port):
        return check_path(server.accept()[0])


def descriptors():
    return {
        "closed": lambda: 999,
        "negative": lambda: -1,
        "huge": lambda: HUGE,
        "pipe": lambda: os.pipe()[0],
        "path": lambda: os.open("/", os.O_PATH),
        "udp": lambda: socket.socket(type=socket.SOCK_DGRAM),
        "unix": lambda: socket.socket(socket.AF_UNIX),
        "new": tcp,
        "bound": bound,
        "listening": idle_listener,
        "connected": lambda: check_path(dial()),
        "refused": lambda: check_path(refused()),
    }


def addressing(call, kind, address):
    """Every address, length and family that connect, bind or a fast-open send can be given."""
    make = {"new": lambda: tcp(address), "connected": lambda: check_path(dial(address))}[kind]
    good = sockaddr(address, ECHO) if call != "bind" else sockaddr("::" if ":" in address else "0.0.0.0", 0)
    before = [b"ping", 4, socket.MSG_FASTOPEN | socket.MSG_NOSIGNAL] if call == "sendto" else []
    tries = {name: (pointer(), len(good)) for name, pointer in pointers(good).items()}
    for length in 0, 1, 2, 8, 15, 16, 23, 24, 27, 128, 129, HUGE, -1:
        tries[f"length {length}"] = good.ljust(256, b"\0"), length
    for family in socket.AF_UNSPEC, socket.AF_UNIX, socket.AF_PACKET, 0xFFFF:
        tries[f"family {family}"] = struct.pack("H", family) + good[2:], len(good)
    return {name: libc(call, make(), *before, *args) for name, args in tries.items()}


def with_each_descriptor(call):
    length = ctypes.byref(ctypes.c_int(16))
    args = {
        "connect": [sockaddr(FAR, ECHO), 16],
        "bind": [sockaddr("0.0.0.0", 0), 16],
        "listen": [-1],
        "accept4": [None, None, 0],
        "getsockname": [ctypes.create_string_buffer(128), length],
        "getpeername": [ctypes.create_string_buffer(128), length],
    }[call]
    return {name: libc(call, make(), *args) for name, make in descriptors().items()}


def name_buffers():
    """Yields the ways to pass a buffer and its length, each with a function that tells what came back."""
    for name, pointer in pointers(bytes(16)).items():
        yield f"{name} buffer", (pointer(), ctypes.byref(ctypes.c_int(16))), lambda: None
    for name, pointer in pointers(struct.pack("i", 16)).items():
        yield f"{name} length", (ctypes.create_string_buffer(16), pointer()), lambda: None
    for size in 0, 1, 4, 16, 17, 129, HUGE, -1:
        buffer, length = ctypes.create_string_buffer(b"\xee" * 256), ctypes.c_int(size)

        def written(buffer=buffer, length=length, size=size):
            return length.value, buffer.raw[:2], buffer.raw[min(max(size, 0), 16) : 256].strip(b"\xee")

        yield f"length {size}", (buffer, ctypes.byref(length)), written


def naming(call, kind, port):
    sock = accepted(port) if kind == "accepted" else check_path(dial())
    return {name: (libc(call, sock, *args), written()) for name, args, written in name_buffers()}


def accepting(port):
    """Also tells whether the client is still queued: the kernel drops it when it cannot write the address."""
    results = {}
    with listener() as server:
        server.setblocking(False)
        for name, args, written in name_buffers():
            with on_far.start(visit, HOST, port):
                assert ready(server)
                fd = libc("accept", server, *args)
                results[name] = "ok" if isinstance(fd, int) else fd, written(), attempt(server.accept)
    return results


@contextlib.contextmanager
def no_free_descriptor():
    limits, fillers = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, limits[1]))
    with contextlib.suppress(OSError):
        while True:
            fillers.append(os.dup(0))
    yield
    for fd in fillers:
        os.close(fd)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def with_a_full_table(port):
    sock, server, idle = tcp(), listener(), listener(8001)
    high = socket.socket(fileno=os.dup2(tcp().detach(), 500))
    visitor = on_far.start(visit, HOST, port)
    assert ready(server)
    with no_free_descriptor():
        results = [connect(sock, FAR, ECHO), connect(high, FAR, ECHO), libc("epoll_create1", 0)]
        results += [libc("accept", each, None, None) for each in (server, server, idle)]
    answer(check_path(server.accept()[0]))
    return [*results, attempt(talked, check_path(sock)), attempt(talked, high), visitor.result()]


def epoll_arguments():
    return [libc("epoll_create", 0), libc("epoll_create", -1), libc("epoll_create1", 1)]


def upper_halves():
    """The kernel ignores the upper 32 bits of an int argument."""
    sock, junk, connect_number = tcp(), 0xDEAD << 32, {"x86_64": 42, "aarch64": 203}[platform.machine()]
    fd, length = ctypes.c_ulong(junk | sock.fileno()), ctypes.c_ulong(junk | 16)
    return libc("syscall", connect_number, fd, sockaddr(FAR, ECHO), length), ping(sock)


def same(pair, function, *args, with_port=False):
    stock, fast = (box(function, *args, *[box.port] * with_port) for box in pair)
    assert fast == stock
    return fast


@pytest.mark.parametrize("address", [FAR, FAR6])
@pytest.mark.parametrize("kind", ["new", "connected"])
@pytest.mark.parametrize("call", ["connect", "bind", "sendto"])
def test_addresses(pair, call, kind, address):
    results = same(pair, addressing, call, kind, address)
    assert (results["wild"], results["length -1"]) == ("EFAULT", "EINVAL")


@pytest.mark.parametrize("call", ["connect", "bind", "listen", "accept4", "getsockname", "getpeername"])
def test_descriptors(pair, call):
    results = same(pair, with_each_descriptor, call)
    assert (results["closed"], results["pipe"]) == ("EBADF", "ENOTSOCK")


@pytest.mark.parametrize("kind", ["connected", "accepted"])
@pytest.mark.parametrize("call", ["getsockname", "getpeername"])
def test_name_buffers(pair, call, kind):
    results = same(pair, naming, call, kind, with_port=True)
    assert (results["wild buffer"][0], results["length 4"][1][0]) == ("EFAULT", 16)


def test_accept_buffers(pair):
    assert same(pair, accepting, with_port=True)["wild buffer"] == ("EFAULT", None, "EAGAIN")


def test_full_descriptor_table(pair):
    assert same(pair, with_a_full_table, with_port=True) == [0, 0, *["EMFILE"] * 4, "ok", "ok", "pong"]


def test_epoll_arguments(pair):
    assert same(pair, epoll_arguments) == ["EINVAL"] * 3


def test_junk_in_the_upper_halves_of_registers(pair):
    assert same(pair, upper_halves) == (0, "ping")
