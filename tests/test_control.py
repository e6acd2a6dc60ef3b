"""The daemon's D-Bus and varlink interfaces and bypassctl: status, events and modes of running containers."""

import contextlib
import json
import re
import socket

import pytest

from harness.control import (
    INTERFACE,
    NAME,
    ROOT,
    SOCKET,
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
    talks,
    temporary_file,
    until,
    unwrap,
    varlink,
)
from harness.net import ECHO, FAR, FAR6, HOST, new_port, switches, visit
from harness.place import from_caller
from harness.scope import defer
from harness.servers import echoing, reporting
from harness.wait import eventually, wait_for
from harness.wire import readable

SETTINGS = "/home/dev/.local/state/bypassd/settings.json"


def restart_daemon(host):
    host.systemctl("restart", "bypassd")


@pytest.fixture(scope="module")
def web(host):
    """A container with a published port, on a network of its own."""
    port, network = new_port(), host.network("--ipv6", "-o", "exclude=203.0.113.0/24", "-o", "loopback=relay")
    box = host.container(f"-p{port}:8000", f"-p127.0.0.1:{port}:53/udp", network=network)
    box.port, box.network, box.id = port, network, box.inspect()["Id"]
    box.path = bus(host, ROOT, "Manager.GetContainer", box.name)[0]
    box.address = box.inspect()["NetworkSettings"]["Networks"][network]["IPAddress"]
    return box


def test_the_committed_descriptions_are_true(host, web):
    """But for what only a multinode network has, which cluster/test_status.py checks."""
    served, committed, declared = {}, committed_interfaces(host), declared_fields(host)
    for path in ROOT, web.path, bus(host, ROOT, "Manager.GetNetwork", web.network)[0]:
        served |= served_interfaces(host, path)
    del committed[f"{NAME}.Node"], declared["Cluster"], declared["Node"], declared["Endpoint"]
    del declared["RemoveNode"], declared["CheckSecret"], declared["ReplaceKey"], declared["SharedName"]
    declared["ListEndpoints"].remove("shared_names")
    assert served == committed

    # Every field that varlink sends is declared, and none is missing.
    web.serve(talking)
    status, connections, traffic = (varlink(host, method) for method in ("GetStatus", "ListConnections", "GetTraffic"))
    container = shown(host, "containers", web.name)
    inspected = host.network("-oinspect=*", "-odeny=*")
    assert host.container(network=inspected)(visit, FAR, ECHO) == "EACCES"
    policy = varlink(host, "GetPolicy", network=inspected)
    sent = {
        "GetPolicy": policy,
        "ListedRule": policy["rules"][0],
        "AddRules": varlink(host, "AddRules", network=inspected, list="deny", rules=["public"]),
        "RemoveRules": varlink(host, "RemoveRules", network=inspected, rules=["public"]),
        "SetPolicyMode": varlink(host, "SetPolicyMode", network=inspected, mode="audit"),
        "GetAuthority": varlink(host, "GetAuthority", network=inspected),
        "ReadLog": varlink(host, "ReadLog"),
        "LogRecord": wait_for(lambda: varlink(host, "ReadLog")["records"])[0],
        "ExplainClient": varlink(host, "ExplainClient", container=web.name, client=FAR),
        "GetStatus": status,
        "Network": status["networks"][0],
        "Container": container,
        "Port": container["ports"][0],
        "Counts": container["counts"],
        "ListConnections": connections,
        "Connection": connections["connections"][0],
        "ListNodes": varlink(host, "ListNodes"),
        "ListEndpoints": varlink(host, "ListEndpoints"),
        "GetTraffic": traffic,
        "Totals": traffic["containers"][0],
        "Explain": varlink(host, "Explain", container=web.name, destination=f"{FAR}:80"),
        "SetNetworkMode": varlink(host, "SetNetworkMode", network=web.network, mode="full"),
        "SetContainerMode": varlink(host, "SetContainerMode", container=web.id[:12], mode="full"),
        "Publish": varlink(host, "Publish", container=web.name, mappings=[f"{(port := new_port())}:9"]),
        "Unpublish": varlink(host, "Unpublish", container=web.name, host_ports=[str(port)]),
        "Monitor": host.user.serve(following, "bypassctl", "monitor", "--json").result(),
    }
    assert {name: set(fields) for name, fields in sent.items()} == declared


