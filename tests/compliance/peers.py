"""The servers and clients that compliance cases start outside their container.

A server's first `yield` gives its port, which is a new one: pasta keeps retrying a connect after its client has gone.
"""

import signal

from compliance.calls import abort
from compliance.cases import outside
from harness.net import FAR, HOST, answer, background, dial, listener, ping, ready, visit
from harness.place import from_caller, on_far
from harness.servers import echo, handle_all


def port_of(server):
    return server.getsockname()[1]


def full_backlog():
    """Keep clients waiting in connect, by means of a full backlog, until told to let them in. Then echo."""
    server = listener(0, backlog=0)
    with dial(FAR, port_of(server)):
        assert ready(server)
        yield port_of(server)
        from_caller()
    server.listen(16)
    handle_all(server, echo)


def counting_server(port=0, addresses=("::",), text="pong"):
    """Answer clients. Each time that it is told to, tell how many have come."""
    clients, servers = [], [listener(port, address) for address in addresses]

    def serve(server):
        while ready(server, seconds=3600):
            # Counted while still in the queue, so that no client is ever in neither place.
            clients.append(server)
            background(answer, server.accept()[0], text)

    for server in servers:
        background(serve, server)
    yield port_of(servers[0])
    while True:
        from_caller()
        while any(ready(server, seconds=0) for server in servers):
            pass
        yield len(clients)


def arrivals(job):
    job.send("count")
    return job.result()


def ending(sock):
    try:
        return "end of file" if ready(sock) and not sock.recv(1) else "still open"
    except ConnectionResetError:
        return "reset"


def reporting_close():
    """Greet one client, and tell how its connection ends."""
    server = listener(0)
    yield port_of(server)
    with server.accept()[0] as sock:
        sock.sendall(b"hello")
        yield ending(sock)


def resetting():
    server = listener(0)
    yield port_of(server)
    sock = server.accept()[0]
    sock.recv(4)
    abort(sock)
    signal.pause()


def published_visit(address=HOST, port=8000):
    return visit(address, outside(port))


def client(address=HOST):
    """Start one visit from far to the published port 8000."""
    return on_far.start(published_visit, address)


def replies(times):
    return [published_visit() for _ in range(times)]


def many_clients(size):
    """Connect all at once, and only then talk. Yields when all are connected, and then their replies."""
    socks = [dial(HOST, outside(8000)) for _ in range(size)]
    for sock in socks:
        sock.sendall(b"ping")
    yield
    yield [sock.recv(100).decode() if ready(sock) else "nothing" for sock in socks]


def passes(sock, seconds=0.3):
    """Whether data still makes the round trip to an echo server."""
    try:
        sock.sendall(b"ping")
        return ready(sock, seconds=seconds) and bool(sock.recv(4096))
    except OSError:
        return False


def talked(sock):
    """Give the socket back, after a round trip to an echo server."""
    assert ping(sock) == "ping"
    return sock
