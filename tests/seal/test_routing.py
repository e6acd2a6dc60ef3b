"""Switched connections go where the host would send them. Each test runs with the seal, and with the pin."""

import socket

import pytest

from compliance.peers import passes
from harness.control import ctl
from harness.net import ECHO, FAR, attempt, dial, listener, new_port, ping, ready, switched, switches, visit
from harness.place import from_caller
from harness.scope import defer
from harness.servers import answering, echoing, reporting
from harness.wait import eventually
from podman.checks import configure

# An address of far's that only a default route leads to, and a second subnet on the wire, which stands for a VPN.
BEYOND, VPN_HOST, VPN_ROUTER = "198.19.2.1", "198.19.3.1", "198.19.3.2"
PROFILES = {"seal": [], "pin": ["--security-opt=seccomp=unconfined"]}


@pytest.fixture(params=PROFILES)
def guard(request):
    return request.param


def change(place, do, undo):
    place.sh(do)
    defer(place.sh, undo)


@pytest.fixture(scope="module", autouse=True)
def beyond(far, spare):
    addresses = f"ip address {{0}} {BEYOND}/32 dev lo; ip address {{0}} {VPN_ROUTER}/24 dev eth0"
    change(far, addresses.format("add"), addresses.format("del"))


def link_up(host, address=VPN_HOST):
    """With loose reverse-path filtering, as systemd sets it. It shares eth0's wire, so its ARP keeps to its address."""
    host.root.sh(f"""ip link add vpn0 address 02:00:00:00:77:01 up link eth0 type macvlan
        ip address add {address}/24 dev vpn0 metric 600
        sysctl -q net.ipv4.conf.vpn0.rp_filter=2 net.ipv4.conf.eth0.rp_filter=2
        sysctl -q net.ipv4.conf.vpn0.arp_announce=2 net.ipv4.conf.vpn0.arp_ignore=1""")
    defer(host.root.run, "ip", "link", "del", "vpn0", check=False)


def firewall(host, chains):
    host.root.run("nft", f"table ip test {{ {chains} }}")
    defer(host.root.run, "nft", "delete table ip test")


def sources(place, port):
    """The addresses from which its connections arrive at BEYOND."""
    return {place(visit, BEYOND, port).split()[-1] for _ in range(3)}


def holding(address, port):
    """Yield whether a connection is switched, and then whether it is open or reset, each time that it is told to."""
    with dial(address, port) as sock:
        assert ping(sock) == "ping"
        yield switched(sock)
        while from_caller():
            yield "open" if passes(sock, seconds=20) else attempt(sock.getpeername)


def state(job):
    job.send(True)
    return job.result()


def test_firewall_marks_choose_the_route(spare, far, guard):
    far.serve(reporting, port := new_port())
    link_up(spare)
    box = spare.container(*PROFILES[guard])
    assert sources(box, port) == {spare.address}
    firewall(
        spare,
        f"""chain out {{ type route hook output priority -150; ip daddr {BEYOND} meta mark set 7; }};
        chain post {{ type nat hook postrouting priority 100; meta mark 7 masquerade; }};""",
    )
    spare.root.sh(f"ip route add default via {VPN_ROUTER} table 77")
    change(spare.root, "ip rule add priority 77 fwmark 7 lookup 77", "ip rule del priority 77")
    assert (sources(box, port), box(switches, BEYOND)) == ({VPN_HOST}, guard == "seal")
    assert ctl(spare, "explain", box.name, f"{BEYOND}:{port}")["reason"] == {"seal": None, "pin": "pin"}[guard]


def test_a_vpn_that_comes_up_takes_over_open_connections(spare, guard):
    link_up(spare)
    held = spare.container(*PROFILES[guard]).serve(holding, BEYOND, ECHO)
    firewall(
        spare, f"chain out {{ type filter hook postrouting priority 0; oifname vpn0 ip daddr {BEYOND} counter; }};"
    )
    spare.root.sh(f"ip route add {BEYOND} via {VPN_ROUTER}")
    want = {"seal": "open", "pin": "ENOTCONN"}[guard]
    assert (held.first, eventually(want, state, held)) == (True, want)
    assert guard == "pin" or "packets 0 " not in spare.root.out("nft", "list table ip test")