def test_every_interface_shows_the_same_container_and_counts(host, far, web):
    before = shown(host, "containers", web.name)["counts"]
    web.serve(reporting, 8000)
    assert web(switches) and web(visit, "127.0.0.1", 1) == "ECONNREFUSED"
    assert far(visit, HOST, web.port).startswith("switched")
    assert host.user(visit, "127.0.0.1", web.port).startswith("unswitched")

    def is_counted():
        counts = shown(host, "containers", web.name)["counts"]
        return counts["switched_in"] > before["switched_in"] and counts["relayed"]

    wait_for(is_counted)
    container = shown(host, "containers", web.name)
    assert container in varlink(host, "GetStatus")["containers"]
    counts = container.pop("counts")
    assert [counts[way] - before[way] for way in ("switched_out", "switched_in")] == [1, 1]
    assert (counts["left"]["loopback"], counts["relayed"]) == (1, {"local-client": 1})
    assert (container["supervised"], container["mode"], container["networks"]) == (True, "full", [web.network])
    assert f"{web.address}/24" in container["addresses"]
    ports = [
        [port[key] for key in ("protocol", "host_address", "host_port", "container_port")]
        for port in container["ports"]
    ]
    assert sorted(ports) == [["tcp", "0.0.0.0", web.port, 8000], ["udp", "127.0.0.1", web.port, 53]]

    fields = container | counts | {"ports": ports}
    want = {name.title().replace("_", ""): "" if value is None else value for name, value in fields.items()}
    assert eventually(want, properties, host, web.path, "Container") == want
    assert web.path in host.user.out("busctl", "--user", "tree", NAME)

    table = host.user.out("bypassctl")
    assert re.search(rf"^{web.name} +{web.network} +full .*{web.port}:8000", table, re.M)
    assert re.search(rf"^{web.name} +relayed +1 +local-client: the client runs on the host", table, re.M)
    labels = f'container="{web.name}",id="{web.id[:12]}",outcome="relayed",reason="local-client"'
    assert f"bypassd_connections_total{{{labels}}} 1" in host.user.out("bypassctl", "metrics").splitlines()


def test_connections_show_their_container_bytes_and_round_trip_time(host, far, web):
    neighbour = host.container(network=f"container:{web.name}")
    web.serve(echoing, 8000)
    outbound, inbound = neighbour.serve(talking), far.serve(talking, HOST, web.port)

    def listed(name):
        keys = "direction", "local", "peer", "state", "bytes_sent", "bytes_received"
        return [[found[key] for key in keys] for found in ctl(host, "connections", name)["connections"]]

    want = [["in", f"{web.address}:8000", inbound.first[1], "established", 4, 4]]
    assert eventually(want, listed, web.name) == want
    assert listed(neighbour.name) == [["out", outbound.first[1], f"{FAR}:{ECHO}", "established", 4, 4]]
    [[row]] = bus(host, web.path, "Container.ListConnections")
    assert row[1:4] == [web.id, web.name, "in"] and row[9] > 0
    assert {row[2] for row in bus(host, ROOT, "Manager.ListConnections")[0]} == {web.name, neighbour.name}
    assert re.search(
        rf"^{neighbour.name} +out +host .* 4 B +4 B +[\d.]+ ms", host.user.out("bypassctl", "connections"), re.M
    )

    def totals():
        return next(row[2:5] for row in bus(host, ROOT, "Manager.GetTraffic")[1] if row[1] == neighbour.name)

    assert totals() == [1, 4, 4] and talks(outbound) and totals() == [1, 8, 8]
    top = host.user.serve(following, "bypassctl", "top", "--json", "--interval=0.1")
    top.result()
    assert talks(outbound)
    busiest = until(top, lambda frame: frame["containers"][0]["per_second"]["switched_sent"])[-1]["containers"][0]
    assert (busiest["name"], busiest["open_connections"]) == (neighbour.name, 1)
    outbound.close()
    assert eventually([0, 12, 12], totals) == [0, 12, 12]
    neighbour.remove()
    assert eventually(None, shown, host, "containers", neighbour.name) is None


