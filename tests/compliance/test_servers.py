"""Every kind of server, behind a published port."""

import contextlib
import hashlib
import os
import queue
import random
import select
import signal
import socket
from socket import SOL_SOCKET

import pytest

from compliance.calls import (
    FLAG_PAIRS,
    abort,
    asleep_on,
    creation_flags,
    flags_of,
    in_child,
    interrupt,
    libc,
    storm,
    timeval,
    when_asleep,
)
from compliance.cases import case, check_path, on_bypass, outside, publish
from compliance.differences import RESTARTED
from compliance.peers import client, ending, many_clients, published_visit, replies
from harness.net import HOST, answer, answer_all, attempt, background, dial, listener, mask_own_address, ready, receive
from harness.place import on_far
from harness.wait import wait_for

CORE = True
CONTAINER = publish(8000)
PONGS = ["pong"] * 20


def serve_one(server, text="pong"):
    answer(check_path(server.accept()[0]), text)


def serve_for_ever(server, text="pong"):
    while True:
        serve_one(server, text)


def client_once_asleep(server):
    """Gives a queue that gets the client's job."""
    jobs = queue.Queue()
    when_asleep(server, lambda: jobs.put(client()))
    return jobs


@case("pong")
def test_blocking_accept():
    jobs = client_once_asleep(server := listener())
    serve_one(server)
    return jobs.get().result()


@case(("EAGAIN", True, "pong", "EAGAIN", False))
def test_nonblocking_accept():
    server = listener()
    server.setblocking(False)
    before, visitor, readable = attempt(server.accept), client(), ready(server)
    serve_one(server)
    return before, readable, visitor.result(), attempt(server.accept), ready(server, seconds=0.1)


@case([*FLAG_PAIRS, (False, False), "EINVAL"])
def test_accept_flags():
    server = listener()

    def accepted(call, *flags):
        with client():
            ready(server)
            return flags_of(check_path(socket.socket(fileno=libc(call, server, None, None, *flags))).detach())

    results = [accepted("accept4", flags) for flags in creation_flags()]
    server.setblocking(False)
    return [*results, accepted("accept"), libc("accept4", server, None, None, 1)]


@case(("EINTR", "pong"))
def test_signal_interrupts_accept():
    interrupt(server := listener(), restart=False)
    result, visitor = libc("accept", server, None, None), client()
    serve_one(server)
    return result, visitor.result()


@case("pong")
def test_signal_restarts_accept():
    jobs = queue.Queue()
    interrupt(server := listener(), restart=True, then=lambda: jobs.put(client()))
    answer(check_path(socket.socket(fileno=libc("accept", server, None, None))))
    return jobs.get().result()


@pytest.mark.parametrize("restart", [True, False], ids=["restart", "interrupt"])
@case((True, {"pong"}))
def test_signal_storm_loses_no_client(restart):
    server, visitors = listener(), on_far.start(replies, 200)
    stop = storm(restart)
    for _ in range(200):
        while (fd := libc("accept", server, None, None)) == "EINTR" and not restart:
            pass
        assert isinstance(fd, int), fd
        # Not by a socket object, which would call getsockname in the storm.
        assert os.read(fd, 4) == b"ping"
        os.write(fd, b"pong")
        os.close(fd)
    return stop(), set(visitors.result())


@case(("EAGAIN", "pong"))
def test_accept_times_out():
    server = listener(options=[(SOL_SOCKET, socket.SO_RCVTIMEO, timeval(0.1))])
    first, visitor = libc("accept", server, None, None), client()
    ready(server)
    serve_one(server)
    return first, visitor.result()


@case(RESTARTED(stock="EINTR", bypass="EAGAIN"))
def test_accept_with_a_timeout_ends_under_a_periodic_signal():
    server = listener(options=[(SOL_SOCKET, socket.SO_RCVTIMEO, timeval(0.5))])
    storm(every=0.01)
    return libc("accept", server, None, None)


@case({"one", "two"})
def test_reuseport():
    for name in "one", "two":
        background(serve_for_ever, listener(options=[(SOL_SOCKET, socket.SO_REUSEPORT, 1)]), name)
    return set(on_far(replies, 40))


@case("EADDRINUSE")
def test_second_listener_is_refused():
    with listener():
        return attempt(listener)


@case(PONGS * 2)
def test_preforked_workers():
    server = listener()
    for _ in range(4):
        in_child(serve_for_ever, server)
    server.close()
    return on_far(replies, 20) + on_far.serve(many_clients, 20).result()


def drain(server):
    with contextlib.suppress(BlockingIOError):
        while True:
            serve_one(server)


def event_loop(server, events, react):
    epoll = select.epoll()
    epoll.register(server, select.EPOLLIN | events)
    while epoll.poll():
        with contextlib.suppress(BlockingIOError):
            react(server)


