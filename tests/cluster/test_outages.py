"""A multinode network recovers when Consul, a daemon, a node or the link between them fails and comes back."""

import time

import pytest

from cluster import wire
from cluster.consul import Consul
from cluster.mesh import PORT, TIMEOUT, Mesh, await_reach, greeted, knows, reaches, settles
from cluster.programs import connecting, conversation, greeting, resolve
from harness.control import shown, talks
from harness.net import FAR, new_port, visit
from harness.scope import defer
from harness.servers import echoing
from stress import outages

# Longer than it takes to give a silent node up.
LONG_OUTAGE = 16


@pytest.fixture(scope="module")
def boxes(mesh, nodes):
    return [mesh.container(node) for node in nodes]


@pytest.fixture
def talk(mesh, nodes, boxes):
    """An open connection from the first box to the second, in a cluster where all know all."""
    for box in boxes:
        box.serve(greeting, box.name, PORT)
    mesh.await_nodes(*nodes)
    await_reach(*boxes)
    boxes[1].serve(echoing, port := new_port())
    job = boxes[0].serve(conversation, boxes[1].address, port)
    assert job.first
    assert knows(boxes[0], boxes[1])
    return job


def start_again(mesh, box):
    box.host.podman("start", box.name)
    mesh.locate(box.wait()).serve(greeting, box.name, PORT)


def announced_visit(address):
    yield
    yield visit(address, PORT)


def is_critical(consul, box):
    return any(check["Status"] == "critical" for check in consul.endpoints(box.address).get(PORT, {}).get("Checks", []))


def sees_consul(mesh, host):
    return shown(host, "networks", mesh.name)["cluster"]["consul_reachable"]


def test_all_that_is_known_works_while_consul_is_down(consul, mesh, nodes, boxes, talk):
    client, server, _ = boxes
    end, port = time.monotonic() + LONG_OUTAGE, new_port()
    consul.stop()
    try:
        assert settles(False, sees_consul, mesh, client.host) is False
        server.serve(greeting, server.name, port)
        late = mesh.server(nodes[2])
        assert reaches(client, server, port) and reaches(late, client) and reaches(client, late)
        assert client(connecting, server.address, new_port()) == "ECONNREFUSED"
        # Neither daemon can ask Consul for what it knew.
        for host in nodes[:2]:
            outages.restart(host)
        while True:
            assert client(visit, server.name, PORT) == greeted(client, server) and talks(talk)
            if time.monotonic() > end:
                break
            time.sleep(0.5)
    finally:
        consul.start()
    assert settles(True, sees_consul, mesh, client.host)
    assert knows(client, late)
    assert settles(True, lambda: port in consul.endpoints(server.address))
    assert talks(talk)


def test_everything_heals_when_consul_comes_back_empty(testbed, nodes):
    *members, newcomer = nodes
    consul = Consul(testbed)
    mesh = Mesh(consul).of(*members)
    boxes = [mesh.server(node) for node in members]
    await_reach(*boxes)
    consul.stop()
    consul.wipe()
    consul.start()
    assert settles(True, lambda: all(PORT in consul.endpoints(box.address) for box in boxes))
    mesh.await_nodes(*members)
    await_reach(*boxes)

    # A newcomer finds the leases and the secret there again.
    [taken] = mesh.lease(members[0])
    assert str(taken) in mesh.refusal(newcomer, f"--subnet={taken}")
    mesh.join(newcomer)
    late = mesh.server(newcomer)
    await_reach(*boxes, late)
    assert knows(boxes[0], late)


@pytest.mark.parametrize("outage", [outages.restart, outages.kill])
@pytest.mark.parametrize("side", [0, 1], ids=["client", "server"])
def test_a_new_daemon_carries_on(mesh, boxes, talk, outage, side):
    client, server, _ = boxes
    host = boxes[side].host
    port = mesh.node_port(host)
    outage(host)
    assert reaches(client, server) and reaches(server, client) and talks(talk)
    assert knows(client, server) and mesh.node_port(host) == port