def test_explain_gives_the_reason(host, web):
    want = {
        f"{FAR}:80": None,
        f"[{FAR6}]:80": None,
        f"[::ffff:{FAR}]:80": None,
        "127.0.0.1:80": "loopback",
        "169.254.1.2:80": "link-local",
        f"{HOST}:80": "host-address",
        "203.0.113.9:80": "excluded",
        f"{web.address.rsplit('.', 1)[0]}.77:80": "podman-network",
    }
    assert {to: ctl(host, "explain", web.name, to)["reason"] for to in want} == want
    yes, _, _, *way = bus(host, web.path, "Container.Explain", f"{FAR}:80")
    assert (yes, way) == (True, [web.network, web.address, "eth0", "host", ""])
    assert host.user.out("bypassctl", "explain", web.name, f"{HOST}:80").startswith("Not switched (host-address)")


def test_a_container_that_is_not_supervised_says_why(host):
    connected_later = host.container(network="stock")
    host.podman("network", "connect", "fast", connected_later.name)
    out = host.container("--annotation=io.bypassd.mode=off")
    assert ctl(host, "explain", out.name, f"{FAR}:80")["reason"] == "opted-out"
    assert f"{out.name}: not supervised: it has the annotation" in host.user.out("bypassctl", "status")
    assert "not supervised" in refusal(host, "bypassctl", "set-mode", "--container", out.name, "full")
    path = bus(host, ROOT, "Manager.GetContainer", connected_later.name)[0]
    assert eventually("no-hook", lambda: properties(host, path, "Container")["Reason"]) == "no-hook"


def test_a_new_name_is_followed(host, web):
    for box in web, host.container("--rm"):
        path = bus(host, ROOT, "Manager.GetContainer", box.name)[0]
        with contextlib.ExitStack() as stack:
            host.podman("rename", box.name, "renamed")
            stack.callback(host.podman, "rename", "renamed", box.name)
            assert eventually("renamed", lambda path=path: properties(host, path, "Container")["Name"]) == "renamed"
            assert ctl(host, "explain", "renamed", f"{FAR}:80")["switched"]
        wait_for(shown, host, "containers", box.name)


def test_a_pair_shows_its_path_and_sockmap_says_that_it_falls_back(host):
    network = host.network("-o", "local=sockmap")
    client, server = host.container(network=network), host.container(network=network)
    address = server.inspect()["NetworkSettings"]["Networks"][network]["IPAddress"]
    found = shown(host, "networks", network)
    assert (found["local"], found["options"]["local"]) == ("pair", "sockmap")
    assert f"{network}: local=sockmap falls back to pair: the root helper" in host.user.out("bypassctl")
    [(name, finding)] = diagnosis(host).items()
    assert name == "sockmap" and re.match("warning: .*systemctl enable --now bypassd-sockmap.socket", finding)

    def explained():
        found = ctl(host, "explain", client.name, f"{address}:8000")
        return found["way"], found["reason"]

    def ways():
        return [(found["direction"], found["way"]) for found in ctl(host, "connections")["connections"]]

    assert explained() == (None, "neighbour")
    server.serve(echoing, 8000)
    assert eventually(("pair", None), explained) == ("pair", None)
    # On a busy machine the daemon's bridge check can come too late, which leaves a connection there.
    assert wait_for(lambda: client.serve(talking, address, 8000) and sorted(ways())) == [
        ("in", "pair"),
        ("out", "pair"),
    ]
    for box in client, server:
        assert wait_for(lambda box=box: shown(host, "containers", box.name)["counts"]["ways"]) == {"pair": 1}
    assert re.search(
        r'^bypassd_switched_connections_total\{.*way="pair"\} 1$', host.user.out("bypassctl", "metrics"), re.M
    )


