"""A multinode network's nodes and endpoints in bypassctl, varlink and D-Bus."""

import json
import re

import pytest

from cluster.consul import Consul
from cluster.mesh import PORT, Mesh, reaches, settles
from cluster.programs import connecting, greeting
from harness.control import (
    NAME,
    ROOT,
    bus,
    committed_interfaces,
    ctl,
    declared_fields,
    diagnosis,
    following,
    properties,
    refusal,
    served_interfaces,
    shown,
    talking,
    until,
    unwrap,
    varlink,
)
from harness.net import new_port, visit
from harness.scope import defer
from harness.servers import echoing
from harness.wait import eventually, wait_for
from harness.wire import readable


@pytest.fixture(scope="module")
def client(mesh, host):
    return mesh.container(host)


@pytest.fixture(scope="module")
def server(mesh, host, nodes):
    box = mesh.container(nodes[1], "--network-alias=database")
    box.serve(greeting, box.name, PORT, "0.0.0.0")
    assert settles([PORT], mesh.listed, host, box) == [PORT]
    return box


def node_objects(host):
    call = "call", NAME, ROOT, "org.freedesktop.DBus.ObjectManager", "GetManagedObjects"
    [objects] = json.loads(host.user.out("busctl", "--user", "-j", *call))["data"]
    return {path: unwrap(found[f"{NAME}.Node"]) for path, found in objects.items() if f"{NAME}.Node" in found}


def test_every_interface_shows_the_same_nodes_and_endpoints(mesh, host, nodes, server):
    listed = mesh.nodes(host)
    keys = "name", "address", "subnets", "this_host", "alive", "endpoints"
    assert [[found[key] for key in keys] for found in listed] == [
        [
            node.name,
            f"{node.address}:{mesh.node_port(node)}",
            [str(subnet) for subnet in mesh.lease(node)],
            node is host,
            True,
            int(node is server.host),
        ]
        for node in nodes
    ]
    assert varlink(host, "ListNodes")["nodes"] == varlink(host, "GetStatus")["nodes"] == listed
    want = [{name.title().replace("_", ""): value for name, value in node.items()} for node in listed]
    assert eventually(want, lambda: sorted(node_objects(host).values(), key=lambda node: node["Name"])) == want

    found = varlink(host, "ListEndpoints", network=mesh.name)
    [endpoint], address = found["endpoints"], f"{server.address}:{PORT}"
    row = [mesh.name, server.host.name, server.name, ["database"], address]
    assert [endpoint[key] for key in ("network", "node", "container", "aliases", "address")] == row
    assert bus(host, ROOT, "Manager.ListEndpoints", "DataBase", 0) == [[row], 1]
    assert ctl(host, "endpoints", "--filter=nothing-like-it") == {"endpoints": [], "total": 0}

    cluster = shown(host, "networks", mesh.name)["cluster"]
    assert {"joined": True, "consul_reachable": True, "problem": None, "endpoints": 1}.items() <= cluster.items()
    sent = {"Cluster": cluster, "Node": listed[0], "Endpoint": endpoint}
    assert {name: set(fields) for name, fields in sent.items()}.items() <= declared_fields(host).items()
    [(interface, members)] = served_interfaces(host, min(node_objects(host))).items()
    assert members == committed_interfaces(host)[interface]

    table = host.user.out("bypassctl", "nodes")
    assert re.search(
        rf"^{mesh.name} +a +this-host .*\n{mesh.name} +b +alive +{nodes[1].address}:\d+ .* 1 +{listed[1]['id']}$",
        table,
        re.M,
    )
    assert re.search(
        rf"^{mesh.name} +b +{server.name} +{address} .*database", host.user.out("bypassctl", "endpoints"), re.M
    )
    assert f"{mesh.name}: nodes alive: 3 of 3, endpoints: 1" in host.user.out("bypassctl")
    assert re.search(r'^bypassd_cluster_nodes\{.*state="alive"\} 3$', host.user.out("bypassctl", "metrics"), re.M)
    assert "not created with mode=multinode" in refusal(host, "bypassctl", "nodes", "fast")


