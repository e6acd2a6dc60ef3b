"""A 32-bit process, whose calls have other numbers, or all come through socketcall."""

import socket
import struct
from socket import SOL_SOCKET

import pytest

from compliance.calls import sockaddr
from compliance.cases import case, check_path, publish, switched_case
from compliance.differences import CLIENT_ADDRESS, SOCKETCALL_NUMBER
from compliance.peers import client
from compliance.process32 import ENTRIES, SOCKETCALL, Process32
from harness.net import ECHO, FAR, answer, mask_own_address

# With this capability the default profile allows pidfd_getfd, by which the cases look at the process's sockets.
CONTAINER = ["--cap-add=SYS_PTRACE", *publish(8000)]
CORE = True
pytestmark = [pytest.mark.usefixtures("c_programs"), pytest.mark.parametrize("entry", ENTRIES)]


@switched_case((0, "container", (FAR, ECHO), 4, 4, b"ping"))
def test_client(entry):
    process = Process32(entry)
    fd = process.tcp()
    connected = process("connect", fd, sockaddr(FAR, ECHO), 16)
    names = mask_own_address(process.name("getsockname", fd)[0]), process.name("getpeername", fd)
    sent, received = process("sendto", fd, b"ping", 4, 0, 0, 0), process("recvfrom", fd, bytes(4), 4, 0, 0, 0)
    return connected, *names, sent, received, process.memory[0]


@pytest.mark.parametrize("call", ["accept", "accept4"])
@case(CLIENT_ADDRESS(stock=("container", "container", 8000, "pong"), bypass=(FAR, "container", 8000, "pong")))
def test_server(entry, call):
    process = Process32(entry)
    fd = process.tcp()
    process.borrow(fd).setsockopt(SOL_SOCKET, socket.SO_REUSEADDR, 1)
    assert (process("bind", fd, sockaddr("0.0.0.0", 8000), 16), process("listen", fd, 5)) == (0, 0)
    visitor = client()
    # The word after accept's three arguments is not its business, and would be bad flags.
    accepted = process(call, fd, bytes(16), struct.pack("=i", 16), 0 if call == "accept4" else 1)
    peer = socket.inet_ntoa(process.memory[0][4:8])
    address, port = process.name("getsockname", accepted)
    answer(check_path(process.borrow(accepted)))
    return mask_own_address(peer), mask_own_address(address), port, visitor.result()


@case(["EFAULT", "EINVAL", "EBADF", "EFAULT"])
def test_bad_arguments(entry):
    process, address = Process32(entry), sockaddr(FAR, ECHO)
    fd = process.tcp()
    results = [process("connect", *args) for args in [(fd, 8, 16), (fd, address, -1), (-1, address, 16)]]
    return [*results, process.raw(SOCKETCALL, [3, 8])[0]]


@case(SOCKETCALL_NUMBER(stock="EINVAL", bypass="ENOSYS"))
def test_unknown_socketcall(entry):
    return Process32(entry).raw(SOCKETCALL, [99, 8])[0]