def test_multinode_cannot_be_set_on_a_network_that_was_created_without(host, web):
    assert "was not created with mode=multinode" in refusal(host, "bypassctl", "set-mode", web.network, "multinode")
    assert shown(host, "networks", web.network)["mode"] == "full"
    assert "There is no multinode network" in host.user.out("bypassctl", "nodes")


def test_signals_and_events_follow_a_network_and_a_container(host, web):
    signals = host.user.serve(following, "busctl", "--user", "--json=short", "monitor", NAME)
    command = "varlinkctl", "call", "--more", "--json=short", SOCKET, f"{INTERFACE}.Monitor", "{}"
    events = host.user.serve(following, *command)
    present = until(events, lambda event: event["kind"] == "ready")
    assert web.name in [event["container"]["name"] for event in present if event["container"]]
    # busctl monitors once it shows one of our own calls.
    wait_for(lambda: bus(host, ROOT, "Manager.GetNetwork", "fast") and readable(signals.channel, 0))

    def signal(member, matches):
        return until(signals, lambda sent: sent.get("member") == member and matches(*sent["payload"]["data"]))[-1]

    def event(kind, subject, **fields):
        return until(events, lambda sent: sent["kind"] == kind and fields.items() <= (sent[subject] or {}).items())

    network = host.network("-o", "mode=egress")
    event("added", "network", name=network, mode="egress", containers=[])
    signal("InterfacesAdded", lambda path, _: path == f"{ROOT}/network/{network.replace('-', '_2d')}")
    box = host.container(network=network)
    path = bus(host, ROOT, "Manager.GetContainer", box.name)[0]
    signal("InterfacesAdded", lambda added, _: added == path)
    for count in 1, 2:
        assert box(switches)
        changed = signal("PropertiesChanged", lambda _, new, __: unwrap(new).get("SwitchedOut") == count)  # noqa: B023
        assert changed["path"] == path
    bus(host, path, "Container.SetMode", "off")
    signal("PropertiesChanged", lambda _, new, __: unwrap(new) == {"Mode": "off", "ModeLimit": "off"})
    life = event("changed", "container", name=box.name, mode_limit="off")
    assert life[-1]["changed"] == ["mode", "mode_limit"]

    host.podman("network", "rm", "--force", "--time=0", network)
    life = event("removed", "container", name=box.name)
    assert all(sent["container"]["supervised"] for sent in life if sent["container"])
    event("removed", "network", name=network)
    signal("InterfacesRemoved", lambda removed, _: removed == path)


def test_a_mode_holds_at_once_and_leaves_open_connections(host, far, web):
    defer(ctl, host, "set-mode", web.network, "full")
    web.serve(reporting, 8000)
    connection = web.serve(talking)

    def ways():
        return web(switches), far(visit, HOST, web.port).startswith("switched")

    for target in [web.network], ["--container", web.name]:
        for mode, want in ("off", (False, False)), ("egress", (True, False)), ("full", (True, True)):
            assert ctl(host, "set-mode", *target, mode) == {"notices": []}
            assert (ways(), shown(host, "containers", web.name)["mode"]) == (want, mode)
    assert connection.first[0] and talks(connection)

    path = bus(host, ROOT, "Manager.GetNetwork", web.network)[0]
    assert bus(host, path, "Network.SetMode", "egress") == [[]]
    network = properties(host, path, "Network")
    assert (network["Mode"], network["ConfiguredMode"], network["Containers"]) == ("egress", "full", [web.id])
    assert "no more than mode egress" in ctl(host, "set-mode", "-c", web.name, "full")["notices"][0]


