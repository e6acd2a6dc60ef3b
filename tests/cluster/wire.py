"""Capturing and dropping the packets of a throwaway host, as its root."""

import contextlib
import dataclasses
import ipaddress
import socket
import struct

from harness.host import unique
from harness.place import from_caller

ETH_P_ALL, IPV4, IPV6 = 3, 0x0800, 0x86DD
SO_RCVBUFFORCE, SYN = 33, 2


@dataclasses.dataclass
class Packet:
    to: ipaddress.IPv4Address | ipaddress.IPv6Address
    protocol: int
    body: bytes

    @property
    def source_port(self):
        return struct.unpack_from("!H", self.body)[0]

    @property
    def first_byte(self):
        """The sequence number of a TCP segment's data, which in a SYN comes after the flag's own."""
        return (struct.unpack_from("!I", self.body, 4)[0] + bool(self.body[13] & SYN)) % 2**32

    def payload_for(self, port):
        """Its data, if it is a TCP segment for the port."""
        is_wanted = self.protocol == socket.IPPROTO_TCP and struct.unpack_from("!H", self.body, 2) == (port,)
        return self.body[(self.body[12] >> 4) * 4 :] if is_wanted else b""

    def datagram_for(self, port):
        """Its data, if it is a UDP datagram for the port."""
        is_wanted = self.protocol == socket.IPPROTO_UDP and struct.unpack_from("!H", self.body, 2) == (port,)
        return self.body[8:] if is_wanted else b""


def parse(data):
    if data[0] >> 4 == 4:
        return Packet(ipaddress.ip_address(data[16:20]), data[9], data[(data[0] & 15) * 4 :])
    return Packet(ipaddress.ip_address(data[24:40]), data[6], data[40:])


def capturing():
    """Capture until told to stop, then yield the IP packets that have left the host."""
    capture = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    capture.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20)
    capture.bind(("eth0", ETH_P_ALL))
    yield
    from_caller()
    packets = []
    with contextlib.suppress(BlockingIOError):
        while True:
            data, (_, protocol, kind, *_) = capture.recvfrom(2048)
            if protocol in (IPV4, IPV6) and kind == socket.PACKET_OUTGOING:
                packets.append(parse(data))
    yield packets


@contextlib.contextmanager
def capture(host):
    """Gives a list, which at the end holds what the host has sent."""
    packets = []
    with host.root.serve(capturing) as job:
        yield packets
        job.send(True)
        packets += job.result()


@contextlib.contextmanager
def rules(place, *chains):
    """A table of nftables chains, each given as (type, hook, rule)."""
    table = unique("test")
    body = (f"chain {hook} {{ type {kind} hook {hook} priority 0; {rule}; }};" for kind, hook, rule in chains)
    place.run("nft", f"table inet {table} {{ {' '.join(body)} }}")
    try:
        yield
    finally:
        place.run("nft", "delete", "table", "inet", table)


def partition(host, *addresses):
    """Nothing from these addresses reaches the host, and the reverse. Neither side gets an error."""
    others = f"{{ {', '.join(addresses)} }}"
    return rules(
        host.root, ("filter", "input", f"ip saddr {others} drop"), ("filter", "output", f"ip daddr {others} drop")
    )
