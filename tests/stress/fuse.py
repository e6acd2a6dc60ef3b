"""Memory whose page fault never ends: a mapped file of a FUSE server that answers everything but a read."""

import errno
import mmap
import os
import signal
import stat
import struct
import tempfile
from ctypes import c_long, c_size_t, c_void_p, get_errno

from harness import net
from harness.place import from_caller
from stress.storm import libc

ARGUMENTS = ["--device=/dev/fuse", "--cap-add=SYS_ADMIN"]
GETATTR, OPEN, READ, INIT = 3, 14, 15, 26
ANSWERS = {
    # Protocol 7.31, and writes of one page.
    INIT: struct.pack("=4I2HI40x", 7, 31, 0, 0, 0, 0, 4096),
    # Valid for an hour: inode 1, a regular file of one page.
    GETATTR: struct.pack("=Q8x6Q10I", 3600, 1, 4096, 8, 0, 0, 0, 0, 0, 0, stat.S_IFREG | 0o444, 1, 0, 0, 0, 0, 0),
    OPEN: bytes(16),
}


def serve(device, asked):
    while True:
        _, operation, request = struct.unpack_from("=IIQ", os.read(device, 1 << 17))
        if operation == READ:
            os.write(asked, b"!")
            signal.pause()
        body, error = (ANSWERS[operation], 0) if operation in ANSWERS else (b"", -errno.ENOSYS)
        os.write(device, struct.pack("=IiQ", 16 + len(body), error, request) + body)


def endless_fault():
    """Calls `connect` with an address in that memory, and yields once the daemon is waiting for the page."""
    device, (reader, writer), path = os.open("/dev/fuse", os.O_RDWR), os.pipe(), tempfile.mkstemp()[1]
    options = f"fd={device},rootmode={stat.S_IFREG:o},user_id=0,group_id=0,allow_other"
    assert libc.mount(b"stall", path.encode(), b"fuse", 0, options.encode()) == 0, os.strerror(get_errno())
    # Only the server holds the device, so its end releases all who wait.
    if not os.fork():
        serve(device, writer)
    os.close(device)
    libc.mmap.restype = c_void_p
    with open(path, "rb") as file:
        page = libc.mmap(None, c_size_t(4096), mmap.PROT_READ, mmap.MAP_PRIVATE, file.fileno(), c_long(0))
    sock = net.tcp()
    net.background(libc.connect, sock.fileno(), c_void_p(page), 16)
    assert net.ready(reader, seconds=30), "nobody has touched the page"
    yield
    from_caller()
