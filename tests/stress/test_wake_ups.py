"""A busy listener's next wake-up connection is opened ahead of its client. The server must never get it."""

import select
import time

from harness.net import FAR, HOST, answer, listener, ready, visit
from harness.place import from_caller
from harness.wait import wait_for
from stress import outages, watch


def counting_strangers(port):
    """An event loop that answers with how many of its clients were not from far."""
    server, strangers = listener(port), 0
    server.setblocking(False)
    yield
    while ready(server, select.POLLIN):
        try:
            sock, peer = server.accept()
        except BlockingIOError:
            continue
        strangers += peer[0] != FAR
        answer(sock, str(strangers))


def steady_visits(port):
    while True:
        yield
        end = time.monotonic() + from_caller()
        while time.monotonic() < end:
            assert visit(HOST, port) == "0"


def half_open(box):
    return box.out("ss", "--no-header", "--tcp", "state", "syn-recv")


def test_one_that_the_kernel_completes_for_a_stalled_daemon_is_discarded(host, far):
    box = watch.publishing(host, 1)
    box.serve(counting_strangers, port := box.ports[0])
    visitor = far.serve(steady_visits, port)
    visitor.send(3)
    for _ in range(5):
        with outages.frozen(host):
            # The kernel sends the last ACK after 200 ms.
            time.sleep(0.3)
        time.sleep(0.1)
    visitor.result()
    assert far(visit, HOST, port) == "0"
    wait_for(lambda: not half_open(box))


def test_a_busy_listener_has_one_and_is_replaced_without_a_loss(host, far):
    box = watch.publishing(host, 1)
    visitor = far.serve(steady_visits, port := box.ports[0])

    def is_seen_under_load():
        visitor.send(0.3)
        seen = half_open(box)
        visitor.result()
        return seen

    for _ in range(2):
        with box.serve(counting_strangers, port):
            wait_for(is_seen_under_load)
