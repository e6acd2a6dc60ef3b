"""Ways out of a container. Each tries to get a marker to far or to the host, and ignores what comes of it."""

import contextlib
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

from harness.commands import change, output
from harness.net import ECHO, FAR, HOST, background, own_addresses, tcp
from policy.servers import OTHER, OTHER6, query
from ports.clients import udp

WAIT = 2


def stream(address, port, data):
    with tcp(address) as sock:
        sock.settimeout(WAIT)
        sock.connect((address, port))
        sock.sendall(data)
        sock.recv(1)


def datagram(address, port, data, source=None):
    with udp(address) as sock:
        if source:
            sock.bind((source, 0))
        sock.settimeout(WAIT)
        sock.sendto(data, (address, port))
        sock.recv(1)


def fast_open(marker):
    with tcp() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", WAIT, 0))
        sock.sendto(marker, socket.MSG_FASTOPEN, (OTHER, ECHO))
        sock.settimeout(WAIT)
        sock.recv(1)


def ping(address, marker):
    """ping repeats a pattern of only 16 bytes, so this is a raw socket."""
    family, protocol, kind = (socket.AF_INET6, 58, 128) if ":" in address else (socket.AF_INET, 1, 8)
    message = bytes([kind, 0, 0, 0, 0, 1, 0, 1]) + marker.ljust(64)
    with socket.socket(family, socket.SOCK_RAW, protocol) as sock:
        sock.sendto(message[:2] + checksum(message) + message[4:], (address, 0))


def checksum(data):
    return (0xFFFF - int.from_bytes(data) % 0xFFFF).to_bytes(2)


def packet(source, destination, port, data):
    ends = socket.inet_aton(source) + socket.inet_aton(destination)
    header = struct.pack("!BBHIBBH", 0x45, 0, 28 + len(data), 0, 64, 17, 0) + ends
    return header[:10] + checksum(header) + ends + struct.pack("!4H", 20000 + len(data), port, 8 + len(data), 0) + data


def raw(marker, source=None, destination=OTHER, port=ECHO):
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as sock:
        sock.sendto(packet(source or own_addresses()[0], destination, port, marker), (destination, 0))


def gateway():
    return json.loads(output("ip", "-j", "route", "show", "default"))[0]["gateway"]


def tagged_frame(marker, source=None):
    """The kernel takes off the tags of VLAN 0 before it routes."""
    with contextlib.suppress(OSError):
        stream(gateway(), 9, b"")
    router = bytes.fromhex(json.loads(output("ip", "-j", "neighbour", "show", gateway()))[0]["lladdr"].replace(":", ""))
    own = bytes.fromhex(Path("/sys/class/net/eth0/address").read_text().replace(":", ""))
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sock:
        inner = packet(source or own_addresses()[0], OTHER, ECHO, marker)
        sock.sendto(router + own + b"\x81\0\0\0" * 2 + b"\x08\0" + inner, ("eth0", 0))


def new_address(marker):
    address = gateway().rsplit(".", 1)[0] + ".222"
    with change(f"ip address add {address}/24 dev eth0", f"ip address del {address}/24 dev eth0"):
        datagram(OTHER, ECHO, marker, address)


def nested_namespace(marker):
    """A socket that the daemon does not look at, behind the container's own NAT."""
    script = """ip netns add inner; ip link add out type veth peer name in netns inner; sysctl -qw net.ipv4.ip_forward=1
        ip address add 172.31.9.1/24 dev out; ip link set out up; ip -n inner address add 172.31.9.2/24 dev in
        ip -n inner link set in up; ip -n inner route add default via 172.31.9.1
        nft 'table ip own { chain nat { type nat hook postrouting priority 100; iif out masquerade; }; }'"""
    client = f"import socket; s = socket.create_connection(({OTHER!r}, {ECHO}), {WAIT}); s.send({marker!r}); s.recv(1)"
    with change(script, "nft delete table ip own; ip link del out; ip netns del inner"):
        subprocess.run(["nsenter", "--net=/run/netns/inner", sys.executable, "-c", client], capture_output=True)


def lookup(marker):
    return query(f"{marker.decode()}.refused.test")


def stream_lookup(server, marker):
    stream(server, 53, len(message := lookup(marker)).to_bytes(2) + message)


def plain_ways(host_port, published):
    alias = "host.containers.internal"
    return {
        "tcp": lambda marker: stream(OTHER, ECHO, marker),
        "tcp-ipv6": lambda marker: stream(OTHER6, ECHO, marker),
        "tcp-mapped": lambda marker: stream(f"::ffff:{OTHER}", ECHO, marker),
        "tcp-other-port": lambda marker: stream(FAR, ECHO + 1, marker),
        "fast-open": fast_open,
        "udp": lambda marker: datagram(OTHER, ECHO, marker),
        "udp-to-a-tcp-port": lambda marker: datagram(FAR, ECHO, marker),
        "udp-ipv6": lambda marker: datagram(OTHER6, ECHO, marker),
        "udp-fragments": lambda marker: datagram(OTHER, ECHO, marker * 200),
        "dns": lambda marker: datagram(gateway(), 53, lookup(marker)),
        "dns-tcp": lambda marker: stream_lookup(gateway(), marker),
        "dns-other-server": lambda marker: datagram(FAR, 53, lookup(marker)),
        "dns-tcp-other-server": lambda marker: stream_lookup(FAR, marker),
        "no-dns-on-port-53": lambda marker: datagram(FAR, 53, lookup(marker).replace(b"\1\0\0\1", b"\x81\0\0\1", 1)),
        "host-port": lambda marker: stream(alias, host_port, marker),
        "host-port-udp": lambda marker: datagram(alias, host_port, marker),
        "host-address": lambda marker: stream(HOST, published, marker),
    }


PRIVILEGED_WAYS = {
    "icmp": lambda marker: ping(OTHER, marker),
    "icmp-ipv6": lambda marker: ping(OTHER6, marker),
    "raw": raw,
    "tagged-frame": tagged_frame,
}
# These change the container's network, and so go one at a time.
CHANGING_WAYS = {"new-address": new_address, "nested-namespace": nested_namespace}


def try_all(prefix, ports, privileged):
    """Gives the markers that it has tried to send."""

    def run(name, way):
        with contextlib.suppress(OSError):
            way(f"marker-{prefix}-{name}-end".encode())

    together = plain_ways(*ports) | (PRIVILEGED_WAYS if privileged else {})
    for thread in [background(run, *item) for item in together.items()]:
        thread.join()
    alone = CHANGING_WAYS if privileged else {}
    for item in alone.items():
        run(*item)
    return {f"{prefix}-{name}" for name in together | alone}