def test_a_remote_connection_shows_its_path_on_both_hosts(client, server):
    server.serve(echoing, port := new_port())
    local, remote = client.serve(talking, server.address, port).first[1], f"{server.address}:{port}"

    def listed(box):
        keys = "way", "direction", "local", "peer", "bytes_sent", "bytes_received"
        return [[found[key] for key in keys] for found in ctl(box.host, "connections", box.name)["connections"]]

    for box, *ends in (client, "out", local, remote), (server, "in", remote, local):
        assert eventually([["remote", *ends, 4, 4]], listed, box) == [["remote", *ends, 4, 4]]
        assert set(shown(box.host, "containers", box.name)["counts"]["ways"]) == {"remote"}
    assert re.search(rf"^{client.name} +remote +\d+ ", client.host.user.out("bypassctl"), re.M)


def test_explain_names_the_node(mesh, host, client, server):
    listed, closed = (ctl(host, "explain", client.name, f"{server.address}:{port}") for port in (PORT, 1))
    assert [listed[key] for key in ("way", "node", "source", "host_interface")] == [
        "remote",
        "b",
        client.address,
        "eth0",
    ]
    assert "asked first" in closed["text"] and "asked first" not in listed["text"]
    assert ctl(host, "explain", client.name, f"{mesh.unleased_address(host)}:80")["reason"] == "no-node"


def test_a_lower_mode_disconnects_a_host_from_the_others_until_it_is_raised(mesh, host, client, server):
    defer(ctl, host, "set-mode", mesh.name, "multinode")
    # A container's limit only ends its switching, as its annotation does.
    for target, result, way in ([mesh.name], "EHOSTUNREACH", None), (["--container", client.name], "ok", "tunnel"):
        ctl(host, "set-mode", *target, "full")
        assert eventually(result, client, connecting, server.address, PORT) == result
        found = ctl(host, "explain", client.name, f"{server.address}:{PORT}")
        assert (found["reason"], found["way"]) == ("mode", way)
        assert ctl(host, "set-mode", *target, "multinode") == {"notices": []}
        assert reaches(client, server)
    defer(ctl, server.host, "set-mode", mesh.name, "multinode")
    ctl(server.host, "set-mode", mesh.name, "full")
    assert client(visit, server.address, PORT) in ("dropped", "ECONNREFUSED", "EHOSTUNREACH")


def test_signals_events_and_doctor_follow_nodes_and_consul(testbed, host, nodes):
    consul = Consul(testbed)
    mesh = Mesh(consul).of(host)
    path = bus(host, ROOT, "Manager.GetNetwork", mesh.name)[0]
    signals = host.user.serve(following, "busctl", "--user", "--json=short", "monitor", NAME)
    events = host.user.serve(following, "bypassctl", "monitor", "--json")
    until(events, lambda event: event["kind"] == "ready")
    wait_for(lambda: bus(host, ROOT, "Manager.GetNetwork", "fast") and readable(signals.channel, 0))

    def signal(member, text):
        until(signals, lambda sent: sent.get("member") == member and text in json.dumps(sent["payload"]["data"]))

    def event(kind, **fields):
        until(events, lambda sent: sent["kind"] == kind and fields.items() <= (sent["node"] or {}).items())

    mesh.join(nodes[2])
    event("added", network=mesh.name, name="c")
    signal("InterfacesAdded", nodes[2].address)
    mesh.server(nodes[2])
    event("changed", network=mesh.name, name="c", endpoints=1)
    signal("PropertiesChanged", "Endpoints")
    mesh.leave(nodes[2])
    event("removed", network=mesh.name, name="c")
    signal("InterfacesRemoved", f"{NAME}.Node")
    assert set(diagnosis(host)) == {"secret"}

    consul.stop()
    defer(consul.start)
    assert settles(False, lambda: properties(host, path, "Network")["ConsulReachable"]) is False
    assert f"{mesh.name}: no contact with Consul" in host.user.out("bypassctl", "nodes")
    finding = diagnosis(host)["consul"]
    assert finding.startswith("warning") and str(consul.port) in finding
