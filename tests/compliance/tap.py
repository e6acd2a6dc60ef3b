"""Watches a container's interface from outside, to tell whether an unmodified program's connections used the bridge."""

import contextlib
import os
import socket

from harness.net import FAR, FAR6
from harness.place import from_caller

ETH_P_ALL, SYN, ACK = 3, 0x02, 0x10


def opens_connection_to_far(packet):
    if packet[0] >> 4 == 4:
        protocol, to, segment = packet[9], packet[16:20], packet[(packet[0] & 15) * 4 :]
    else:
        protocol, to, segment = packet[6], packet[24:40], packet[40:]
    far = socket.inet_aton(FAR), socket.inet_pton(socket.AF_INET6, FAR6)
    return protocol == socket.IPPROTO_TCP and to in far and segment[13] & (SYN | ACK) == SYN


def tap(pid):
    """Capture until told to stop, then tell how many connections to far began on the interface."""
    os.setns(os.pidfd_open(pid), os.CLONE_NEWNET)
    capture = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    capture.bind(("eth0", ETH_P_ALL))
    yield
    from_caller()
    count = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            packet, (_, protocol, *_) = capture.recvfrom(128)
            count += protocol in (0x0800, 0x86DD) and opens_connection_to_far(packet)
    yield count