def test_raising_a_mode_names_the_containers_that_need_a_restart(host, far):
    network, port = host.network("-o", "mode=off"), new_port()
    early = host.container(network=network)
    [notice] = ctl(host, "set-mode", network, "egress")["notices"]
    assert notice.startswith(early.name) and "restarted" in notice and not early(switches)
    # With keep-id the hook runs before the plugin, and tells the daemon what Podman has stored.
    late = host.container(f"-p{port}:8000", "--userns=keep-id", network=network)
    assert late(switches)
    assert len(ctl(host, "set-mode", network, "full")["notices"]) == 2
    assert re.search(rf"^{late.name}: .*relayed until it is restarted", host.user.out("bypassctl"), re.M)
    assert shown(host, "containers", late.name)["mode"] == "egress"

    host.podman("restart", "--time=0", late.name)
    late.wait().serve(reporting, 8000)
    assert far(visit, HOST, port) == f"switched {FAR}"
    assert shown(host, "containers", late.name)["notice"] is None


def test_a_set_mode_outlives_a_reboot_but_not_its_network(fresh_host):
    host = fresh_host
    elsewhere = ["--root=/home/dev/other", "--runroot=/run/user/1000/other", "--tmpdir=/run/user/1000/other-tmp"]
    host.podman(*elsewhere, "network", "create", "--driver=bypass", "other")
    wait_for(shown, host, "networks", "other")
    for network in "fast", "other":
        ctl(host, "set-mode", network, "off")
    host.reboot()
    # Nothing but this call starts the daemon.
    assert host.daemon_pid() == 0
    assert properties(host, f"{ROOT}/network/other", "Network")["Mode"] == "off"
    assert shown(host, "containers", host.container().name)["reason"] == "mode-off"

    ctl(host, "set-mode", "fast", "full")
    host.podman(*elsewhere, "network", "rm", "other")
    assert eventually({}, lambda: json.loads(host.user.out("cat", SETTINGS))["modes"]) == {}

    host.user.write(SETTINGS, "{ damaged")
    restart_daemon(host)
    assert "settings.json" in refusal(host, "bypassctl", "set-mode", "fast", "off")
    assert (host.user.out("cat", SETTINGS), shown(host, "networks", "fast")["mode"]) == ("{ damaged", "full")


def move_daemon_to_bus(host, path):
    """Until the test ends."""
    defer(host.user.sh, "systemctl --user daemon-reload; systemctl --user restart bypassd")
    unit = f"[Service]\nEnvironment=DBUS_SESSION_BUS_ADDRESS=unix:path={path}\n"
    temporary_file(host, "/run/user/1000/systemd/user/bypassd.service.d/bus.conf", unit)
    host.systemctl("daemon-reload")
    restart_daemon(host)


def silent_bus(path):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        yield
        from_caller()


