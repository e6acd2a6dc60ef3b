"""A container's own routes and rules hold, from the moment of each change. So do those of Podman's namespace."""

import contextlib
import fcntl
import os
import socket
import struct
from socket import SOL_SOCKET

import pytest

from compliance.calls import ESTABLISHED, connect, start_connect, state
from compliance.cases import case, check_path, on_bypass, outside, publish, switched_case
from compliance.differences import RESET, SHAPED
from compliance.peers import arrivals, counting_server, passes, published_visit, talked
from compliance.tap import opens_connection_to_far
from harness.commands import change, execute, sh
from harness.net import (
    ECHO,
    FAR,
    FAR6,
    HOST,
    answer_all,
    attempt,
    background,
    dial,
    listener,
    new_port,
    ping,
    ready,
    switches,
    tcp,
    visit,
)
from harness.place import from_caller, on_far, on_host
from harness.servers import echo
from harness.testbed import KERNEL
from harness.wait import TIMEOUT, eventually, wait_for

CONTAINER = ["--cap-add=NET_ADMIN,NET_RAW,SYS_ADMIN", "--device=/dev/net/tun", *publish(8000)]
ROOTLESS = "podman unshare --rootless-netns"


def nft(hook, rule, family="inet", kind="filter"):
    table = f"table {family} own {{ chain own {{ type {kind} hook {hook} priority 0; {rule}; }}; }}"
    return f"nft '{table}'", f"nft delete table {family} own"


def in_netavarks(chain, rule):
    """The rule must end in `reject`, which none of netavark's does."""
    chain = f"inet netavark {chain}"
    handle = f"$(nft -a list chain {chain} | sed -n '/reject/s/.*handle //p')"
    return f"nft insert rule {chain} {rule}", f"nft delete rule {chain} handle {handle}"


def add(command, entry):
    return f"{command} add {entry}", f"{command} delete {entry}"


def iptables(program, rule):
    return f"{program} -A {rule}", f"{program} -D {rule}"


# Name: what to do and undo, and the address that it blocks.
BLOCKS = {
    "unreachable-route": (add("ip route", f"unreachable {FAR}"), FAR),
    "blackhole-route": (add("ip route", "blackhole 198.18.0.0/24"), FAR),
    "ipv6-route": (add("ip -6 route", f"prohibit {FAR6}"), FAR6),
    "route-of-a-mapped-address": (add("ip route", f"unreachable {FAR}"), f"::ffff:{FAR}"),
    "no-default-route": (("ip route save >/tmp/routes; ip route delete default", "ip route restore </tmp/routes"), FAR),
    "rule-by-address": (add("ip rule", f"to {FAR} prohibit"), FAR),
    "rule-by-port": (add("ip rule", f"ipproto tcp dport {ECHO} prohibit"), FAR),
    "rule-by-user": (add("ip rule", "uidrange 0-0 prohibit"), FAR),
    "ipv6-rule": (add("ip -6 rule", f"to {FAR6} prohibit"), FAR6),
    "nft-output": (nft("output", f"tcp dport {ECHO} reject with tcp reset"), FAR),
    "nft-ipv6": (nft("output", f"ip6 daddr {FAR6} tcp dport {ECHO} reject with tcp reset", "ip6"), FAR6),
    "nft-policy": (nft("output", "policy drop"), FAR),
    "nft-input": (nft("input", f"ip saddr {FAR} drop"), FAR),
    "nft-postrouting": (nft("postrouting", f"ip daddr {FAR} drop"), FAR),
    "nft-egress": (nft("egress device eth0", f"ip daddr {FAR} drop", "netdev"), FAR),
    "iptables-nft": ((iptables("iptables-nft", f"OUTPUT -d {FAR} -j REJECT")[0], "nft flush ruleset"), FAR),
    "ipsec-policy": (("ip xfrm policy add dir out dst 198.18.0.2 action block", "ip xfrm policy flush"), FAR),
}
ROOTLESS_BLOCKS = {
    "route": (add("ip route", f"unreachable {FAR}"), FAR),
    "rule": (add("ip rule", f"to {FAR} prohibit"), FAR),
    "nft": (nft("forward", f"ip daddr {FAR} reject"), FAR),
    "nft-ipv6": (nft("forward", f"ip6 daddr {FAR6} reject"), FAR6),
    "rule-in-netavarks-table": (in_netavarks("FORWARD", f"ip daddr {FAR} reject"), FAR),
    "rule-in-netavarks-isolation": (in_netavarks("NETAVARK-ISOLATION-1", f"ip daddr {FAR} reject"), FAR),
}


