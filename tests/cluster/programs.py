"""Clients and servers, for use inside a container."""

import resource
import selectors
import socket

from harness.net import answer, attempt, background, dial, listener, ping, ready, tcp
from harness.place import from_caller


def bare(address):
    return address.removeprefix("::ffff:")


def greet(sock, name):
    local = sock.getsockname()
    answer(sock, f"{name} at {bare(local[0])}:{local[1]} greets {bare(sock.getpeername()[0])}")


def greeting(name, port, address="::"):
    """Answer each `visit` with who is here, and with the addresses of the connection."""
    server = listener(port, address)
    yield
    while True:
        sock, _ = server.accept()
        if attempt(greet, sock, name) != "ok":
            sock.close()


def connecting(address, port):
    """What a blocking connect gives."""
    with tcp(address) as sock:
        return attempt(sock.connect, (address, port))


def resolve(name, family=socket.AF_INET):
    """By its full name, which Podman's resolver denies at once. It would pass a bare one on, to nobody."""
    try:
        return sorted({found[4][0] for found in socket.getaddrinfo(f"{name}.dns.podman.", None, family)})
    except socket.gaierror:
        return []


def conversation(address, port):
    """Keep a connection to an echo server, and yield whether it still carries data each time it is told to."""
    with dial(address, port) as sock:
        yield ping(sock) == "ping"
        while from_caller():
            yield ping(sock) == "ping"


def listening_on_many(ports):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    selector = selectors.DefaultSelector()
    for port in ports:
        selector.register(listener(port), selectors.EVENT_READ)
    yield
    while True:
        for key, _ in selector.select():
            answer(key.fileobj.accept()[0])


def noting_datagrams(port):
    """Send each datagram back, and when `asked`, yield the text of all so far."""
    sock, texts = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM), []
    sock.bind(("::", port))

    def serve():
        while True:
            data, sender = sock.recvfrom(1 << 16)
            texts.append(data.decode())
            sock.sendto(data, sender)

    background(serve)
    yield
    while from_caller():
        yield texts


def asked(job):
    job.send(True)
    return job.result()


def ask_datagram(address, port, text):
    """Whether it comes back."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        is_sent = attempt(sock.sendto, text.encode(), (address, port)) == "ok"
        return is_sent and ready(sock, seconds=2) and sock.recv(1 << 16) == text.encode()
