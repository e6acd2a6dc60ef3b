"""Pods and `--network container:`, where several containers have one network."""

import pytest

from harness.net import new_port, switches, visit
from harness.servers import answering
from podman.checks import (
    CRUN,
    KEEP_ID,
    RUNC,
    SWITCHED,
    UNSWITCHED,
    await_log,
    pod,
    published,
    reason,
    slim_container,
    traffic,
)


@pytest.mark.parametrize("runtime, userns", [(RUNC, "--userns=host"), (CRUN, KEEP_ID)])
def test_pod(host, runtime, userns):
    port = new_port()
    name = pod(host, runtime, userns, f"-p{port}:8000")
    server, client = (slim_container(host, runtime, f"--pod={name}") for _ in range(2))
    assert traffic(server, port) == SWITCHED
    server.serve(answering, 8001)
    assert (client(switches), client(visit, "127.0.0.1", 8001)) == (True, "pong")
    host.podman("pod", "restart", name)
    assert traffic(client.wait(), port) == SWITCHED


def test_pod_whose_server_has_opted_out(host):
    first, second = new_port(), new_port()
    joining = "--pod=" + pod(host, f"-p{first}:8000", f"-p{second}:8001")
    plain = host.container(joining, "--annotation=io.bypassd.mode=off", network=None)
    fast = host.container(joining, network=None)
    assert traffic(plain, first) == UNSWITCHED
    assert traffic(fast, second, 8001) == SWITCHED
    # The same port again, served by each in turn.
    assert traffic(fast, first) == SWITCHED
    assert traffic(plain, first) == UNSWITCHED
    assert (reason(plain), reason(fast)) == ("opted-out", None)
    await_log(plain, "io.bypassd.mode=off")


def test_joining_another_containers_network(host):
    owner, port = published(host)
    for options in [RUNC], [KEEP_ID]:
        with host.container(*options, network=f"container:{owner.name}") as member:
            assert traffic(member, port) == SWITCHED, options
    assert traffic(owner, port) == SWITCHED
