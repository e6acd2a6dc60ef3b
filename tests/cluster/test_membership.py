"""Hosts join and leave a multinode network, and Consul's catalog follows."""

import base64
import ipaddress
import itertools
import json

from cluster.mesh import PORT, Mesh, await_reach, knows, reaches, settles
from cluster.programs import greeting
from harness.commands import execute
from harness.net import CLOSED, FAR, WEB, new_port
from harness.scope import defer

RESOLVER = "/run/user/1000/containers/networks/aardvark-dns"


def test_nodes_that_join_at_once_lease_parts_of_their_own(consul, nodes):
    for _ in range(2):
        mesh = Mesh(consul, ipv6=True)
        jobs = [node.user.start(execute, mesh.command(), detach=True) for node in nodes]
        for node in nodes:
            defer(mesh.leave, node)
        for job in jobs:
            job.result().check()
        leases = [mesh.lease(node) for node in nodes]
        for family, whole in enumerate(map(ipaddress.ip_network, mesh.subnets)):
            parts = [lease[family] for lease in leases]
            assert all(part.subnet_of(whole) for part in parts)
            assert not any(one.overlaps(other) for one, other in itertools.combinations(parts, 2))
        mesh.await_nodes(*nodes)


def test_of_those_who_ask_for_one_subnet_at_once_one_gets_it(consul, nodes):
    mesh = Mesh(consul)
    subnet = mesh.subnets[0].replace("0.0/16", "7.0/24")
    jobs = [node.user.start(execute, mesh.command(f"--subnet={subnet}"), detach=True) for node in nodes]
    for node in nodes:
        defer(mesh.leave, node)
    assert sorted(job.result().returncode == 0 for job in jobs) == [False, False, True]


def test_a_subnet_that_overlaps_is_refused_until_it_is_given_back(consul, nodes):
    first, second, third = nodes
    mesh = Mesh(consul)
    taken, within, around = (mesh.subnets[0].replace("0.0/16", end) for end in ("4.0/24", "4.128/25", "4.0/22"))
    mesh.join(first, f"--subnet={taken}")
    for subnet in taken, within, around:
        assert taken in mesh.refusal(second, f"--subnet={subnet}")
    assert mesh.subnets[0] in mesh.refusal(second, "--subnet=10.77.0.0/24")
    mesh.join(third, f"--subnet={mesh.subnets[0].replace('0.0/16', '9.0/24')}")
    mesh.await_nodes(first, third)

    mesh.leave(first)
    mesh.await_nodes(third)
    assert settles(0, lambda: mesh.try_join(second, f"--subnet={around}").returncode) == 0
    mesh.await_nodes(second, third)
    assert reaches(mesh.container(third), mesh.server(second))


def test_the_last_node_to_leave_takes_its_entries_and_its_port_along(consul, nodes):
    node, mesh = nodes[0], Mesh(consul).of(nodes[0])
    box, port = mesh.server(node), mesh.node_port(node)
    assert settles([PORT], lambda: list(consul.endpoints(box.address))) == [PORT]
    mesh.leave(node)

    def remains():
        catalog = f"{consul.api('catalog/services')} {consul.api('catalog/nodes')}"
        return mesh.name in catalog, node.root.out("ss", "-Hlnt", f"sport = {port}")

    assert settles((False, ""), remains) == (False, "")


def test_a_node_must_agree_on_the_clusters_subnet(consul, nodes):
    mesh = Mesh(consul).of(nodes[0])
    assert mesh.subnets[0] in mesh.refusal(nodes[1], cluster_subnet="10.78.0.0/16")


def test_a_full_cluster_says_so(consul, nodes):
    mesh = Mesh(consul)
    mesh.join(nodes[0], f"--subnet={mesh.subnets[0].replace('/16', '/17')}")
    mesh.join(nodes[1], f"--subnet={mesh.subnets[0].replace('0.0/16', '128.0/17')}")
    assert mesh.subnets[0] in mesh.refusal(nodes[2])


def test_a_wrong_url_is_reported_at_create(consul, nodes):
    mesh = Mesh(consul)
    for url in f"http://{FAR}:{CLOSED}", f"http://{FAR}:{WEB}", consul.url.replace("http", "https"):
        assert url.split("//")[1] in mesh.refusal(nodes[0], consul=url)
    assert "not a URL" in mesh.refusal(nodes[0], consul=f"ftp://{FAR}")
    assert "cluster_subnet" in mesh.refusal(nodes[0], cluster_subnet=None)


def test_a_node_advertises_the_address_and_port_that_it_is_given(consul, nodes):
    one, other, _ = nodes
    mesh, port = Mesh(consul), new_port()
    mesh.join(one, advertise=f"[{one.address6}]:{port}")
    mesh.join(other)
    want = [f"[{one.address6}]", other.address]
    assert settles(set(want), lambda: set(mesh.alive(other))) == set(want) and mesh.node_port(one) == port
    boxes = mesh.server(one), mesh.server(other)
    assert settles(True, lambda: reaches(*boxes) and reaches(*reversed(boxes)))


def test_each_listener_is_an_entry_that_reads_well(consul, nodes):
    node, mesh = nodes[0], Mesh(consul).of(nodes[0])
    box = mesh.server(node, "--network-alias=database")
    second = box.serve(greeting, box.name, 9000)
    box.serve(greeting, box.name, 9001, "127.0.0.1")

    def ports():
        return sorted(consul.endpoints(box.address))

    assert settles([PORT, 9000], ports) == [PORT, 9000]
    entry = consul.endpoints(box.address)[PORT]
    assert box.name in consul.cli("catalog", "services", "-tags")
    assert node.address in consul.cli("catalog", "nodes", f"-service={entry['Service']['Service']}")
    assert "database" in str(entry["Service"])
    assert entry["Service"]["Meta"]["format"] == "1"
    assert entry["Checks"] and {check["Status"] for check in entry["Checks"]} == {"passing"}

    second.close()
    assert settles([PORT], ports) == [PORT]
    box.remove()
    assert settles([], ports) == []


def test_no_connection_fails_while_the_secret_is_replaced(consul, nodes):
    mesh = Mesh(consul).of(*nodes[:2])
    boxes = [mesh.server(node) for node in nodes[:2]]
    await_reach(*boxes)

    def keys_in_use():
        assert reaches(*boxes) and reaches(*reversed(boxes))
        stored = consul.api(f"kv/bypassd/{mesh.name}/nodes/?recurse")
        return {json.loads(base64.b64decode(node["Value"]))["key"] for node in stored}

    [old] = keys_in_use()
    consul.cli("kv", "put", f"bypassd/{mesh.name}/secret", "another secret")
    assert settles(True, lambda: len(keys := keys_in_use()) == 1 and old not in keys)
    mesh.join(nodes[2])
    await_reach(*boxes, mesh.server(nodes[2]))


def test_a_resolver_that_is_slow_to_end_with_the_last_container_does_not_stay_behind(consul, nodes):
    node = nodes[0]
    mesh = Mesh(consul).of(*nodes[:2])
    first, server = mesh.container(node), mesh.container(nodes[1])
    assert knows(first, server)
    pid = node.user.out("cat", f"{RESOLVER}/aardvark.pid")
    node.user.run("kill", "-STOP", pid)
    # It goes on a moment after the teardown's last change to its files.
    gone = f'timeout 60 sh -c "while [ -e {RESOLVER}/{mesh.name}%remote ]; do sleep 0.01; done"'
    waking = node.user.spawn("sh", "-c", f"{gone}; sleep 0.3; kill -CONT {pid}")
    first.remove()
    waking.result().check()
    assert knows(mesh.container(node), server)