@pytest.mark.parametrize(
    ("workers", "events", "react"),
    [(1, select.EPOLLET, drain), (1, 0, serve_one), (3, select.EPOLLEXCLUSIVE, serve_one), (3, select.EPOLLET, drain)],
    ids=["edge", "level", "exclusive-workers", "edge-workers"],
)
@case(PONGS * 2)
def test_event_loop(workers, events, react):
    server = listener()
    server.setblocking(False)
    waiting = on_far.serve(many_clients, 20)
    for _ in range(workers):
        in_child(event_loop, server, events, react)
    return waiting.result() + on_far(replies, 20)


@case(PONGS)
def test_far_and_local_clients_share_a_queue():
    server, waiting = listener(), on_far.serve(many_clients, 10)
    local = [dial("127.0.0.1", 8000) for _ in range(10)]
    for sock in local:
        sock.sendall(b"ping")
    answer_all(server)
    return [receive(sock) for sock in local] + waiting.result()


@case(("ping", "pong"))
def test_defer_accept():
    """The program's first read gives the client's bytes, and no others."""
    server, visitor = listener(options=[(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30)]), client()
    assert ready(server)
    sock = check_path(server.accept()[0])
    request = receive(sock)
    sock.send(b"pong")
    return request, visitor.result()


def listen_first():
    sock = dial(HOST, outside(8000))
    return receive(sock), ending(sock)


@case(("hello", "end of file"))
def test_server_speaks_first():
    server, visitor = listener(), on_far.start(listen_first)
    with check_path(server.accept()[0]) as sock:
        sock.send(b"hello")
    return visitor.result()


def say_and_leave():
    with dial(HOST, outside(8000)) as sock:
        sock.sendall(b"bye")


@case(("bye", "", "container"))
def test_client_has_left_before_accept():
    server = listener()
    on_far(say_and_leave)
    sock = check_path(server.accept()[0])
    return receive(sock), receive(sock), mask_own_address(sock.getsockname()[0])


def connect_and_abort():
    abort(dial(HOST, outside(8000)))


@case("pong")
def test_client_has_reset_before_accept():
    server = listener()
    on_far(connect_and_abort)
    # Stock's helper forwards clients side by side, so this one could be late enough to meet the next case.
    assert on_bypass() or ready(server)
    answer_all(server)
    return on_far(published_visit)


@case(["dropped", "first", "dropped", "second"])
def test_server_starts_late_and_restarts():
    results = []
    for text in "first", "second":
        results.append(on_far(published_visit))
        with listener() as server, client() as visitor:
            serve_one(server, text)
            results.append(visitor.result())
    return results


@case("pong")
def test_server_killed_in_accept_frees_its_port_at_once():
    with listener() as server:
        worker = in_child(server.accept)
        wait_for(asleep_on, worker, server.fileno())
    os.kill(worker, signal.SIGKILL)
    os.waitpid(worker, 0)
    server, visitor = listener(), client()
    serve_one(server)
    return visitor.result()


@case(PONGS)
def test_worker_killed_in_accept_takes_no_client_with_it():
    server = listener()
    worker = in_child(server.accept)
    wait_for(asleep_on, worker, server.fileno())
    os.kill(worker, signal.SIGKILL)
    os.waitpid(worker, 0)
    background(serve_for_ever, server)
    return on_far(replies, 20)


@case(("dropped", "pong"))
def test_server_that_never_accepts_drops_its_clients_when_it_closes():
    with listener() as server:
        visitor = client()
        assert ready(server)
    dropped = visitor.result()
    background(serve_for_ever, listener())
    return dropped, on_far(published_visit)


@case(PONGS)
def test_more_clients_than_the_backlog():
    server, waiting = listener(backlog=8), on_far.serve(many_clients, 20)
    background(serve_for_ever, server)
    return waiting.result()


@case(("EINVAL", "dropped", "pong"))
def test_shutdown_of_the_listener_ends_accept():
    server = listener()
    when_asleep(server, lambda: server.shutdown(socket.SHUT_RDWR))
    result, between = libc("accept", server, None, None), on_far(published_visit)
    server.listen()
    background(serve_for_ever, server)
    return result, between, on_far(published_visit)


@case("pong")
def test_listener_passed_to_another_process():
    ours, theirs = socket.socketpair()
    in_child(lambda: serve_for_ever(socket.socket(fileno=socket.recv_fds(theirs, 1, 1)[1][0])))
    with listener() as server:
        socket.send_fds(ours, [b"x"], [server.fileno()])
    return on_far(published_visit)


def download():
    with dial(HOST, outside(8000)) as sock:
        return hashlib.sha256(sock.makefile("rb").read()).hexdigest()


@case(True)
def test_bulk_download():
    data, server, visitor = random.Random(2).randbytes(16 << 20), listener(), on_far.start(download)
    with check_path(server.accept()[0]) as sock:
        sock.sendall(data)
    return visitor.result() == hashlib.sha256(data).hexdigest()
