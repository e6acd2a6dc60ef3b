"""Rules for clients of published ports, and between neighbours."""

import pytest

from harness.control import ctl, log, refusal
from harness.net import FAR, HOST, HOST6, new_port, resolve, visit
from harness.servers import answering
from harness.wait import eventually, wait_for
from policy.servers import OTHER
from policy.test_ways_out import use_bridge_netfilter
from ports.clients import udp, udp_reporting, visit_from
from stress import outages

OFF = "--annotation=io.bypassd.mode=off"


def answers_udp(address, port, source=None):
    with udp(address) as sock:
        if source:
            sock.bind((source, 0))
        sock.settimeout(1)
        sock.sendto(b"ping", (address, port))
        try:
            return bool(sock.recv(100))
        except OSError:
            return False


def server(host, network, *arguments, **options):
    box = host.container(*arguments, network=network, **options)
    box.serve(answering, 8000)
    box.serve(answering, 8001)
    box.serve(udp_reporting, 8000)
    return box


def served(far, port, source):
    return far(visit_from, source, HOST, port) == "pong", far(answers_udp, HOST, port, source)


@pytest.mark.parametrize("arguments", [[], [OFF]])
@pytest.mark.parametrize("option", [f"allow_from={FAR}", f"deny_from={OTHER},2001:db8::/32"])
def test_only_allowed_clients_reach_a_published_port(host, far, guarded, option, arguments):
    port = new_port()
    box = server(host, guarded(option), f"-p{port}:8000", f"-p{port}:8000/udp", *arguments)
    assert (served(far, port, FAR), served(far, port, OTHER)) == ((True, True), (False, False))
    assert far(visit, HOST6, port) == "dropped"
    wait_for(
        lambda: {record["protocol"] for record in log(host, box.name) if OTHER in record["peer"]} == {"tcp", "udp"}
    )
    assert [ctl(host, "explain", box.name, "--from", client)["reason"] == "policy" for client in (FAR, OTHER)] == [
        False,
        True,
    ]


def test_the_port_helper_keeps_to_the_rules_while_the_daemon_is_away(host, far, guarded):
    port = new_port()
    server(host, network := guarded(), f"-p{port}:8000", f"-p{port}:8000/udp", OFF)
    assert served(far, port, OTHER) == (True, True)
    ctl(host, "policy", network, "deny-from", OTHER)
    with outages.stopped_with_socket(host):
        assert (served(far, port, FAR), served(far, port, OTHER)) == ((True, True), (False, False))


def test_direct_accept_takes_no_rules_for_clients(host, far):
    assert "accept=direct" in refusal(
        host, "podman", "network", "create", "-dbypass", "-oaccept=direct", f"-odeny_from={OTHER}"
    )
    network, port = host.network("-oaccept=direct"), new_port()
    assert "accept=direct" in refusal(host, "bypassctl", "policy", network, "deny-from", OTHER)
    server(host, network, f"-p{port}:8000", f"--annotation=io.bypassd.deny_from={OTHER}")
    assert [far(visit_from, source, HOST, port) == "pong" for source in (FAR, OTHER)] == [True, False]


@pytest.mark.parametrize("local", ["bridge", "pair"])
def test_only_app_reaches_the_database(host, guarded, local):
    network = guarded("allow=", f"local={local}")
    database = server(host, network, "--network-alias=db", "--annotation=io.bypassd.allow_from=app:8000,app:8000/udp")
    app, other = server(host, network, "--network-alias=app"), server(host, network)
    unsupervised = host.container(OFF, network=network)
    for address in app(resolve, "db"):
        assert [app(visit, address, port) for port in (8000, 8001)] == ["pong", "EACCES"]
        assert other(visit, address, 8000) == "EACCES" and unsupervised(visit, address, 8000, 1) == "ETIMEDOUT"
        assert [box(answers_udp, address, 8000) for box in (app, other)] == [True, False]
    assert len(app(resolve, "db.dns.podman")) == 2
    # The database's own connections, and those between the others, are as without the rule.
    for client in database, unsupervised:
        assert client(visit, other.name, 8001) == "pong" and client(answers_udp, other.name, 8000)
    use_bridge_netfilter(host, 0)
    assert unsupervised(visit, "db", 8000, 1) == "ETIMEDOUT" and not other(answers_udp, address, 8000)


def test_neighbours_are_allowed_unless_a_rule_names_them(host, guarded):
    network = guarded("deny=private", "allow_from=192.0.2.0/24")
    client, neighbour = host.container(network=network), server(host, network)
    stranger = host.container()
    address = neighbour.inspect()["NetworkSettings"]["Networks"][network]["IPAddress"]
    assert client(visit, neighbour.name, 8000) == "pong" and stranger(visit, address, 8000) == "ECONNREFUSED"
    ctl(host, "policy", network, "deny", f"{neighbour.name}:8000")
    assert [client(visit, neighbour.name, port) for port in (8000, 8001)] == ["EACCES", "pong"]
    ctl(host, "policy", network, "allow-from", "*")
    assert eventually("pong", stranger, visit, address, 8000) == "pong"
