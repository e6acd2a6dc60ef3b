"""One container cannot stall another."""

from harness.net import CLOSED, FAR, switches
from stress import fuse, load, stalls, watch
from stress.load import ask


def works_both_ways(ways, count=100):
    for way in ways.values():
        with way.server.serve(load.server, way.ports), way.client.serve(load.churner, way.address, way.ports) as client:
            assert ask(client, count) == {"answered": count}


def test_beside_a_container_that_only_makes_trapped_calls(host, ways, same_daemon):
    noise = host.container().serve(load.spinner, FAR, CLOSED)
    works_both_ways(ways)
    after = ask(noise)
    assert set(after) == {"rounds"}
    assert after["rounds"] > noise.first["rounds"]


def test_beside_a_page_fault_that_never_ends(host, ways, same_daemon):
    host.root.sh("test -e /dev/fuse || mknod /dev/fuse c 10 229; chmod 666 /dev/fuse")
    before = watch.usage(host)
    stuck = host.container(*fuse.ARGUMENTS)
    assert stuck(switches)
    stuck.serve(fuse.endless_fault)
    stuck.serve(stalls.held_up_connect)
    works_both_ways(ways)
    with host.container() as newcomer:
        assert newcomer(switches)
    stuck.remove()
    assert watch.growth(host, before, descriptors=32) == {}
