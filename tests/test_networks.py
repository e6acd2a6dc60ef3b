"""The plugin and the hook: what `podman network create -d bypass` takes, and which containers get traps."""

import errno
import ipaddress
import json
import signal
import socket
from pathlib import Path

import pytest

from harness import commands
from harness.host import IMAGE, UNIT
from harness.net import (
    ECHO,
    FAR,
    FAR6,
    attempt,
    dial,
    listener,
    new_port,
    own_addresses,
    ping,
    resolve,
    switched,
    switches,
    tcp,
    visit,
)
from harness.scope import defer
from harness.servers import answering, reporting
from harness.wait import eventually

NETWORK_FILES = "/home/dev/.local/share/containers/storage/networks"
UNITS = UNIT, "bypassd.socket"


def definition(host, name):
    return json.loads(host.podman("network", "inspect", name))[0]


def subnets(host, name):
    return [ipaddress.ip_network(entry["subnet"]) for entry in definition(host, name)["subnets"]]


def refusal(host, *command):
    result = host.user.run("podman", *command, check=False)
    assert result.returncode, f"{result.command} did not fail"
    return result.stderr


def seccomp(box):
    """The profile that the runtime was given."""
    return json.loads(box.host.user.out("cat", box.inspect()["OCIConfigPath"]))["linux"].get("seccomp")


def trapped(box):
    rules = (seccomp(box) or {}).get("syscalls", [])
    return {name for rule in rules if rule["action"] == "SCMP_ACT_NOTIFY" for name in rule["names"]}


def test_options_are_stored_in_one_spelling(host):
    typed = "MODE=Egress", "exclude=192.0.2.7 10.1.2.3/8", "Isolate=1", "com.docker.network.driver.mtu=9000"
    stored = definition(host, host.network(*(f"--opt={option}" for option in typed)))
    assert stored["options"] == {
        "mode": "egress",
        "exclude": "192.0.2.7/32,10.0.0.0/8",
        "isolate": "true",
        "mtu": "9000",
        "io.bypassd.format": "1",
    }


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--opt=mode=fats", 'mode "fats" is not one of off, egress, full'),
        ("--opt=speed=high", 'option "speed" is not one of mode, exclude, outbound_interface, loopback, local'),
        ("--opt=exclude=10.0.0.0/33", 'exclude "10.0.0.0/33" is not an address or a range'),
        ("--opt=outbound_interface=eht0", '"eht0" is not one of this host\'s interfaces: eth0'),
        ("--opt=mtu=big", 'mtu "big" is not a number'),
        ("--subnet=10.88.3.0/24", "already used by Podman's default network"),
        ("--subnet=198.18.0.0/16", "already used by the host's interface eth0"),
        ("--interface-name=bypass1", "already used by network fast"),
    ],
)
def test_a_wrong_option_is_refused_by_name(host, argument, words):
    assert words in refusal(host, "network", "create", "--driver=bypass", argument, "wrong")
    assert "wrong" not in host.podman("network", "ls", "--quiet").split()


def test_neither_driver_takes_a_subnet_or_a_bridge_of_the_other(host):
    names = ["stock", "fast", *(host.network("--ipv6", driver=driver) for driver in ("bypass", "bridge", "bypass"))]
    assert len({definition(host, name)["network_interface"] for name in names}) == len(names)
    assert len({subnet for name in names for subnet in subnets(host, name)}) == 2 * len(names)
    for driver, other in ("bypass", "stock"), ("bridge", "fast"):
        taken = f"--subnet={subnets(host, other)[0]}"
        assert "already used" in refusal(host, "network", "create", f"--driver={driver}", taken, "wrong")


def test_a_subnet_comes_from_the_configured_pools_and_avoids_the_hosts_routes(host):
    pools = '[network]\ndefault_subnet_pools = [{base = "172.29.0.0/16", size = 26}]\n'
    environment = {"CONTAINERS_CONF_OVERRIDE": host.user.write("/tmp/pools.conf", pools)}
    host.root.run("ip", "route", "add", "172.29.0.0/24", "via", FAR)
    defer(host.root.run, "ip", "route", "del", "172.29.0.0/24")
    defer(host.podman, "network", "rm", host.podman("network", "create", "-dbypass", "pooled", env=environment))
    assert subnets(host, "pooled") == [ipaddress.ip_network("172.29.1.0/26")]


def test_a_network_of_a_newer_format_is_refused_in_clear_words(host):
    name = host.network()
    host.user.run("sed", "-i", '/io.bypassd.format/s/"1"/"3"/', f"{NETWORK_FILES}/{name}.json")
    assert "upgrade bypassd" in refusal(host, "run", "--rm", f"--network={name}", IMAGE, "true")


