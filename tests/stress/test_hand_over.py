"""Races at the end of a hand-over. The tests pause the daemon there by taking its core with real-time priority."""

import contextlib
import itertools
import os
import select
import signal
import time
from pathlib import Path

import pytest

from harness.net import HOST, answer, background, dial, listener, ping, ready, visit
from harness.place import from_caller
from harness.scope import defer
from harness.wait import TIMEOUT
from stress import outages, watch
from stress.load import ask

NAME = "serial-server"
ACCEPT4 = "288"


def confine(pid, cores):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def take_core(pid, core):
    """The daemon runs there only while this process sleeps."""
    os.sched_setaffinity(pid, {core})
    os.sched_setscheduler(pid, os.SCHED_FIFO, os.sched_param(1))


@pytest.fixture
def core(host, box):
    """The one to which the daemon is confined."""
    cores, pid = os.sched_getaffinity(0), host.daemon_pid()
    defer(lambda: host.root(confine, host.daemon_pid(), cores))
    host.root(confine, pid, {min(cores)})
    return min(cores)


def closing_at_once(port, handled):
    """Gives whether epoll reports a client's socket after its `close`."""
    for number in handled:
        signal.signal(number, lambda *_: None)
    server, poller = listener(port), select.epoll()
    yield
    assert ready(server)
    fd, _ = server._accept()
    poller.register(fd, select.EPOLLOUT)
    os.close(fd)
    yield bool(poller.poll(0))


@pytest.mark.parametrize(
    ("handled", "late"),
    [([], False), ([signal.SIGTERM], False), ([signal.SIGCHLD], True)],
    ids=["none", "term", "child"],
)
def test_a_close_takes_effect_at_once_unless_signals_are_expected(host, far, core, handled, late):
    box = watch.publishing(host, 1)
    host.root(confine, host.daemon_pid(), {core})
    host.root(take_core, box.inspect()["State"]["Pid"], core)

    def is_late():
        with box.serve(closing_at_once, box.ports[0], handled) as server, far.start(visit, HOST, box.ports[0]):
            return server.result()

    assert any(is_late() for _ in range(5)) == late


def serial_server(port):
    """Gives the descriptor that each client gets. When asked, gives all that its clients have had."""
    Path("/proc/self/comm").write_text(NAME)
    server, poller, seen = listener(port), select.epoll(), set()
    poller.register(server, select.EPOLLIN)
    os.close(free := os.dup(0))

    def serve():
        while poller.poll():
            sock, _ = server.accept()
            seen.add(sock.fileno())
            answer(sock)

    yield free, background(serve).native_id
    from_caller()
    yield seen


def one_after_another(port):
    """When asked, makes a few more visits, and gives all the different replies."""
    replies, last = [], [None]

    def visit_all():
        for _ in itertools.takewhile(lambda _: last[0] is None or len(replies) < last[0], range(100_000)):
            try:
                with dial(HOST, port) as sock:
                    replies.append(ping(sock))
            except OSError as error:
                replies.append(repr(error))

    thread = background(visit_all)
    yield
    from_caller()
    last[0] = len(replies) + 5
    thread.join()
    yield set(replies)


def serving_thread(inner_id):
    for status in Path("/proc").glob("[0-9]*/task/*/status"):
        with contextlib.suppress(OSError):
            fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
            if fields["Name"].strip() == NAME and int(fields["NSpid"].split()[-1]) == inner_id:
                return status.parent
    raise LookupError("the server does not run")


def stop_the_server(thread, _):
    os.kill(int(thread.name), signal.SIGSTOP)
    deadline = time.monotonic() + TIMEOUT
    while "(stopped)" not in (thread / "status").read_text():
        assert time.monotonic() < deadline
    os.kill(int(thread.name), signal.SIGCONT)


def kill_the_daemon(_, daemon):
    os.kill(daemon, signal.SIGKILL)


def interrupt_between_the_steps(interruption, daemon, core, fd, inner_id):
    """Lets the daemon run for moments, until the server has a client's socket and still waits in `accept`."""
    thread, others = serving_thread(inner_id), os.sched_getaffinity(0) - {core}
    confine(thread.parent.parent.name, others)
    take_core(0, core)
    deadline = time.monotonic() + TIMEOUT

    def call():
        return (thread / "syscall").read_text().split()[0]

    # The daemon stands still meanwhile, so a socket that is there before and after a look at the call is that call's.
    while not (os.path.lexists(f"{thread}/fd/{fd}") and call() == ACCEPT4 and os.path.lexists(f"{thread}/fd/{fd}")):
        assert time.monotonic() < deadline, "the server was never seen between the steps"
        time.sleep(0.00005)
    interruption(thread, daemon)


@pytest.mark.parametrize("interruption", [stop_the_server, kill_the_daemon])
def test_no_client_is_lost_between_the_two_steps(host, box, far, core, interruption):
    watch.await_ports(box)
    server = box.serve(serial_server, box.ports[0])
    client = far.serve(one_after_another, box.ports[0])
    with outages.replacing(host) if interruption is kill_the_daemon else contextlib.nullcontext():
        host.root(interrupt_between_the_steps, interruption, host.daemon_pid(), core, *server.first)
    assert (ask(client), ask(server)) == ({"pong"}, {server.first[0]})
