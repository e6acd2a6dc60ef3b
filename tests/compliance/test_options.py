"""Socket options are carried over to the host's socket, or else keep the connection on the bridge."""

import ctypes
import socket
import struct
from socket import SOL_SOCKET

import pytest

from compliance.calls import connect, disconnect, timeval
from compliance.cases import bridged_case, case, check_path, publish, switched_case
from compliance.differences import GUARDED, LOCAL_PORT
from compliance.peers import client, talked
from harness.net import CLOSED, ECHO, FAR, FAR6, attempt, dial, listener, ping, tcp

SYSCTLS = ["--sysctl=net.ipv4.tcp_keepalive_time=123", "--sysctl=net.ipv4.ip_local_port_range=2000 2999"]
CONTAINER = ["--cap-add=NET_ADMIN,NET_RAW", *publish(8000), *SYSCTLS]
IP, IP6, TCP = socket.IPPROTO_IP, socket.IPPROTO_IPV6, socket.IPPROTO_TCP
ACCEPT_ALL = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0xFFFFFFFF))

# What everyday programs set: these must not cost the switch.
COMMON = {
    "TCP_NODELAY": (TCP, socket.TCP_NODELAY, 1),
    "TCP_CORK": (TCP, socket.TCP_CORK, 1),
    "TCP_KEEPIDLE": (TCP, socket.TCP_KEEPIDLE, 77),
    "TCP_KEEPINTVL": (TCP, socket.TCP_KEEPINTVL, 11),
    "TCP_KEEPCNT": (TCP, socket.TCP_KEEPCNT, 3),
    "TCP_SYNCNT": (TCP, socket.TCP_SYNCNT, 2),
    "TCP_USER_TIMEOUT": (TCP, socket.TCP_USER_TIMEOUT, 9000),
    "TCP_NOTSENT_LOWAT": (TCP, socket.TCP_NOTSENT_LOWAT, 16384),
    "TCP_CONGESTION": (TCP, socket.TCP_CONGESTION, b"reno".ljust(16, b"\0")),
    "SO_KEEPALIVE": (SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    "SO_REUSEADDR": (SOL_SOCKET, socket.SO_REUSEADDR, 1),
    "SO_RCVBUF": (SOL_SOCKET, socket.SO_RCVBUF, 50000),
    "SO_SNDBUF": (SOL_SOCKET, socket.SO_SNDBUF, 60000),
    "SO_LINGER": (SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 7)),
    "SO_RCVTIMEO": (SOL_SOCKET, socket.SO_RCVTIMEO, timeval(17)),
    "SO_SNDTIMEO": (SOL_SOCKET, socket.SO_SNDTIMEO, timeval(18)),
    "SO_OOBINLINE": (SOL_SOCKET, socket.SO_OOBINLINE, 1),
    "IP_TOS": (IP, socket.IP_TOS, 16),
    "IPV6_TCLASS": (IP6, socket.IPV6_TCLASS, 32),
    "IPV6_V6ONLY": (IP6, socket.IPV6_V6ONLY, 1),
}
# With these a connection may be switched or not. Python has no names for most of them.
RARE = {
    "SO_REUSEPORT": (SOL_SOCKET, socket.SO_REUSEPORT, 1),
    "SO_RCVLOWAT": (SOL_SOCKET, socket.SO_RCVLOWAT, 3),
    "SO_PRIORITY": (SOL_SOCKET, socket.SO_PRIORITY, 5),
    "SO_BROADCAST": (SOL_SOCKET, socket.SO_BROADCAST, 1),
    "SO_TIMESTAMP": (SOL_SOCKET, 29, 1),
    "SO_TIMESTAMPNS": (SOL_SOCKET, 35, 1),
    "SO_TIMESTAMPING": (SOL_SOCKET, 37, 0x18),
    "SO_PEEK_OFF": (SOL_SOCKET, 42, 0),
    "SO_MAX_PACING_RATE": (SOL_SOCKET, 47, 1000000),
    "SO_ZEROCOPY": (SOL_SOCKET, 60, 1),
    "TCP_LINGER2": (TCP, socket.TCP_LINGER2, 20),
    "TCP_THIN_LINEAR_TIMEOUTS": (TCP, 16, 1),
    "TCP_INQ": (TCP, 36, 1),
    "IP_TTL": (IP, socket.IP_TTL, 33),
    "IP_MTU_DISCOVER": (IP, 10, 0),
    "IP_RECVERR": (IP, 11, 1),
    "IP_FREEBIND": (IP, 15, 1),
    "IP_MINTTL": (IP, 21, 2),
    "IP_BIND_ADDRESS_NO_PORT": (IP, 24, 1),
    "IPV6_UNICAST_HOPS": (IP6, socket.IPV6_UNICAST_HOPS, 33),
    "IPV6_MTU_DISCOVER": (IP6, 23, 0),
    "IPV6_RECVERR": (IP6, 25, 1),
}
# These mean something only in the container's namespace, or need privilege on the host.
LOCAL = {
    "SO_MARK": (SOL_SOCKET, socket.SO_MARK, 7),
    "SO_BINDTODEVICE": (SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0\0"),
    "IP_TRANSPARENT": (IP, socket.IP_TRANSPARENT, 1),
}
OPTIONS = COMMON | RARE | LOCAL


def read(sock, name):
    level, number, value = OPTIONS[name]
    return sock.getsockopt(level, number, 4 if isinstance(value, int) else 16)


def changed(before, sock):
    return {name: (value, read(sock, name)) for name, value in before.items() if read(sock, name) != value}


def connect_with(*names):
    """Gives the options that changed, and the echo."""
    address = FAR6 if any(name.startswith("IPV6") for name in names) else FAR
    sock = tcp(address)
    for name in names:
        sock.setsockopt(*OPTIONS[name])
    before = {name: read(sock, name) for name in names}
    sock.connect((address, ECHO))
    return changed(before, sock), ping(sock)


@pytest.mark.parametrize("name", COMMON)
@switched_case(({}, "ping"))
def test_common_option(name):
    return connect_with(name)


@switched_case(({}, "ping"))
def test_all_common_options_at_once():
    return connect_with(*COMMON)


@pytest.mark.parametrize("name", RARE)
@case(({}, "ping"))
def test_rare_option(name):
    return connect_with(name)


@pytest.mark.parametrize("name", LOCAL)
@bridged_case(({}, "ping"))
def test_option_of_the_containers_own_network(name):
    return connect_with(name)


@switched_case({})
def test_options_that_were_not_set_keep_their_defaults():
    sock = tcp(FAR6)
    moving = {"SO_RCVBUF", "SO_SNDBUF", "SO_BINDTODEVICE"}
    # Linux 6.1 has no such option for TCP.
    lacking = {"SO_PEEK_OFF"} if attempt(read, sock, "SO_PEEK_OFF") != "ok" else set()
    before = {name: read(sock, name) for name in OPTIONS.keys() - moving - lacking}
    sock.connect((FAR6, ECHO))
    return changed(before, sock)


@switched_case({})
def test_options_survive_a_refusal_and_a_disconnect():
    sock = tcp(FAR6)
    for option in COMMON.values():
        sock.setsockopt(*option)
    before = {name: read(sock, name) for name in COMMON}
    results = connect(sock, FAR6, CLOSED), connect(sock, FAR6, ECHO), disconnect(sock), connect(sock, FAR6, ECHO)
    assert results == ("ECONNREFUSED", 0, 0, 0), results
    return changed(before, sock)


@switched_case((123, 123))
def test_defaults_follow_the_containers_sysctls():
    server = listener()
    with client():
        return tuple(sock.getsockopt(TCP, socket.TCP_KEEPIDLE) for sock in (dial(), check_path(server.accept()[0])))


@switched_case(LOCAL_PORT(stock=True, bypass=False))
def test_local_port_is_from_the_containers_range():
    return 2000 <= dial().getsockname()[1] <= 2999


@case(True)
def test_segment_size_limit():
    sock = tcp()
    sock.setsockopt(TCP, socket.TCP_MAXSEG, 600)
    sock.connect((FAR, ECHO))
    return talked(sock).getsockopt(TCP, socket.TCP_MAXSEG) <= 600


@case(("ok", "ping"))
def test_socket_filter_stays_attached():
    so_attach_filter, so_detach_filter, sock = 26, 27, tcp()
    sock.setsockopt(SOL_SOCKET, so_attach_filter, struct.pack("HP", 1, ctypes.addressof(ACCEPT_ALL)))
    sock.connect((FAR, ECHO))
    return attempt(sock.setsockopt, SOL_SOCKET, so_detach_filter, 0), ping(sock)


@switched_case(GUARDED(stock=(False, "ok"), bypass=(False, "EPERM")))
def test_device_of_a_connected_socket():
    sock = dial()
    return bool(read(sock, "SO_BINDTODEVICE")), attempt(sock.setsockopt, SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")


def inherited(names):
    """The options in which a published port's client differs from one that the kernel itself accepted."""
    server = listener(options=[OPTIONS[name] for name in names])
    with dial("127.0.0.1", 8000), server.accept()[0] as local:
        before = {name: read(local, name) for name in names}
    with client():
        sock = server.accept()[0]
        return changed(before, sock), sock


@case({})
def test_accepted_socket_inherits_common_options():
    differences, sock = inherited([name for name in COMMON if not name.startswith("IPV6")])
    check_path(sock)
    return differences


@pytest.mark.parametrize("name", [name for name in RARE if not name.startswith("IPV6")])
@case({})
def test_accepted_socket_inherits_rare_option(name):
    return inherited([name])[0]
