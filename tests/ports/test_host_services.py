"""What a container reaches of the host: the ports in `host_ports`, and published ports at the host's own address."""

import pytest

from harness.control import ctl, refusal
from harness.net import HOST, dial, new_port, ping, resolve, switched, visit
from harness.servers import answering, echoing, reporting
from harness.wait import eventually
from ports.clients import ask, exchange, udp_reporting
from stress import outages

ALIAS = "host.containers.internal"


def loopback_service(host):
    port = new_port()
    host.user.serve(echoing, port, "127.0.0.1")
    host.user.serve(udp_reporting, port, "127.0.0.1")
    return port


def reaches(box, port):
    [alias] = box(resolve, ALIAS)
    return box(visit, alias, port, 2) == "ping", box(exchange, alias, port, b"ping", 2) == b"ping"


def path_to(port):
    with dial(ALIAS, port) as sock:
        return ping(sock), switched(sock), sock.getpeername()[0] in resolve(ALIAS)


@pytest.mark.parametrize(
    ("options", "args", "is_switched"),
    [([], [], True), ([], ["--security-opt=seccomp=unconfined"], False), (["-omode=off"], [], False)],
    ids=["sealed", "unsealed", "off"],
)
def test_only_the_listed_ports_of_the_loopback_are_open(host, options, args, is_switched):
    listed, other = loopback_service(host), loopback_service(host)
    box = host.container(*args, network=host.network(f"-ohost_ports={listed},{new_port()}", *options))
    assert eventually((True, True), reaches, box, listed) == (True, True)
    assert box(path_to, listed) == ("ping", is_switched, True)
    assert reaches(box, other) == (False, False)
    assert box(visit, "127.0.0.1", listed) == "ECONNREFUSED"
    assert ctl(host, "explain", box.name, f"169.254.1.2:{listed}")["switched"] == is_switched
    assert reaches(host.container(), listed) == (False, False)


def test_host_ports_outlive_the_daemon(host):
    port = loopback_service(host)
    box = host.container(network=host.network(f"-ohost_ports={port}"))
    outages.kill(host)
    assert eventually((True, True), reaches, box, port) == (True, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["-ohost_ports=http"], "http"), (["-ohost_ports=0"], "65535"), (["-ohost_ports=80", "--internal"], "internal")],
)
def test_bad_lists_are_refused(host, options, cause):
    assert cause in refusal(host, "podman", "network", "create", "--driver=bypass", *options, "refused")


def test_the_hosts_address_leads_to_published_ports_and_nothing_else(host):
    port, private = new_port(), new_port()
    server = host.container(f"-p{port}:8000", f"-p{port}:8000/udp", f"-p127.0.0.1:{private}:8000")
    server.serve(reporting, 8000)
    server.serve(udp_reporting, 8000, "0.0.0.0")
    host.user.serve(answering, service := new_port())
    client = host.container(network=host.network())
    for box in client, server:
        assert box(visit, HOST, port).endswith("switched container")
        assert box(ask, HOST, port) == "container"
    assert [client(visit, HOST, closed) for closed in (service, private)] == ["ECONNREFUSED"] * 2
    closed_in = host.container("--cap-add=NET_ADMIN", network=host.network("--internal"))
    closed_in.sh("ip route add default dev eth0")
    assert "switched" not in closed_in(visit, HOST, port, 2)
