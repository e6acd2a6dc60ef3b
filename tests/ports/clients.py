"""Clients and servers for UDP, and for clients with a chosen address."""

import ipaddress
import socket

from harness.net import attempt, mask_own_address, ping, tcp
from harness.scope import defer
from harness.wait import TIMEOUT

STAND_INS = [ipaddress.ip_network(text) for text in ("240.0.0.0/4", "100::/64")]


def is_stand_in(address):
    return any(ipaddress.ip_address(address) in network for network in STAND_INS)


def udp(address):
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def udp_reporting(port, address="::"):
    """Answers "who" with the client's address, and echoes all else."""
    sock = udp(address)
    sock.bind((address, port))
    yield
    while True:
        data, peer = sock.recvfrom(65536)
        sock.sendto(mask_own_address(peer[0].removeprefix("::ffff:")).encode() if data == b"who" else data, peer)


def exchange(address, port, data, seconds=TIMEOUT):
    """The socket is connected, so only a reply from `address` counts."""
    with udp(address) as sock:
        sock.settimeout(seconds)
        sock.connect((address, port))
        sock.send(data)
        try:
            return sock.recv(65536)
        except (TimeoutError, ConnectionRefusedError):
            return b"nothing"


def ask(address, port, seconds=TIMEOUT):
    return exchange(address, port, b"who", seconds).decode()


def visit_from(source, address, port, seconds=TIMEOUT):
    with tcp(address) as sock:
        sock.bind((source, 0))
        sock.settimeout(seconds)
        if (result := attempt(sock.connect, (address, port))) != "ok":
            return result
        try:
            return ping(sock, seconds) or "dropped"
        except ConnectionError:
            return "dropped"


def add_address(place, address):
    """Until the test ends. With no prefix length, far's own connections do not pick it."""
    flags = ["nodad", "preferred_lft", "0"] if ":" in address else []
    place.run("ip", "address", "add", address, "dev", "eth0", *flags)
    defer(place.run, "ip", "address", "del", address, "dev", "eth0")
    return address