def test_names_aliases_and_fixed_addresses(host):
    fixed = {"10.77.0.9", "fd77::9"}
    name = host.network("--subnet=10.77.0.0/24", "--subnet=fd77::/64")
    server = host.container("--ip=10.77.0.9", "--ip6=fd77::9", "--network-alias=db", network=name)
    server.serve(answering, 8000)
    client = host.container(network=name)
    assert set(server(own_addresses)) == fixed
    assert [eventually(fixed, client, resolve, name) for name in (server.name, "db")] == [fixed] * 2
    assert [client(visit, address, 8000) for address in fixed] == ["pong", "pong"]
    assert client(switches, FAR) and client(switches, FAR6)
    server.remove()
    assert "db" not in host.user.sh(f"cut -d' ' -f4 $XDG_RUNTIME_DIR/containers/networks/aardvark-dns/{name}").split(
        ","
    )


def name_server(address):
    """Answer every question for an IPv4 address with `address`, and every other with nothing."""
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((FAR, 53))
    yield
    while True:
        query, client = server.recvfrom(4096)
        question = query[12 : query.index(b"\0", 12) + 5]
        wanted = question.endswith(b"\0\1\0\1")
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address) if wanted else b""
        server.sendto(query[:2] + b"\x81\x80\0\1\0" + bytes([wanted]) + bytes(4) + question + record, client)


def test_dns_servers_of_a_container_and_of_a_network_are_asked(host, far):
    far.serve(name_server, "192.0.2.53")
    for box in (
        host.container(f"--dns={FAR}"),
        host.container(network=host.network(f"--dns={FAR}")),
        host.container(f"--dns={FAR}", network=host.network("--disable-dns")),
    ):
        assert eventually({"192.0.2.53"}, box, resolve, "elsewhere.test.") == {"192.0.2.53"}


def test_a_container_on_three_networks_has_its_name_on_each(host):
    networks = "stock", "fast", host.network()
    box = host.container(*(f"--network={name}" for name in networks), network=None)
    box.serve(answering, 8000)
    for name in networks:
        assert host.container(network=name)(visit, box.name, 8000) == "pong"


def test_a_start_that_fails_on_one_network_leaves_nothing_on_the_others(host):
    good = [host.network() for _ in range(3)]
    broken = host.network("--opt=mode=unmanaged", "--interface-name=missing")
    joining = (f"--network={name}" for name in (*good, broken))
    assert "must already exist" in refusal(host, "run", "--rm", *joining, IMAGE, "true")
    links = host.podman("unshare", "--rootless-netns", "ip", "-brief", "link")
    assert not [name for name in good if f"{definition(host, name)['network_interface']} " in links]


def test_the_bridges_own_options_apply(host):
    options = "--opt=mtu=1400", "--opt=metric=77", "--interface-name=mine", "--route=192.0.2.0/24,10.78.0.7"
    addresses = "--subnet=10.78.0.0/24", "--gateway=10.78.0.254", "--ip-range=10.78.0.128/26"
    box = host.container(network=host.network(*options, *addresses))
    assert box(own_addresses) == ["10.78.0.129"]
    assert box.out("cat", "/sys/class/net/eth0/mtu") == "1400"
    routes = {route["dst"]: route for route in json.loads(box.out("ip", "-json", "route"))}
    assert (routes["default"]["gateway"], routes["default"]["metric"]) == ("10.78.0.254", 77)
    assert routes["192.0.2.0/24"]["gateway"] == "10.78.0.7"
    assert "10.78.0.254" in host.podman("unshare", "--rootless-netns", "ip", "address", "show", "mine")
    assert box(switches)


@pytest.mark.parametrize("argument", ["--internal", "--opt=no_default_route=1"])
def test_a_network_without_a_way_out_has_none(host, argument):
    assert host.container(network=host.network(argument))(visit, FAR, ECHO) == "ENETUNREACH"


def test_mode_off_and_the_annotation_leave_the_profile_as_it_is(host):
    stock = seccomp(host.container(network="stock"))
    for box in (
        host.container(network=host.network("--opt=mode=off")),
        host.container("--annotation=io.bypassd.mode=OFF"),
        host.container("--annotation=io.bypassd.mode=nope", "--userns=keep-id"),
    ):
        assert seccomp(box) == stock
        assert not box(switches)


def test_accept_is_trapped_only_where_published_ports_are_switched(host):
    always = {"connect", "bind", "listen", "getsockname", "epoll_create", "epoll_create1"}
    always |= {"sendto", "sendmsg", "sendmmsg", "socketcall", "setsockopt", "seccomp", "landlock_restrict_self"}
    assert trapped(host.container(f"-p{new_port()}:53/udp")) == always
    assert trapped(host.container(f"-p{new_port()}:80", network=host.network("--opt=mode=egress"))) == always
    assert trapped(host.container(f"-p{new_port()}:80", "--userns=keep-id")) == always | {
        "accept",
        "accept4",
        "getpeername",
    }