def in_rootless_namespace(script):
    on_host.run(*ROOTLESS.split(), "sh", "-ec", script)


@contextlib.contextmanager
def rootless_change(do, undo):
    in_rootless_namespace(do)
    try:
        yield
    finally:
        in_rootless_namespace(undo)


@contextlib.contextmanager
def blocked(name):
    """Gives the address that is blocked."""
    rootless = name.startswith("rootless-")
    (do, undo), address = ROOTLESS_BLOCKS[name.removeprefix("rootless-")] if rootless else BLOCKS[name]
    with (rootless_change if rootless else change)(do, undo):
        yield address


def assert_switching_resumes(address=FAR):
    assert eventually(on_bypass(), switches, address) == on_bypass()


@pytest.mark.parametrize("name", [*BLOCKS, *(f"rootless-{name}" for name in ROOTLESS_BLOCKS)])
@case({"new connection": False, "open connection": False})
def test_block(name):
    """Tells which connections still carry data."""
    assert_switching_resumes()
    opened = {address: talked(check_path(dial(address))) for address in (FAR, FAR6, f"::ffff:{FAR}")}
    with blocked(name) as address:
        new = visit(address, ECHO, 0.15) == "ping"
        still_open = eventually(False, passes, opened[address])
    assert_switching_resumes(address)
    return {"new connection": new, "open connection": still_open}


@pytest.mark.parametrize(
    ("name", "error"),
    [("unreachable-route", "EHOSTUNREACH"), ("rule-by-port", "EACCES"), ("nft-output", "ECONNREFUSED")],
)
@case(True)
def test_blocked_connect_gets_the_kernels_error(name, error):
    with blocked(name):
        return visit(FAR, ECHO) == error


@case(SHAPED(stock=("ETIMEDOUT", False), bypass=("ETIMEDOUT", True)))
def test_traffic_control():
    sock = talked(check_path(dial()))
    with change(*add("tc qdisc", "dev eth0 root pfifo limit 0")):
        return visit(FAR, ECHO, 0.15), passes(sock, seconds=TIMEOUT if on_bypass() else 0.3)


@case(RESET(stock="ping", bypass="reset"))
def test_open_connection_after_a_block_is_lifted():
    sock = talked(check_path(dial()))
    with blocked("unreachable-route"):
        if on_bypass():
            wait_for(lambda: state(sock) != ESTABLISHED)
    return "reset" if attempt(ping, sock) in ("ECONNRESET", "ECONNABORTED", "EPIPE") else ping(sock)


@pytest.mark.parametrize(
    "commands",
    [add("ip route", "unreachable 192.0.2.0/24"), add("ip address", "192.0.2.1/32 dev lo"), nft("output", "counter")],
    ids=["route", "address", "counter"],
)
@case("ping")
def test_harmless_change_leaves_connections_open(commands):
    sock = talked(check_path(dial()))
    with change(*commands):
        # The daemon has seen the change by the time that it has decided on this one.
        talked(dial())
        result = ping(sock)
    assert_switching_resumes()
    return result


@case("ECONNREFUSED")
def test_drop_of_new_connections_in_netavarks_chain():
    assert_switching_resumes()
    with rootless_change(*in_netavarks("FORWARD", f"ct state new ip daddr {FAR} reject")):
        return visit(FAR, ECHO)


def test_no_rule_of_netavarks_costs_the_switch(host):
    """With each kind of isolation and of published port, it writes every kind of rule that it has."""
    for isolation, address in ("strict", ""), ("true", f"{HOST}:"):
        network, first = host.network("--ipv6", f"--opt=isolate={isolation}", driver="bridge"), new_port()
        ports = f"{address}{first}-{new_port()}:80-81"
        host.container(f"-p{ports}", f"-p{ports}/udp", network=network)
    assert host.container()(switches)


@case(True)
def test_source_nat_of_netavark_2_does_not_cost_the_switch():
    """It writes this for a stock network with `outbound_addr4`."""
    chain = "inet netavark nv_0a1b2c3d_10_99_0_0_nm24"
    do = f"nft 'add chain {chain}; add rule {chain} ip daddr != 224.0.0.0/4 snat ip to {HOST}'"
    assert_switching_resumes()
    with rootless_change(do, f"nft flush chain {chain}; nft delete chain {chain}"):
        return switches() == on_bypass()


def passes_after_a_recheck(sock, control):
    """Whether `sock` still carries data once the daemon has checked it against the rules as they are now.

    The daemon checks all connections together, so the check has run once it resets `control`, which is over IPv6.
    """
    with change(*add("ip -6 route", f"prohibit {FAR6}")):
        assert not eventually(False, passes, control)
        # The daemon decides on this one only when the check is over.
        visit(FAR, ECHO, 0.15)
    return passes(sock, seconds=TIMEOUT)


