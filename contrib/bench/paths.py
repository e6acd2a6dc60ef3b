"""The paths that are measured. Each places a contender's client and server, and starts the given services."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache

from contenders import BYPASSD, HOST, NO_PORTS, ROOTFUL, Contender, Endpoint
from hosts import FAR_IP, A, B, C, D, Host, user
from mesh import encrypted_node, node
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


def wireguard_end(host: Host, number: int) -> Contender:
    creation = f"--subnet=10.92.{number}.0/24", "--opt=mtu=1420", "--disable-dns"
    return replace(ROOTFUL, name="wireguard-go", network="wireguard", creation=creation, host=host)


def join_by_vxlan(hosts: Sequence[Host]) -> None:
    for here, there in itertools.permutations(hosts):
        here.root.sh(f"ip link add tunnel up master overlay type vxlan id 1 remote {there.ip} dstport 4789 dev eth0")


@cache
def join_by_wireguard(*hosts: Host) -> None:
    """Each host gets the last address of its bridge's subnet, which netavark masquerades its containers as."""
    start = "podman run --detach --name=wg --network=host --cap-add=NET_ADMIN --device=/dev/net/tun apps"
    for host in hosts:
        host.root.sh(f"{start} wireguard-go --foreground wg0")
    keys = [host.root.sh("podman exec wg sh -c 'umask 077; wg genkey | tee /key | wg pubkey'") for host in hosts]
    for own, other in (0, 1), (1, 0):
        peer = f"peer {keys[other]} endpoint {hosts[other].ip}:51820 allowed-ips 10.92.{other}.0/24"
        hosts[own].root.sh(f"""until podman exec wg wg set wg0 listen-port 51820 private-key /key {peer}; do :; done
            ip address add 10.92.{own}.254/32 dev wg0; ip link set wg0 up; ip route add 10.92.{other}.0/24 dev wg0""")


VXLAN, WIREGUARD, MESH, ENCRYPTED = vxlan_end(B, 0), wireguard_end(B, 0), node(A), encrypted_node(A)
# A switch at each end and nothing else: what a multinode network could reach with no node port and no ticket.
PUBLISHED = replace(BYPASSD, name="published")
OTHER_END = {
    HOST: replace(HOST, host=C),
    PUBLISHED: replace(PUBLISHED, host=C),
    VXLAN: vxlan_end(D, 128),
    WIREGUARD: wireguard_end(D, 1),
    MESH: node(C),
    ENCRYPTED: encrypted_node(C),
}


@contextmanager
def across(contender: Contender, services: Sequence[str]) -> Iterator[ClientServer]:
    other = OTHER_END[contender]
    ports = next(PORTS)
    with other.container(ports if contender is PUBLISHED else NO_PORTS) as server, contender.container() as client:
        if contender is VXLAN:
            join_by_vxlan([contender.host, other.host])
        if contender is WIREGUARD:
            join_by_wireguard(contender.host, other.host)
        yield set_up(client.shell, replace(server, ip=C.ip) if contender is PUBLISHED else server, services, ports)
