"""The faults of a cluster that `doctor`, `nodes` and `explain` name, each with its cure."""

from cluster.consul import Consul
from cluster.mesh import PORT, Mesh, await_reach, settles
from cluster.programs import ask_datagram, noting_datagrams
from cluster.test_credentials import token_by_the_manual
from harness.control import ctl, diagnosis, refusal, shown
from harness.net import FAR
from harness.scope import defer
from stress import outages


def test_a_blocked_node_port_is_named_on_both_hosts(consul, nodes):
    here, there = nodes[:2]
    mesh = Mesh(consul).of(here, there)
    client, server = mesh.server(here), mesh.server(there)
    await_reach(client, server)
    port, cure = mesh.node_port(there), "nft delete table inet wall"
    chain = f"type filter hook input priority 0; iif != lo tcp dport {port} drop;"
    there.root.run("nft", f"table inet wall {{ chain in {{ {chain} }}; }}")
    defer(there.root.run, *cure.split(), check=False)

    def unreachable(host):
        return [node["name"] for node in ctl(host, "status")["nodes"] if node["unreachable"]]

    # Both find out by themselves.
    assert [settles([there.name], unreachable, host) for host in (there, here)] == [[there.name]] * 2
    assert " unreachable " in here.user.out("bypassctl", "nodes")
    found = ctl(here, "explain", client.name, f"{server.name}:{PORT}")
    assert not found["switched"] and f"does not answer at {there.address}:{port}" in found["text"]
    assert f"let TCP port {port} and UDP port {port} through the firewall of {there.name}" in diagnosis(here)["node"]
    assert f"let TCP port {port} and UDP port {port} through the firewall of this host" in diagnosis(there)["node"]
    assert "is alive but does not answer" in here.journal()

    there.root.sh(cure)
    assert ctl(here, "explain", client.name, f"{server.name}:{PORT}")["switched"]
    assert [settles([], unreachable, host) for host in (there, here)] == [[], []]


def test_a_secret_that_containers_can_read_is_named_until_there_are_acls(testbed, consul, host):
    def read_secret(mesh):
        url = f"http://{FAR}:{mesh.consul.port}/v1/kv/bypassd/{mesh.name}/secret?raw"
        with mesh.container(host) as box:
            return box.run("curl", "-sf", url, check=False).stdout

    mesh = Mesh(consul).of(host)
    assert read_secret(mesh) and "turn on Consul's ACLs" in diagnosis(host)["secret"]
    mesh.leave(host)
    mesh = Mesh(Consul(testbed, secure=True))
    mesh.join(host, env={"CONSUL_HTTP_TOKEN": token_by_the_manual(mesh.consul, mesh)})
    assert not read_secret(mesh) and diagnosis(host) == {}


def test_only_a_dead_node_is_removed(consul, nodes):
    here, other, gone = nodes
    mesh = Mesh(consul).of(*nodes)
    assert f"podman network rm {mesh.name}" in refusal(here, "bypassctl", "nodes", "remove", gone.name)
    assert "there is no node" in refusal(here, "bypassctl", "nodes", "remove", mesh.name, "nobody")
    with outages.stopped_with_socket(gone):
        mesh.await_nodes(here, other)
        assert str(mesh.lease(gone)[0]) in here.user.out("bypassctl", "nodes", "remove", mesh.name, gone.name)
        assert shown(here, "nodes", gone.name) is None
        assert settles(None, shown, other, "nodes", gone.name) is None
        assert len(consul.api(f"kv/bypassd/{mesh.name}/nodes/?keys")) == 2
        assert sum(mesh.name in node["Node"] for node in consul.api("catalog/nodes")) == 2


def test_a_tunnel_whose_port_is_taken_is_named_until_that_is_free(consul, nodes):
    here, there = nodes[:2]
    mesh = Mesh(consul).of(here, there)
    with here.user.serve(noting_datagrams, port := mesh.node_port(here)):
        client, server = mesh.container(here), mesh.container(there)
        server.serve(noting_datagrams, PORT)
        assert f"cannot open UDP port {port}" in diagnosis(here)["tunnel"]
        assert "its tunnel does not work" in here.user.out("bypassctl", "status")
        assert not client(ask_datagram, server.address, PORT, "early")
    assert settles(True, client, ask_datagram, server.address, PORT, "late") and "tunnel" not in diagnosis(here)