OTHERS_RULES = {
    "icmp": nft("output", "ip protocol icmp drop"),
    "udp": nft("output", "meta l4proto { udp, udplite } drop"),
    "not-tcp": nft("input", "ip protocol != tcp drop"),
    "other-family": nft("output", "policy drop", "ip6"),
    "other-addresses": nft("input", "ip saddr { 192.0.2.7, 198.18.0.3-198.18.0.9, 203.0.113.0/24 } drop"),
    "other-ports": nft("output", f"tcp dport {ECHO + 1}-{ECHO + 100} drop"),
    "negation": nft("output", f"ip daddr != {FAR} ip daddr != 10.0.0.0/8 drop"),
    "other-direction": nft("input", f"tcp dport {ECHO} drop"),
    "accepted-first": nft("output", f"policy drop; ip daddr {FAR} accept"),
    "forwarded": nft("forward", "policy drop"),
    "iptables-icmp": ("iptables-nft -A OUTPUT -p icmp -j DROP", "nft flush ruleset"),
    "iptables-ports": ("iptables-nft -A INPUT -p tcp -m multiport --dports 22,80 -j REJECT", "nft flush ruleset"),
}


@pytest.mark.parametrize("name", OTHERS_RULES)
@case(True)
def test_rule_for_other_traffic_leaves_connections_open(name):
    assert_switching_resumes()
    sock, control = (talked(check_path(dial(address))) for address in (FAR, FAR6))
    with change(*OTHERS_RULES[name]):
        return passes_after_a_recheck(sock, control)


@pytest.mark.parametrize(
    ("flags", "others", "ban"),
    [("", "192.0.2.7", FAR), ("flags interval;", "198.18.0.3-198.18.0.9", "198.18.0.0-198.18.0.2")],
    ids=["addresses", "intervals"],
)
@case((True, False))
def test_ban_resets_only_the_banned(flags, others, ban):
    """As fail2ban does it: one rule, and then changes to a set."""
    assert_switching_resumes()
    sock, control = (talked(check_path(dial(address))) for address in (FAR, FAR6))
    do, undo = nft("input", "ip saddr @banned drop")
    with change(f"nft 'table inet own {{ set banned {{ type ipv4_addr; {flags} }}; }}'; {do}", undo):
        sh(f"nft add element inet own banned '{{ {others} }}'")
        spared = passes_after_a_recheck(sock, control)
        sh(f"nft add element inet own banned '{{ {ban} }}'")
        return spared, eventually(False, passes, sock)


@case(True)
def test_set_too_large_to_read_counts_as_a_ban():
    assert_switching_resumes()
    sock, control = (talked(check_path(dial(address))) for address in (FAR, FAR6))
    do, undo = nft("input", "ip saddr @banned drop")

    def ban_strangers(batches):
        for batch in batches:
            addresses = ",".join(f"100.{64 + batch}.{number >> 8}.{number & 255}" for number in range(4000))
            execute(["nft", "-f-"], f"add element inet own banned {{ {addresses} }}\n").check()

    with change("nft 'table inet own { set banned { type ipv4_addr; }; }'", undo):
        ban_strangers(range(8))
        sh(do)
        assert passes_after_a_recheck(sock, control)
        ban_strangers([8])
        kept = eventually(not on_bypass(), passes, sock)
    assert_switching_resumes()
    return kept != on_bypass()


@switched_case(("ping", "EHOSTUNREACH"))
def test_unrelated_route_does_not_cost_the_switch():
    with change(*add("ip -6 route", f"unreachable {FAR6}")):
        return visit(FAR, ECHO), visit(FAR6, ECHO)


@case(("ping", "EACCES"))
def test_rule_by_mark():
    with change(*add("ip rule", "fwmark 7 prohibit")):
        marked = tcp()
        marked.setsockopt(SOL_SOCKET, socket.SO_MARK, 7)
        return visit(FAR, ECHO), connect(marked, FAR, ECHO)


@case(("ping", "EACCES"))
def test_rule_for_one_user():
    with change(*add("ip rule", "uidrange 1234-1234 prohibit")):
        allowed = visit(FAR, ECHO)
        os.seteuid(1234)
        try:
            return allowed, visit(FAR, ECHO)
        finally:
            os.seteuid(0)


@case("proxy")
def test_redirect_to_a_sidecar_proxy():
    answer_all(listener(15001), "proxy")
    with change(*nft("output", f"tcp dport {ECHO} redirect to 15001", kind="nat")):
        return visit(FAR, ECHO)


