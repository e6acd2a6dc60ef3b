"""The paths that are measured. Each places a contender's client and server, and starts the given services."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from contenders import BYPASSD, HOST, NO_PORTS, ROOTFUL, Contender, Endpoint
from hosts import FAR_IP, A, B, C, D, Host, user
from mesh import node
from shell import Shell, far_shell, shell
from workloads import SERVICES, ClientServer, serve

Path = Callable[[Contender, Sequence[str]], AbstractContextManager[ClientServer]]
PORTS = (range(first, first + len(SERVICES)) for first in itertools.count(20_000, len(SERVICES)))
ECHO = ["echo"]


def set_up(client: Shell, server: Endpoint, services: Sequence[str], ports: range | None = None) -> ClientServer:
    first_port = (ports or next(PORTS))[0]
    serve(server.shell, first_port, services)
    return ClientServer(client, server.shell, server.ip, first_port)


@contextmanager
def outbound(contender: Contender, services: Sequence[str]) -> Iterator[ClientServer]:
    with far_shell() as server, contender.container() as client:
        yield replace(set_up(client.shell, Endpoint(server, FAR_IP), services), wrapper=contender.wrapper)


@contextmanager
def published(contender: Contender, services: Sequence[str]) -> Iterator[ClientServer]:
    ports = next(PORTS)
    with contender.container(ports) as server, far_shell() as client:
        yield set_up(client, replace(server, ip=contender.host.ip), services, ports)


@contextmanager
def loopback(contender: Contender, services: Sequence[str]) -> Iterator[ClientServer]:
    with published(contender, services) as from_far, shell(user.command(), user) as client:
        yield replace(from_far, client=client, ip="127.0.0.1")


@contextmanager
def neighbours(contender: Contender, services: Sequence[str]) -> Iterator[ClientServer]:
    with contender.container() as server, contender.container() as client:
        yield set_up(client.shell, server, services)


def vxlan_end(host: Host, half: int) -> Contender:
    """Both hosts have the same subnet, and each gives out one half of it."""
    subnet = "--subnet=10.91.0.0/24", f"--ip-range=10.91.0.{half}/25", f"--gateway=10.91.0.{half + 1}"
    creation = *subnet, "--opt=mtu=1450", "--interface-name=overlay", "--disable-dns"
    return replace(ROOTFUL, name="vxlan", network="overlay", creation=creation, host=host)


VXLAN, MESH = vxlan_end(B, 0), node(A)
# A switch at each end and nothing else: what a multinode network could reach with no node port and no ticket.
PUBLISHED = replace(BYPASSD, name="published")
OTHER_END = {
    HOST: replace(HOST, host=C),
    PUBLISHED: replace(PUBLISHED, host=C),
    VXLAN: vxlan_end(D, 128),
    MESH: node(C),
}


@contextmanager
def across(contender: Contender, services: Sequence[str]) -> Iterator[ClientServer]:
    other = OTHER_END[contender]
    ports = next(PORTS)
    with other.container(ports if contender is PUBLISHED else NO_PORTS) as server, contender.container() as client:
        if contender is VXLAN:
            for here, there in (contender.host, other.host), (other.host, contender.host):
                tunnel = f"type vxlan id 1 remote {there.ip} dstport 4789 dev eth0"
                here.root.sh(f"ip link add tunnel up master overlay {tunnel}")
        yield set_up(client.shell, replace(server, ip=C.ip) if contender is PUBLISHED else server, services, ports)