@pytest.mark.parametrize("silent", [False, True], ids=["absent", "silent"])
def test_all_works_without_a_bus_and_across_a_restart(host, web, silent):
    path = f"/run/user/1000/bus-{new_port()}"
    address = {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={path}"}
    if silent:
        defer(host.user.run, "rm", "-f", path)
        host.user.serve(silent_bus, path)
    events = host.user.serve(following, "bypassctl", "monitor", "--json")
    until(events, lambda event: event["kind"] == "ready")
    ctl(host, "set-mode", "--container", web.name, "off")
    defer(ctl, host, "set-mode", "--container", web.name, "full")
    before = shown(host, "containers", web.name)

    move_daemon_to_bus(host, path)
    assert NAME not in host.user.out("busctl", "--user", "list", "--acquired")
    until(events, lambda event: event["kind"] == "ready")
    assert eventually(before, shown, host, "containers", web.name) == before
    assert not web(switches)
    ctl(host, "set-mode", "--container", web.name, "full", env=address)
    assert web(switches)


def raw_varlink(*messages):
    """The answer to each message, on a connection of its own."""
    answers = []
    for message in messages:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(SOCKET)
            try:
                sock.sendall(message)
                answers.append(sock.recv(65536))
            except ConnectionError:
                answers.append(b"")
    return answers


def test_bad_input_gets_a_named_error(host, web):
    def error(path, member, argument):
        return refusal(
            host, "dbus-send", "--print-reply", f"--dest={NAME}", path, f"{NAME}.{member}", f"string:{argument}"
        )

    assert f"{NAME}.Error.NoSuchNetwork" in error(ROOT, "Manager.GetNetwork", "stock")
    assert f"{NAME}.Error.NoSuchContainer" in error(ROOT, "Manager.GetContainer", "")
    assert 'InvalidArgument: mode "fats" is not one of off, egress' in error(web.path, "Container.SetMode", "fats")
    assert "is not HOST:PORT" in error(web.path, "Container.Explain", "example.com")
    for method, parameters, name in [
        ("SetNetworkMode", {"network": "stock", "mode": "off"}, f"{INTERFACE}.NoSuchNetwork"),
        ("Explain", {"container": web.name, "destination": FAR}, f"{INTERFACE}.InvalidArgument"),
        ("Explain", {"container": web.name}, "org.varlink.service.InvalidParameter"),
        ("ListConnections", {"contianer": web.name}, "org.varlink.service.InvalidParameter"),
        ("ListConnections", [], "org.varlink.service.InvalidParameter"),
        ("Monitor", {}, "org.varlink.service.ExpectedMore"),
        ("Frobnicate", {}, "org.varlink.service.MethodNotFound"),
    ]:
        call = json.dumps({"method": f"{INTERFACE}.{method}", "parameters": parameters}).encode()
        assert json.loads(host.user(raw_varlink, call + b"\0")[0][:-1])["error"] == name
    assert host.user(raw_varlink, b"{\0", b"[" * 100_000) == [b"", b""]
    complaint = refusal(host, "bypassctl", "connections", "\x1b[2Jnobody")
    assert "no container" in complaint and "\x1b" not in complaint


def test_another_user_is_refused(host, web):
    set_mode = [f"{INTERFACE}.SetNetworkMode", json.dumps({"network": web.network, "mode": "off"})]
    on_bus = ["busctl", "--address=unix:path=/run/user/1000/bus", "call", NAME, web.path, f"{NAME}.Container"]
    # No file mode stops root.
    for become in ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"], []:
        refused = host.root.run(*become, "varlinkctl", "call", SOCKET, *set_mode, check=False)
        assert re.search("Permission ?[Dd]enied", refused.stderr)
        assert host.root.run(*become, *on_bus, "SetMode", "s", "off", check=False).returncode
    assert shown(host, "containers", web.name)["mode"] == "full"


OPEN_BUS = """<busconfig><type>session</type><listen>unix:path={}</listen><policy context="default">
<allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>"""


def test_a_bus_that_comes_late_and_admits_all_serves_only_the_owner(host, web):
    path = f"/tmp/bus-{new_port()}"
    move_daemon_to_bus(host, path)
    temporary_file(host, f"{path}.conf", OPEN_BUS.format(path))
    host.user.spawn("dbus-daemon", "--nofork", f"--config-file={path}.conf")
    call = "dbus-send", f"--bus=unix:path={path}", "--print-reply", f"--dest={NAME}", web.path
    set_mode = *call, f"{NAME}.Container.SetMode"
    # Each count is a change, which has the daemon try again.
    wait_for(lambda: web(switches) and not host.user.run(*set_mode, "string:full", check=False).returncode)
    assert f"{NAME}.Error.AccessDenied" in host.root.run(*set_mode, "string:off", check=False).stderr
    assert web(switches)
