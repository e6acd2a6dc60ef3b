"""Several networks at once, and networks that come and go under a running container."""

import pytest

from harness.net import ECHO, FAR, FAR6, new_port, switches, visit
from harness.servers import answering, echoing
from harness.wait import eventually
from podman.checks import (
    CRUN,
    KEEP_ID,
    STOCK,
    SWITCHED,
    UNSWITCHED,
    await_log,
    holding,
    published,
    reason,
    state_of,
    traffic,
)


def test_two_bypass_networks_and_internal_ones(host):
    others = [host.network(), host.network("--internal"), host.network("--internal", driver="bridge")]
    box, port = published(host, *(f"--network={other}" for other in others))
    assert traffic(box, port) == SWITCHED
    database = host.container(network=others[1])
    database.serve(answering, 8000)
    assert (box(visit, database.name, 8000), reason(database)) == ("pong", "internal")
    host.podman("network", "disconnect", "fast", box.name)
    assert eventually(SWITCHED, traffic, box, port) == SWITCHED


def test_bypass_network_wins_over_a_stock_one(host):
    """Between default routes of one metric, the order in which netavark happens to add them would decide."""
    box, port = published(host, "--network=stock")
    assert traffic(box, port) == SWITCHED
    host.podman("network", "disconnect", "fast", box.name)
    assert eventually(UNSWITCHED, traffic, box, port) == UNSWITCHED
    host.podman("network", "connect", "fast", box.name)
    assert eventually(SWITCHED, traffic, box, port) == SWITCHED
    host.podman("network", "connect", host.network(driver="bridge"), box.name)
    assert eventually(SWITCHED, traffic, box, port) == SWITCHED
    assert box(switches, FAR6)


def test_stock_network_with_a_lower_metric_keeps_the_traffic(host):
    box, port = published(host, "--network=" + host.network("--opt=metric=50", driver="bridge"))
    assert traffic(box, port) == UNSWITCHED
    await_log(box, "routes do not send it through a bypass network")


def test_container_connected_while_it_runs_is_switched_after_a_restart(host):
    box, port = published(host, network="stock")
    host.podman("network", "connect", "fast", box.name)
    host.podman("network", "disconnect", "stock", box.name)
    assert traffic(box, port) == STOCK
    assert not box.exec()(switches)
    assert eventually("no-hook", reason, box) == "no-hook"
    await_log(box, "joined the network after it started")
    host.podman("restart", box.name)
    assert traffic(box.wait(), port) == SWITCHED


@pytest.mark.parametrize("option", [CRUN, KEEP_ID])
def test_reload_resets_nothing_and_disconnect_resets_all(host, far, option):
    """It is the only container, so each step also makes Podman replace its rootless namespace."""
    echo = new_port()
    box, port = published(host, f"-p{echo}:8001", option)
    box.serve(echoing, 8001)
    held = [box.serve(holding, FAR, ECHO), box.serve(holding, FAR6, ECHO), far.serve(holding, host.address, echo)]
    assert [job.first for job in held[:2]] == [True, True]
    host.podman("network", "reload", box.name)
    assert eventually(SWITCHED, traffic, box, port) == SWITCHED
    assert [state_of(job) for job in held] == ["open"] * 3
    host.podman("network", "disconnect", "fast", box.name)
    assert [eventually("reset", state_of, job) for job in held] == ["reset"] * 3
    assert (box(visit, FAR, ECHO), far(visit, host.address, echo)) == ("ENETUNREACH", "dropped")
    host.podman("network", "connect", "fast", box.name)
    assert eventually(SWITCHED, traffic, box, port) == SWITCHED


def test_joining_a_stock_network_later_resets_nothing(host, network):
    """The newcomer's default route takes over, and open connections go on by it."""
    box = host.container(network=network)
    held = box.serve(holding, FAR, ECHO)
    host.podman("network", "connect", host.network(driver="bridge"), box.name)
    assert (box(visit, FAR, ECHO), held.first, state_of(held)) == ("ping", network == "fast", "open")
