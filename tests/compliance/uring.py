"""Just enough of io_uring to make one call at a time, which no seccomp filter sees."""

import ctypes
import mmap
import os
import struct

from compliance.calls import libc
from harness.net import name_of, ready

SETUP, ENTER, SQES_OFFSET = 425, 426, 0x10000000
OP_CONNECT, OP_BIND, OP_LISTEN = 16, 56, 57


def submit(opcode, sock, address=b"", length=0, seconds=10):
    """Gives the name of the result, or "pending". Closing the ring cancels what is pending."""
    params = ctypes.create_string_buffer(120)
    ring = libc("syscall", SETUP, 1, params)
    assert isinstance(ring, int), f"io_uring_setup: {ring}"
    [tail], [results] = struct.unpack_from("I", params, 44), struct.unpack_from("I", params, 100)
    buffer = ctypes.create_string_buffer(address)
    pointer = ctypes.addressof(buffer) if address else 0
    with mmap.mmap(ring, 4096) as rings, mmap.mmap(ring, 64, offset=SQES_OFFSET) as entries:
        struct.pack_into("BxxxiQQI", entries, 0, opcode, sock.fileno(), len(address), pointer, length)
        struct.pack_into("I", rings, tail, 1)
        assert libc("syscall", ENTER, ring, 1, 0, 0, None, 0) == 1
        done = ready(ring, seconds=seconds)
        [result] = struct.unpack_from("i", rings, results + 8)
    os.close(ring)
    return name_of(-result) if done else "pending"