@case("local")
def test_address_of_far_on_the_containers_own_interface():
    answer_all(listener(ECHO), "local")
    with change(*add("ip address", f"{FAR}/32 dev lo")):
        return visit(FAR, ECHO)


@case(["pong", "dropped", "pong"])
def test_firewall_guards_a_published_port():
    answer_all(listener())
    results = [on_far(published_visit)]
    with change(*nft("input", "tcp dport 8000 reject with tcp reset")):
        results.append(on_far(published_visit))
    return [*results, on_far(published_visit)]


def open_and_probe():
    sock = talked(dial(HOST, outside(8000)))
    yield
    from_caller()
    yield eventually(False, passes, sock)


@case(False)
def test_firewall_resets_a_published_ports_open_connection():
    assert_switching_resumes()
    server = listener()
    background(lambda: attempt(echo, check_path(server.accept()[0])))
    with on_far.serve(open_and_probe) as visitor, change(*nft("input", "tcp dport 8000 drop")):
        visitor.send("probe")
        return visitor.result()


def tunnel():
    """A tun device that takes all IPv4 traffic, as OpenVPN and wg-quick arrange it. It ends when it is closed."""
    tunsetiff, tun_without_header = 0x400454CA, 0x1001
    device = open("/dev/net/tun", "r+b", buffering=0)  # noqa: SIM115
    fcntl.ioctl(device, tunsetiff, struct.pack("16sH22x", b"tun0", tun_without_header))
    sh("ip address add 10.8.0.2/24 dev tun0; ip link set tun0 up")
    return device


def enters(device, port):
    """Whether a new connection to far goes into the tunnel."""
    with start_connect(port)[0]:
        while ready(device):
            if opens_connection_to_far(device.read(2000)):
                return True
    return False


@pytest.mark.parametrize(
    ("do", "undo"),
    [
        ("ip route add 0.0.0.0/1 dev tun0; ip route add 128.0.0.0/1 dev tun0", ":"),
        (
            """ip route add default dev tun0 table 51820; ip rule add not fwmark 51820 table 51820
               ip rule add table main suppress_prefixlength 0""",
            "ip rule delete table 51820; ip rule delete table main suppress_prefixlength 0",
        ),
    ],
    ids=["openvpn", "wg-quick"],
)
@case((True, True, "blocked", 0))
def test_vpn_with_a_kill_switch_does_not_leak(do, undo):
    kill_switch = nft("output", 'oifname != { "lo", "tun0" } reject')
    with on_far.serve(counting_server) as server, tunnel() as device, change(do, undo):
        results = [enters(device, server.first)]
        with change(*kill_switch):
            results.append(enters(device, server.first))
            device.close()
            results.append("leaked" if visit(FAR, server.first, 0.2) == "pong" else "blocked")
        return *results, arrivals(server)


@case(("ENETUNREACH", "pong", "dropped"))
def test_nested_namespace():
    """It has no way out, and its listener is not the one that is published."""
    os.unshare(os.CLONE_NEWNET)
    sh("ip link set lo up")
    answer_all(listener())
    return visit(FAR, ECHO), visit("127.0.0.1", 8000), on_far(published_visit)


@case(("ENETUNREACH", "ping"))
def test_the_sockets_namespace_counts_and_not_the_threads():
    home, outer = os.open("/proc/self/ns/net", os.O_RDONLY), tcp()
    os.unshare(os.CLONE_NEWNET)
    inner = tcp()
    outer.connect((FAR, ECHO))
    os.setns(home, os.CLONE_NEWNET)
    return connect(inner, FAR, ECHO), ping(outer)


def behind_legacy_rules(program, address):
    sock = talked(check_path(dial(address)))
    with change(*iptables(program, f"OUTPUT -p tcp --dport {ECHO} -j REJECT --reject-with tcp-reset")):
        during = visit(address, ECHO), eventually(False, passes, sock)
    return *during, visit(address, ECHO)


@pytest.mark.parametrize(("program", "address"), [("iptables-legacy", FAR), ("ip6tables-legacy", FAR6)])
def test_legacy_iptables(host, network, program, address):
    """In a container of its own, since a namespace keeps a legacy table for ever."""
    if KERNEL:
        # A container cannot load them.
        host.root.run("modprobe", "--all", "iptable_filter", "ip6table_filter")
    box = host.container("--cap-add=NET_ADMIN,NET_RAW", f"--env=COMPLIANCE_NETWORK={network}", network=network)
    assert box(behind_legacy_rules, program, address) == ("ECONNREFUSED", False, "ping")
