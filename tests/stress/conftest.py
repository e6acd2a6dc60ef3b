"""The fixtures of the stress tests: a container with published ports, and its outbound and inbound directions."""

import dataclasses

import pytest

from harness.host import UNIT
from harness.net import FAR, HOST, new_port, switches
from harness.place import Place
from stress import watch


@dataclasses.dataclass
class Direction:
    client: Place
    server: Place
    address: str
    ports: list[int]


@pytest.fixture(scope="module")
def box(host):
    box = watch.publishing(host, 4)
    assert box(switches)
    return box


@pytest.fixture
def directions(box, far):
    return {"out": Direction(box, far, FAR, [new_port(), new_port()]), "in": Direction(far, box, HOST, box.ports[:2])}


@pytest.fixture(params=["out", "in"])
def direction(request, directions):
    return directions[request.param]


@pytest.fixture
def same_daemon(host):
    """For tests that a crash and a quick restart would otherwise pass."""
    host.systemctl("start", UNIT)
    pid = host.daemon_pid()
    yield pid
    assert host.daemon_pid() == pid, "the daemon did not live through the test"
