"""Drives apps/calls32.c: socket calls of a 32-bit process, made directly or through socketcall."""

import os
import socket
import struct
import subprocess

from compliance.calls import libc
from harness.net import name_of
from harness.place import RUN

FRAME = struct.Struct("=7i484s")
# Name: the call's number, and its number within socketcall.
CALLS = {
    "socket": (359, 1),
    "bind": (361, 2),
    "connect": (362, 3),
    "listen": (363, 4),
    "accept": (None, 5),
    "getsockname": (367, 6),
    "getpeername": (368, 7),
    "sendto": (369, 11),
    "recvfrom": (371, 12),
    "setsockopt": (366, 14),
    "accept4": (364, 18),
}
SOCKETCALL = 102
ENTRIES = ["direct", "socketcall"]


class Process32:
    """`memory` holds what the last call left in each of its bytes arguments."""

    def __init__(self, entry, inherit=()):
        self.entry, self.memory = entry, []
        fds = [sock.fileno() for sock in inherit]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([RUN / "calls32"], stdin=pipe, stdout=pipe, bufsize=0, pass_fds=fds)
        [self.base] = struct.unpack("=i", self.process.stdout.read(4))

    def raw(self, number, args, scratch=b""):
        self.process.stdin.write(FRAME.pack(number, *args, *[0] * (6 - len(args)), scratch))
        result, *_, scratch = FRAME.unpack(self.process.stdout.read(FRAME.size))
        return name_of(-result) if result < 0 else result, scratch

    def __call__(self, name, *args):
        scratch, words, spans = b"", [], []
        for arg in args:
            words.append(self.base + len(scratch) if isinstance(arg, bytes) else arg)
            if isinstance(arg, bytes):
                spans.append(slice(len(scratch), len(scratch) + len(arg)))
                scratch += arg
        number, within = CALLS[name]
        if self.entry == "socketcall" or not number:
            number, packed = SOCKETCALL, struct.pack(f"={len(words)}i", *words)
            words, scratch = [within, self.base + len(scratch)], scratch + packed
        result, scratch = self.raw(number, words, scratch)
        self.memory = [scratch[span] for span in spans]
        return result

    def tcp(self):
        return self("socket", socket.AF_INET, socket.SOCK_STREAM, 0)

    def name(self, call, fd):
        assert self(call, fd, bytes(16), struct.pack("=i", 16)) == 0
        port, address = struct.unpack("!2xH4s8x", self.memory[0])
        return socket.inet_ntoa(address), port

    def borrow(self, fd):
        """A copy of one of its sockets."""
        pidfd_getfd = 438
        return socket.socket(fileno=libc("syscall", pidfd_getfd, os.pidfd_open(self.process.pid), fd, 0))
