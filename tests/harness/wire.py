"""The messages between a caller and an agent: length-prefixed pickles on a plain descriptor.

Making a Python socket object of a descriptor calls getsockname, which is trapped. Plain reads and writes keep the
harness out of the daemon's way, and alive while the daemon is not.
"""

import os
import pickle
import select
import struct

LENGTH = struct.Struct("=Q")
# In a job, the channel to its caller.
CALLER = None


def send(fd, message):
    body = pickle.dumps(message, protocol=4)
    rest = memoryview(LENGTH.pack(len(body)) + body)
    while rest:
        rest = rest[os.write(fd, rest) :]


def readable(fd, seconds):
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def read_exactly(fd, size):
    data = bytearray()
    while len(data) < size:
        if not (part := os.read(fd, min(size - len(data), 1 << 20))):
            raise EOFError
        data += part
    return data


def receive(fd):
    [size] = LENGTH.unpack(read_exactly(fd, LENGTH.size))
    return pickle.loads(read_exactly(fd, size))