def test_an_interface_that_returns(spare, far, guard):
    def connect_vpn():
        link_up(spare)
        spare.root.sh(f"ip route add {BEYOND} via {VPN_ROUTER}")

    connect_vpn()
    box = spare.container(f"-p{(port := new_port())}:8000", *PROFILES[guard])
    box.serve(echoing, 8000, "0.0.0.0")
    outbound, inbound = box.serve(holding, BEYOND, ECHO), far.serve(holding, VPN_HOST, port)
    spare.root.sh("ip link del vpn0")
    connect_vpn()
    want = {"seal": "open", "pin": "ENOTCONN"}[guard]
    assert (outbound.first, eventually(want, state, outbound), eventually(want, state, inbound)) == (True, want, want)


def test_a_multipath_route(spare, guard):
    link_up(spare)
    route = f"ip route add {BEYOND} nexthop via {FAR} nexthop via {VPN_ROUTER}"
    change(spare.root, route, f"ip route del {BEYOND}")
    box = spare.container(*PROFILES[guard])
    assert {box(switches, BEYOND) for _ in range(8)} == {guard == "seal"}


def test_two_adapters_on_one_subnet(spare, far, guard):
    """Far sends the cable's packets to the other adapter, which has answered its ARP request first."""
    link_up(spare, "198.18.0.44")
    change(
        far,
        f"ip neighbour replace {spare.address} lladdr 02:00:00:00:77:01 dev eth0",
        f"ip neighbour del {spare.address} dev eth0",
    )
    box = spare.container(f"-p{(port := new_port())}:8000", *PROFILES[guard])
    box.serve(reporting, 8000)
    want = {"seal": (True, f"switched {FAR}"), "pin": (False, f"unswitched {FAR}")}[guard]
    assert (box(switches), far(visit, spare.address, port)) == want


def test_the_hosts_redirect_to_a_transparent_proxy(spare):
    spare.user.serve(answering, proxy := new_port(), "proxy", ["127.0.0.1"])
    rule = f"ip daddr {BEYOND} tcp dport {ECHO} redirect to :{proxy}"
    firewall(spare, f"chain out {{ type nat hook output priority -100; {rule}; }};")
    box = spare.container()
    assert box(visit, BEYOND, ECHO) == "proxy"
    assert ctl(spare, "status")["containers"][0]["counts"]["switched_out"] == 1


def segment_sizes():
    """Of a switched connection each way, which the other end's offer limits too."""
    with listener() as server:
        yield
        assert ready(server)
        socks = dial(), server.accept()[0]
    assert all(map(switched, socks))
    yield [sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) for sock in socks]


@pytest.mark.parametrize("options, fits", [([], False), (["--opt=mtu=1300"], True)])
def test_the_networks_mtu_limits_segments(spare, far, guard, options, fits):
    box = spare.container(f"-p{(port := new_port())}:8000", *PROFILES[guard], network=spare.network(*options))
    with box.serve(segment_sizes) as sizes, far.start(visit, spare.address, port):
        assert [size <= 1300 - 40 for size in sizes.result()] == [fits] * 2


@pytest.mark.parametrize("options", [f'"--outbound", "{VPN_HOST}"', '"--outbound-if4=vpn0"'])
def test_pastas_options_choose_the_source(spare, far, options):
    far.serve(reporting, port := new_port())
    link_up(spare)
    spare.root.sh(f"ip route add default via {VPN_ROUTER} metric 600")
    configure(spare, f"[network]\npasta_options = [{options}]\n")
    box = spare.container()
    assert (sources(box, port), box(switches, BEYOND)) == ({VPN_HOST}, True)


@pytest.mark.parametrize(
    "options, address",
    [(f'"--map-host-loopback", "{BEYOND}"', BEYOND), (f'"--map-guest-addr", "{BEYOND}"', BEYOND), ('"--map-gw"', FAR)],
)
def test_an_address_that_pasta_maps_is_not_sent_to_the_wire(spare, far, options, address):
    far.serve(answering, port := new_port(), "far")
    spare.user.serve(answering, port, "host")
    configure(spare, f"[network]\npasta_options = [{options}]\n")
    box = spare.container()
    assert (box(visit, address, port), box(visit, VPN_ROUTER, port)) == ("host", "far")
    assert ctl(spare, "explain", box.name, f"{address}:{port}")["reason"] == "pasta"
