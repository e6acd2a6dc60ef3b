"""What a network forbids stays forbidden, with either driver."""

import pytest

from harness.net import ECHO, FAR, HOST, new_port, own_addresses, switches, visit
from harness.servers import answering, reporting

pytestmark = pytest.mark.parametrize("driver", ["bridge", "bypass"])


def test_internal_network_has_no_way_out_and_gets_no_host_socket(host, far, driver):
    port = new_port()
    box = host.container(f"-p{port}:8000", "--cap-add=NET_ADMIN", network=host.network("--internal", driver=driver))
    box.serve(reporting, 8000)
    assert box(visit, FAR, ECHO) == "ENETUNREACH"
    assert far(visit, HOST, port) == "unswitched " + {"bridge": "container", "bypass": FAR}[driver]
    box.sh("ip route add default via $(ip -o -4 route | sed 's,0/24 .*,1,')")
    assert box(visit, FAR, ECHO, 0.3) != "ping"


def test_no_default_route(host, driver):
    network = host.network("-o", "no_default_route=1", driver=driver)
    box = host.container("--cap-add=NET_ADMIN", network=network)
    assert box(visit, FAR, ECHO) == "ENETUNREACH"
    gateway = host.podman("network", "inspect", "--format={{(index .Subnets 0).Gateway}}", network)
    box.run("ip", "route", "add", FAR, "via", gateway)
    assert box(switches) == (driver == "bypass")


def test_isolated_networks_do_not_reach_each_other(host, driver):
    networks = [host.network("-o", "isolate=true", driver=driver) for _ in range(2)]
    server, stranger, neighbour = (host.container(network=networks[number]) for number in (0, 1, 0))
    server.serve(answering, 8000)
    [address] = server(own_addresses)
    assert neighbour(visit, address, 8000) == "pong"
    assert stranger(visit, address, 8000, 0.3) == "ETIMEDOUT"
    assert stranger(switches) == (driver == "bypass")
