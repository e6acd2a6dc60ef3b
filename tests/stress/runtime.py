"""Speaking to the daemon's own sockets, as a runtime or a plugin with a fault might."""

import contextlib
import ctypes
import json
import os
import platform
import random
import socket
import struct
import threading

from harness.net import background, ready
from harness.place import from_caller
from stress.load import allow_many_descriptors
from stress.storm import libc
from stress.watch import RUNTIME

KINDS = {"seccomp.sock": socket.SOCK_STREAM, "podman.sock": socket.SOCK_SEQPACKET}
SYS_SECCOMP = {"x86_64": 317, "aarch64": 277}
PR_SET_NO_NEW_PRIVS, SET_MODE_FILTER, NEW_LISTENER = 38, 1, 8
ALLOW_ALL = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)


def call(name):
    sock = socket.socket(socket.AF_UNIX, KINDS[name])
    sock.connect(str(RUNTIME / name))
    return sock


def runtime_hello(owner):
    return json.dumps({"metadata": owner, "state": {"id": owner}}).encode()


def say(name, message, fds=()):
    """Gives whether the daemon has dealt with it, by answering or by hanging up."""
    with call(name) as sock:
        with contextlib.suppress(ConnectionError):
            sent = socket.send_fds(sock, [message[: 1 << 16]], fds)
            if message[sent:]:
                sock.sendall(message[sent:])
            sock.shutdown(socket.SHUT_WR)
        return ready(sock, seconds=30)


def garbage(owner, rounds):
    """Gives the messages that the daemon left hanging."""
    rng, null = random.Random(1), os.open(os.devnull, os.O_RDONLY)
    odd = [
        b"",
        b"{}",
        b"[" * 5000,
        runtime_hello("../x"),
        runtime_hello(owner)[:-3],
        runtime_hello(owner),
        b'{"attach": {}}',
    ]
    messages = [*odd, *(rng.randbytes(rng.randrange(1, 300)) for _ in range(rounds))]
    attempts = [(name, message, []) for name in KINDS for message in messages]
    attempts += [(name, message, [null] * count) for name in KINDS for message in odd for count in (1, 200)]
    attempts.append(("seccomp.sock", b'{"metadata": "' + b"x" * (2 << 20), [null]))
    return [(name, message[:40]) for name, message, fds in attempts if not say(name, message, fds)]


def silence(count):
    held = [call(name) for name in KINDS for _ in range(count)]
    yield len(held)
    from_caller()


def listeners(owner, count):
    """What so many `podman exec` bring, at a fraction of their cost: threads with a seccomp listener each."""
    allow_many_descriptors()
    threading.stack_size(128 << 10)
    code, done = ctypes.create_string_buffer(ALLOW_ALL), threading.Semaphore(0)
    program, taken = struct.pack("HP", 1, ctypes.addressof(code)), []

    def bring():
        libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        listener = libc.syscall(SYS_SECCOMP[platform.machine()], SET_MODE_FILTER, NEW_LISTENER, program)
        taken.append(listener >= 0 and say("seccomp.sock", runtime_hello(owner), [listener]))
        done.release()
        threading.Event().wait()

    for _ in range(count):
        background(bring)
        done.acquire()
    yield sum(taken)
    from_caller()
