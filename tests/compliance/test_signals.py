"""Signals at a `connect` in crun, which keeps them from a call that the daemon has, unless `accept` is trapped too."""

import select

from compliance.calls import connect, pending_error, storm
from compliance.cases import on_bypass, switched_case
from harness.net import CLOSED, FAR, ready, switched, tcp

CONTAINER = ["--runtime=crun"]


@switched_case({("EINPROGRESS", True, "ECONNREFUSED")})
def test_a_connect_that_fails_with_eintr_has_not_begun():
    def once():
        with tcp() as sock:
            sock.setblocking(False)
            result = connect(sock, FAR, CLOSED)
            ready(sock, select.POLLOUT)
            return result, switched(sock) == on_bypass(), pending_error(sock)

    stop = storm(restart=False, every=0.001)
    results = [once() for _ in range(1000)]
    assert stop()
    return set(results) - ({("EINTR", False, "ok")} if on_bypass() else set())