def test_exclude_keeps_its_ranges_on_the_bridge(host):
    box = host.container(network=host.network("--ipv6", f"--opt=exclude={FAR}"))
    assert [box(switches, address) for address in (FAR, f"::ffff:{FAR}", FAR6)] == [False, False, True]


def test_outbound_interface_carries_the_connections(host, far):
    near, other = (f"testbed-{host.testbed.name}-{machine}" for machine in (host.name, "far"))
    commands.sh(f"ip -n {near} link add second up type veth peer second netns {other}")
    defer(commands.sh, f"ip -n {near} link delete second")
    commands.sh(f"""
        ip -n {other} link set second up
        ip -n {other} address add 198.18.9.2/24 dev second
        ip -n {near} address add 198.18.9.1/24 dev second
        ip -n {near} route add default via 198.18.9.2 metric 500""")
    port = new_port()
    far.serve(reporting, port)
    box = host.container(network=host.network("--opt=outbound_interface=second"))
    assert box(visit, FAR, port).split()[1] == "198.18.9.1"


def with_profile(host, *rules):
    """A container whose profile denies what the rules say, and allows the rest."""
    denials = [{"action": "SCMP_ACT_ERRNO", "errnoRet": errno.EACCES, **rule} for rule in rules]
    path = host.user.write("/tmp/profile.json", json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": denials}))
    return host.container(f"--security-opt=seccomp={path}")


def restricted_calls():
    with dial() as sock:
        assert ping(sock) == "ping"
        return (
            switched(sock),
            attempt(listener),
            attempt(Path("/tmp/new").mkdir),
            attempt(tcp(FAR6).connect, (FAR6, ECHO)),
        )


def test_a_custom_profile_keeps_its_denials(host):
    box = with_profile(host, {"names": ["listen", "mkdir", "mkdirat"]})
    assert box(restricted_calls) == (True, "EACCES", "EACCES", "ok")


def test_a_profile_that_a_trap_would_weaken_runs_unswitched(host):
    ipv6_length = {"index": 2, "op": "SCMP_CMP_EQ", "value": 28}
    box = with_profile(host, {"names": ["connect"], "args": [ipv6_length]})
    assert box(restricted_calls) == (False, "ok", "ok", "EACCES")


def test_a_container_without_a_profile_is_switched(host):
    assert host.container("--security-opt=seccomp=unconfined")(switches)


@pytest.fixture
def frozen_daemon(host):
    """A daemon that takes connections and never answers."""
    host.systemctl("start", UNIT)
    pid = host.daemon_pid()
    host.user.run("kill", f"-{signal.SIGSTOP:d}", pid)
    defer(host.user.run, "kill", f"-{signal.SIGCONT:d}", pid)


def waiting_clients(host):
    sockets = host.user.sh("ss -Hxl src $XDG_RUNTIME_DIR/bypassd/podman.sock")
    return int(sockets.split()[2])


@pytest.mark.usefixtures("frozen_daemon")
def test_containers_on_other_networks_never_reach_the_daemon(host):
    for args in ["--network=stock"], ["--network=stock", "--userns=keep-id"], ["--network=pasta"], ["--network=host"]:
        box = host.container(*args, network=None)
        assert not trapped(box) and box(visit, FAR, ECHO) == "ping"
    assert waiting_clients(host) == 0


def test_rootful_podman_gets_a_plain_bridge(host):
    # In a network namespace of its own, so that its firewall rules do not stay on the host.
    script = """
        root=$(mktemp -d)
        ln -s usr/bin usr/lib usr/lib64 "$root"
        podman network create --driver=bypass --disable-dns rooted >/dev/null
        trap 'podman network rm --force rooted >/dev/null; rm -r "$root"' EXIT
        podman create --name=rooted --network=rooted -v/usr:/usr:ro --rootfs "$root" ip -brief address >/dev/null
        podman start --attach rooted
        cat "$(podman inspect --type=container --format={{.OCIConfigPath}} rooted)"
    """
    result = host.root.run("unshare", "--net", "sh", "-ec", script)
    assert "10.89.0.2/24" in result.stdout and "SCMP_ACT_ALLOW" in result.stdout
    assert "SCMP_ACT_NOTIFY" not in result.stdout and "bypassd" not in result.stderr


def test_without_a_daemon_a_bypass_network_is_a_stock_bridge_and_says_so(host):
    defer(host.systemctl, "start", *UNITS)
    host.systemctl("mask", "--runtime", "--now", *UNITS)
    defer(host.systemctl, "unmask", "--runtime", *UNITS)
    box = host.planned_container()
    started = host.user.run(
        "podman", "run", "-d", f"--name={box.name}", "--network=fast", "-v/share:/share", IMAGE, *box.command
    )
    assert f"bypassd: {box.name} runs at the speed of a stock bridge" in started.stderr
    assert not trapped(box.wait()) and not box(switches)
