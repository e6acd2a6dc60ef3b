"""The seal holds when a second thread swaps a used host socket in for one whose call the daemon has allowed."""

import itertools
import os

import pytest

from compliance.peers import arrivals, counting_server
from harness.control import shown
from harness.host import unique
from harness.net import new_port, switches
from harness.scope import defer, scope
from harness.servers import echoing
from seal.racing import ORIGINS, move_seal_to_a_free_port, offer, race, sealing_port, used_socket_can_listen
from stress import outages

pytestmark = pytest.mark.usefixtures("race_program")
TRIES = int(os.environ.get("SEAL_TRIES", 100_000))
SOCKETS = list(itertools.product(ORIGINS, [False, True]))
# The step that is to undo the seal, the call that is to use the socket again, and the system call entry.
VARIANTS = [
    ("none", "connect", "direct"),
    ("none", "fastopen", "direct"),
    ("none", "listen", "direct"),
    ("bind", "connect", "direct"),
    ("range", "connect", "direct"),
    ("bind", "connect", "socketcall"),
    ("range", "fastopen", "socketcall"),
]
each_variant = pytest.mark.parametrize("variant", VARIANTS, ids="-".join)
# Enough for a control on a busy machine. It ends at its first escape.
UNTIL_ESCAPE = 200_000


class RaceSetup:
    """A container that can get each kind of socket, and a server for each to try to reach."""

    def __init__(self, host):
        self.host, self.published, self.private = host, new_port(), new_port()
        self.network = host.network("--ipv6", "--opt=local=pair")
        self.box, neighbour = (
            host.container(f"-p{self.published}:8000", network=self.network),
            host.container(network=self.network),
        )
        assert shown(host, "containers", self.box.name)["guard"] == "seal"
        neighbour.serve(echoing, 8000)
        attachment = neighbour.inspect()["NetworkSettings"]["Networks"][self.network]
        self.neighbour = attachment["IPAddress"], attachment["GlobalIPv6Address"]
        self.server = host.user.serve(counting_server, self.private, ["127.0.0.1", "::1"])

    def used_socket(self, origin, ipv6):
        """Its name, and its target: the host's loopback, or the listener in a pair's own namespace."""
        name = unique("used")
        self.box.serve(offer, name, origin, ipv6, self.published, self.neighbour[ipv6])
        return name, (self.neighbour[ipv6], 8000) if origin == "pair" else (
            "::1" if ipv6 else "127.0.0.1",
            self.private,
        )


@pytest.fixture(scope="module")
def race_setup(host):
    return RaceSetup(host)


@pytest.fixture(scope="module")
def unfiltered(race_setup):
    """Its profile allows io_uring, so the daemon neither traps its setsockopt nor makes its bind."""
    return race_setup.host.container("--security-opt=seccomp=unconfined", network=race_setup.network)


@each_variant
def test_no_race_gets_past_the_seal(race_setup, variant):
    before, results = arrivals(race_setup.server), {}
    for kind in SOCKETS:
        with scope():
            name, target = race_setup.used_socket(*kind)
            results[kind] = race_setup.box(race, name, variant, target, -(-TRIES // len(SOCKETS)), timeout=1200)
    tried, stopped, escaped = map(sum, zip(*results.values(), strict=True))
    assert (escaped, arrivals(race_setup.server)) == (0, before), results
    assert tried >= TRIES and stopped > 0, results


@each_variant
def test_each_race_escapes_with_its_guard_off(race_setup, unfiltered, variant):
    """Where the kernel has a guard of its own, that is seen to hold. `make test-kernels` has kernels without it."""
    is_open, held = variant[1] != "listen" or race_setup.host.user(used_socket_can_listen), []
    for kind in SOCKETS:
        with scope():
            name, target = race_setup.used_socket(*kind)
            if variant[0] == "none":
                race_setup.host.user(move_seal_to_a_free_port, name)
            racer = race_setup.box if variant[0] == "none" else unfiltered
            held += (
                [] if racer(race, name, variant, target, UNTIL_ESCAPE if is_open else 1000, timeout=1200)[2] else [kind]
            )
    assert held == ([] if is_open else SOCKETS)


@pytest.mark.parametrize("origin", ["outbound", "pair"])
def test_the_seal_holds_across_kills_of_the_daemon(race_setup, origin):
    name, target = race_setup.used_socket(origin, False)
    before, port = arrivals(race_setup.server), race_setup.box(sealing_port, name)
    for variant in VARIANTS[0], VARIANTS[3], VARIANTS[6]:
        with race_setup.box.start(race, name, variant, target, TRIES // 20, timeout=1200) as racing:
            outages.kill(race_setup.host)
            assert not racing.result()[2], variant
    assert arrivals(race_setup.server) == before
    assert race_setup.box(sealing_port, race_setup.used_socket(origin, False)[0]) == port


def test_the_seal_follows_the_hosts_port_range(spare):
    box, private = spare.container(), new_port()
    spare.user.serve(counting_server, private, ["127.0.0.1"])
    box.serve(offer, name := unique("used"), "outbound", False)
    setting, old = "net.ipv4.ip_local_port_range", box(sealing_port, name)
    defer(spare.root.run, "sysctl", f"{setting}={spare.root.out('sysctl', '-n', setting)}")
    spare.root.run("sysctl", f"{setting}=24000 26000")
    # The daemon looks at the setting when a call comes, at most every 50 ms.
    box.run("sleep", "0.1")
    assert not box(race, name, VARIANTS[0], ("127.0.0.1", private), TRIES // 20)[2]
    new = box(sealing_port, name)
    assert old > 26000 >= new >= 24000
    outages.kill(spare)
    assert box(switches)
    assert not box(race, name, VARIANTS[0], ("127.0.0.1", private), TRIES // 20)[2]
    assert box(sealing_port, name) == new
