"""Clients that move known numbers of bytes."""

import socket
import struct

from harness.net import ECHO, FAR, dial, listener
from harness.place import from_caller
from harness.servers import echo


def exchange(sock, size):
    sock.sendall(bytes(size))
    assert len(sock.recv(size, socket.MSG_WAITALL)) == size


def exchanges(count, size, address=FAR, port=ECHO, reset=False):
    for _ in range(count):
        with dial(address, port) as sock:
            exchange(sock, size)
            if reset:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def holding(count, size):
    """Open connections and use each. When told, use each again and close it."""
    socks = [dial() for _ in range(count)]
    for step in from_caller, None:
        for sock in socks:
            exchange(sock, size)
        if step:
            yield
            step()
    for sock in socks:
        sock.close()
    yield


def echoing_in_turn(port):
    server = listener(port)
    yield
    while True:
        with server.accept()[0] as sock:
            echo(sock)