@pytest.mark.parametrize("side", [0, 1], ids=["client", "server"])
def test_a_connect_that_meets_no_daemon_is_served_by_the_next(boxes, talk, side):
    client, server, _ = boxes
    with outages.frozen(boxes[side].host):
        visitor = client.serve(announced_visit, server.address)
        outages.kill(boxes[side].host)
    assert visitor.result() == greeted(client, server)


def test_a_partition_between_two_nodes_stops_only_them_and_heals(boxes, talk):
    client, server, third = boxes
    with wire.partition(server.host, client.host.address):
        assert client(visit, server.address, PORT, 1) in ("ETIMEDOUT", "EHOSTUNREACH")
        assert reaches(client, third) and reaches(third, server)
    await_reach(*boxes)
    assert talks(talk)


def test_a_node_that_loses_only_consul_stays_in_use_and_catches_up(mesh, boxes, talk):
    client, server, _ = boxes
    with wire.partition(server.host, FAR):
        late = mesh.server(server.host)
        assert reaches(client, server) and reaches(client, late) and reaches(late, client) and talks(talk)
    assert knows(client, late)


def test_a_node_that_is_partitioned_from_all_is_given_up_and_taken_back(consul, mesh, nodes, boxes, talk):
    client, other, lonely = boxes
    with wire.partition(lonely.host, FAR, client.host.address, other.host.address):
        mesh.await_nodes(client.host, other.host)
        assert settles(True, is_critical, consul, lonely)
    mesh.await_nodes(*nodes)
    await_reach(*boxes)
    assert settles(False, is_critical, consul, lonely) is False


def test_a_node_that_dies_is_given_up_and_joins_again_at_its_boot(testbed, consul, mesh, nodes, boxes, talk):
    client, other, victim = boxes
    node, lease = victim.host, mesh.lease(victim.host)
    assert settles([PORT], mesh.listed, client.host, victim) == [PORT]
    # The wire stays silent, as it does when a machine behind a router loses power.
    with wire.rules(client.host.root, ("filter", "input", f"ip saddr {node.address} drop")):
        node.check_health()
        testbed.call("crash", node.name)
        try:
            early = [client.start(connecting, victim.address, port, timeout=TIMEOUT) for port in (PORT, new_port())]
            mesh.await_nodes(client.host, other.host)
            assert client(connecting, victim.address, PORT) == "EHOSTUNREACH"
            assert settles([], client, resolve, victim.name) == []
            assert {job.result() for job in early} <= {"ETIMEDOUT", "EHOSTUNREACH"}
            assert reaches(client, other)
        finally:
            testbed.call("up", node.name)
            node.start_agents()
    start_again(mesh, victim)
    assert mesh.lease(node) == lease
    await_reach(*boxes)


def test_a_node_comes_back_from_a_reboot_under_its_names(mesh, boxes, talk):
    client, _, victim = boxes
    victim.host.reboot()
    start_again(mesh, victim)
    assert settles(greeted(client, victim), client, visit, victim.name, PORT) == greeted(client, victim)
    await_reach(*boxes)


def test_a_node_that_reboots_while_consul_is_down_works_from_its_copy(consul, mesh, boxes, talk):
    client, _, victim = boxes
    assert knows(victim, client)
    consul.stop()
    defer(consul.start)
    victim.host.reboot()
    start_again(mesh, victim)
    assert knows(victim, client)
    await_reach(client, victim)


def test_a_network_removed_while_consul_is_down_gives_its_lease_back_later(testbed, nodes):
    consul = Consul(testbed)
    mesh = Mesh(consul).of(*nodes[:2])
    [lease] = mesh.lease(nodes[1])
    consul.stop()
    mesh.leave(nodes[1])
    outages.restart(nodes[1])
    consul.start()
    assert settles(0, lambda: mesh.try_join(nodes[2], f"--subnet={lease}").returncode) == 0
    mesh.await_nodes(nodes[0], nodes[2])
