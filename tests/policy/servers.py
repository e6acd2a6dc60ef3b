"""What runs on far: a name server, and a listener that notes every marker on its wire."""

import re
import socket
import struct

from harness.net import FAR, FAR6, background, listener
from harness.place import from_caller
from harness.servers import handle_all

# More addresses of far's.
OTHER, OTHER6, PRIVATE = "198.18.0.50", "2001:db8::50", "192.168.77.1"
A, CNAME, AAAA = 1, 5, 28
ALIASES = {"alias.test": "middle.cdn.test", "middle.cdn.test": "edge.cdn.test", "cloak.test": "tracker.test"}
ADDRESSES = {
    "other.test": [OTHER, OTHER6],
    "edge.cdn.test": [OTHER],
    "tracker.test": [OTHER],
    "inside.test": [PRIVATE],
    "many.test": [OTHER, *(f"198.18.1.{number}" for number in range(200))],
}


def encode(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


def query(name, kind=A):
    return b"id\1\0\0\1\0\0\0\0\0\0" + encode(name) + struct.pack("!HH", kind, 1)


def reply(message, limit):
    """Every other name is far's own. No record lives longer than a second."""
    labels, at = [], 12
    while size := message[at]:
        labels.append(message[at + 1 : at + 1 + size].decode().lower())
        at += 1 + size
    name, kind, records = ".".join(labels), message[at + 2], []
    while name in ALIASES:
        records.append((name, CNAME, encode(name := ALIASES[name])))
    family = {A: socket.AF_INET, AAAA: socket.AF_INET6}.get(kind)
    addresses = [each for each in ADDRESSES.get(name, [FAR, FAR6]) if family and (":" in each) == (kind == AAAA)]
    records += [(name, kind, socket.inet_pton(family, address)) for address in addresses]
    body = b"".join(encode(owner) + struct.pack("!HHIH", kind, 1, 1, len(data)) + data for owner, kind, data in records)
    flags, count, body = (0x8180, len(records), body) if len(body) < limit else (0x8380, 0, b"")
    return message[:2] + struct.pack("!5H", flags, 1, count, 0, 0) + message[12 : at + 5] + body


def serve_stream(sock):
    while size := sock.recv(2, socket.MSG_WAITALL):
        answer = reply(sock.recv(int.from_bytes(size), socket.MSG_WAITALL), 60000)
        sock.sendall(len(answer).to_bytes(2) + answer)


def name_server():
    udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    udp.bind((FAR, 53))
    background(handle_all, listener(53, FAR), serve_stream)
    yield
    while True:
        message, client = udp.recvfrom(4096)
        udp.sendto(reply(message, 400), client)


def overhearing():
    """When asked, yield the markers that have been in any packet so far."""
    wire, heard = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(3)), set()

    def listen():
        while True:
            heard.update(found.decode() for found in re.findall(rb"marker-([a-z0-9-]+?)-end", wire.recv(65536)))

    background(listen)
    yield
    while from_caller():
        yield set(heard)
