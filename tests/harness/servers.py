"""Ready-made servers. Start one with `place.serve(server, ...)`: it yields once it listens, and ends with its job."""

import contextlib
import hashlib
import signal
import socket

from harness.net import COUNT, ECHO, WEB, answer, answer_all, background, listener, mask_own_address, switched


def echo(sock):
    while data := sock.recv(65536):
        sock.sendall(data)


def count(sock):
    """After the end of the input, tell its size and digest."""
    data = sock.makefile("rb").read()
    sock.sendall(f"{len(data)} {hashlib.sha256(data).hexdigest()[:8]}".encode())


def web(sock):
    """Answer with "far", the path, and the X-Client header if there is one."""
    words = []
    for line in sock.makefile():
        if line.lower().startswith(("get ", "x-client:")):
            words.append(line.split()[1])
        elif not line.strip():
            break
    body = " ".join(["far", *words])
    sock.sendall(f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())


def handle_all(server, handler):
    def handle(sock):
        with sock, contextlib.suppress(OSError):
            handler(sock)

    while True:
        background(handle, server.accept()[0])


def default_servers():
    """What always runs on far: ECHO (TCP and UDP), COUNT and WEB."""
    for port, handler in (ECHO, echo), (COUNT, count), (WEB, web):
        background(handle_all, listener(port, "::", backlog=4096), handler)
    udp = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    udp.bind(("::", ECHO))
    yield
    while True:
        udp.sendto(*udp.recvfrom(4096))


def echoing(port, address="::"):
    server = listener(port, address)
    yield
    handle_all(server, echo)


def answering(port, text="pong", addresses=("::",)):
    """Answer each `visit` with the text."""
    for address in addresses:
        answer_all(listener(port, address), text)
    yield
    signal.pause()


def reporting(port, address="0.0.0.0"):
    """Answer each `visit` with how it arrived, such as "switched 198.18.0.2" or "unswitched container"."""
    server = listener(port, address)
    yield
    while True:
        sock, peer = server.accept()
        answer(sock, f"{'switched' if switched(sock) else 'unswitched'} {mask_own_address(peer[0])}")
