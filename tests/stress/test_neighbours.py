"""One container cannot stall another."""

import os
import time

import pytest

from harness.net import CLOSED, FAR, switches
from harness.wait import wait_for
from stress import fuse, load, outages, stalls, watch
from stress.load import ask


def works_in_both_directions(directions, count=100):
    for direction in directions.values():
        with (
            direction.server.serve(load.server, direction.ports),
            direction.client.serve(load.churning_client, direction.address, direction.ports) as client,
        ):
            assert ask(client, count) == {"answered": count}


def test_beside_a_container_that_only_makes_trapped_calls(host, directions, same_daemon):
    noise = host.container().serve(load.spinner, FAR, CLOSED)
    works_in_both_directions(directions)
    after = ask(noise)
    assert set(after) == {"rounds"}
    assert after["rounds"] > noise.first["rounds"]


def container_with_fuse(host):
    host.root.sh("test -e /dev/fuse || mknod /dev/fuse c 10 229; chmod 666 /dev/fuse")
    box = host.container(*fuse.ARGUMENTS)
    assert box(switches)
    return box


def test_beside_a_page_fault_that_never_ends(host, directions, same_daemon):
    before = watch.usage(host)
    stuck = container_with_fuse(host)
    stuck.serve(fuse.endless_fault)
    stuck.serve(stalls.held_up_connect)
    works_in_both_directions(directions)
    with host.container() as newcomer:
        assert newcomer(switches)
    stuck.remove()
    assert watch.growth(host, before, descriptors=32) == {}


@pytest.mark.parametrize(
    "outage",
    [outages.kill, outages.kill_parent, outages.kill_service, outages.restart],
    ids=lambda outage: outage.__name__,
)
def test_a_new_daemon_starts_beside_one_that_a_page_fault_keeps_from_ending(host, directions, outage):
    stuck = container_with_fuse(host)
    fault, old, since = stuck.serve(fuse.endless_fault), host.daemon_pid(), time.time()
    outage(host)
    works_in_both_directions(directions, count=10)
    watch.await_bus(host)
    assert host.root(os.path.exists, f"/proc/{old}"), "the fault did not hold the old daemon"
    said = watch.log(host, since)
    assert f"(pid {old}), whose thread for {stuck.inspect()['Id'][:12]} waits" in said
    assert "timed out" not in said
    fault.close()
    wait_for(lambda: not host.root(os.path.exists, f"/proc/{old}"))
    assert stuck(switches)
