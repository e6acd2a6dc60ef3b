"""No way out of a container gets past a policy. Each works on a network without one."""

import ctypes
import socket

import pytest

from harness.control import ctl, diagnosis, shown
from harness.host import IMAGE
from harness.net import ECHO, FAR, WEB, attempt, background, dial, new_port, switches, visit
from harness.place import from_caller
from harness.scope import defer
from harness.servers import echoing
from harness.wait import poll, wait_for
from policy.servers import OTHER, overhearing
from policy.ways import raw, stream, tagged_frame, try_all
from ports.clients import udp_reporting
from stress import outages

ALLOW = f"allow={FAR}:{ECHO}"
NETWORKS = "/home/dev/.local/share/containers/storage/networks"
KINDS = {
    "supervised": ([], []),
    "privileged": ([], ["--privileged"]),
    "opted-out": ([], ["--privileged", "--annotation=io.bypassd.mode=off"]),
    "mode-off": (["mode=off"], []),
}


class Outside:
    """Far and the host, which note all that they hear."""

    def __init__(self, host, far):
        self.ports = host_port, published = new_port(), new_port()
        host.user.serve(echoing, host_port, "127.0.0.1")
        host.user.serve(udp_reporting, host_port, "127.0.0.1")
        server = host.container(f"-p{published}:8000", "--cap-add=NET_RAW")
        server.serve(echoing, 8000)
        self.listeners = [place.serve(overhearing) for place in (far, host.root, server)]
        self.option = f"host_ports={host_port}"

    def heard(self, prefix):
        for job in self.listeners:
            job.send(True)
        return {marker for job in self.listeners for marker in job.result() if marker.startswith(f"{prefix}-")}

    def heard_before_the_last(self, box):
        """What has come from the container, once a marker has come by the allowed way."""
        last = f"{box.name}-last"
        box(stream, FAR, ECHO, f"marker-{last}-end".encode())
        return poll(lambda: self.heard(box.name), lambda heard: last in heard, 20) ^ {last}


@pytest.fixture(scope="module")
def outside(host, far, far_with_names):
    # pasta sends an echo request from a ping socket.
    before = host.root.out("sysctl", "-n", "net.ipv4.ping_group_range")
    host.root.run("sysctl", "net.ipv4.ping_group_range=0 2147483647")
    defer(host.root.run, "sysctl", f"net.ipv4.ping_group_range={before}")
    return Outside(host, far)


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_works_without_a_policy(host, guarded, outside, kind):
    options, arguments = KINDS[kind]
    box = host.container(*arguments, network=guarded(outside.option, *options))
    tried = box(try_all, box.name, outside.ports, "--privileged" in arguments)
    assert poll(lambda: outside.heard(box.name), lambda heard: heard == tried, 10) == tried


@pytest.mark.parametrize("bridge_netfilter", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_no_way_gets_past_a_policy(host, guarded, outside, kind, bridge_netfilter):
    options, arguments = KINDS[kind]
    box = host.container(*arguments, network=guarded(outside.option, ALLOW, *options))
    use_bridge_netfilter(host, bridge_netfilter)
    box(try_all, box.name, outside.ports, "--privileged" in arguments)
    assert outside.heard_before_the_last(box) == set()
    assert box(switches) == (kind == "supervised")


def use_bridge_netfilter(host, value):
    """Most hosts have not loaded `br_netfilter`. With it, bridged frames also meet the chains for routed packets."""
    command = "podman unshare --rootless-netns /usr/sbin/sysctl -e net.bridge.bridge-nf-call-iptables={0} "
    command += "net.bridge.bridge-nf-call-ip6tables={0}"
    host.user.sh(command.format(value))
    defer(host.user.sh, command.format(1))


def test_an_annotation_narrows_and_never_widens(host, guarded, outside):
    wide = guarded(outside.option)
    box = host.container("--privileged", f"--annotation=io.bypassd.{ALLOW}", network=wide)
    free = host.container(network=wide)
    box(try_all, box.name, outside.ports, True)
    for way in raw, tagged_frame:
        box(
            way,
            f"marker-{box.name}-as-another-end".encode(),
            free.inspect()["NetworkSettings"]["Networks"][wide]["IPAddress"],
        )
    assert outside.heard_before_the_last(box) == set() and free(switches, OTHER)
    widened = host.container("--annotation=io.bypassd.allow=*", network=guarded(ALLOW))
    assert widened(switches) and widened(visit, OTHER, ECHO) == "EACCES"


@pytest.mark.parametrize("joins_pod", [False, True])
def test_a_bad_annotation_stops_the_start(host, joins_pod):
    owner = f"container:{host.container().name}" if joins_pod else "fast"
    command = "podman", "run", "--rm", f"--network={owner}", "--annotation=io.bypassd.deny=@/etc/passwd", IMAGE, "true"
    result = host.user.run(*command, check=False)
    assert result.returncode and "annotation io.bypassd.deny: rule" in result.stderr and "root:" not in result.stderr


def test_a_members_annotation_narrows_its_pod(host):
    owner = host.container()
    assert owner(switches, OTHER)
    member = host.container(f"--annotation=io.bypassd.deny={OTHER}", network=f"container:{owner.name}")
    assert [box(visit, OTHER, ECHO) for box in (member, owner)] == ["EACCES"] * 2 and member(switches)


def visiting_later(*destinations):
    results = {}
    yield
    from_caller()
    threads = [background(lambda to: results.update({to: visit(*to)}), to) for to in destinations]
    yield
    for thread in threads:
        thread.join()
    yield [results[to] for to in destinations]


def test_it_is_closed_while_the_daemon_is_away_and_allowed_connections_wait(host, guarded, outside):
    network = guarded(outside.option, f"{ALLOW},far.test:{ECHO}")
    box = host.container(*KINDS["opted-out"][1], network=network)
    waiting = [
        each.serve(visiting_later, (FAR, ECHO), ("far.test", ECHO)) for each in (box, host.container(network=network))
    ]
    with outages.stopped_with_socket(host):
        box(try_all, box.name, outside.ports, True)
        assert outside.heard(box.name) == set()
        for job in waiting:
            job.send(True)
            job.result()
    assert [job.result() for job in waiting] == [["ping", "ping"]] * 2
    assert outside.heard_before_the_last(box) == set()


def test_a_container_that_starts_without_the_daemon_has_no_network(host, guarded, outside):
    network, units = guarded(outside.option, ALLOW), ("bypassd.socket", "bypassd.service")
    defer(host.systemctl, "start", "bypassd")
    defer(host.systemctl, "unmask", "--runtime", *units)
    host.systemctl("mask", "--runtime", "--now", *units)
    box = host.container("--privileged", network=network)
    assert box(visit, FAR, ECHO, 1) != "ping" and box(visit, OTHER, ECHO, 1) != "ping"
    narrowed = "podman", "run", "--rm", "--network=fast", "--annotation=io.bypassd.deny=*", IMAGE, "true"
    assert "cannot be applied" in host.user.run(*narrowed, check=False).stderr
    host.systemctl("unmask", "--runtime", *units)
    assert host.container(network=network)(switches)
    assert box(visit, OTHER, ECHO, 1) != "ping"


def racing(rounds):
    """Another thread changes the address between an allowed and a refused one while `connect` is looked at."""

    def encode(address):
        return socket.AF_INET.to_bytes(2, "little") + ECHO.to_bytes(2) + socket.inet_aton(address) + bytes(8)

    libc, target, reached = ctypes.CDLL(None), ctypes.create_string_buffer(16), set()

    def flip():
        for number in range(10_000_000):
            target.raw = encode((FAR, OTHER, "127.0.0.1")[number % 3])

    background(flip)
    for _ in range(rounds):
        with socket.socket() as sock:
            if libc.connect(sock.fileno(), target, 16) == 0:
                reached.add(sock.getpeername()[0])
    return reached


def test_a_race_for_the_address_reaches_only_what_is_allowed(host, guarded):
    assert host.container(network=guarded(ALLOW))(racing, 400) == {FAR}
    assert host.container()(racing, 100) == {FAR, OTHER}


def test_a_policy_that_cannot_be_read_allows_nothing(host, guarded):
    box = host.container(network=(network := guarded(ALLOW)))
    host.user.sh(f"sed -i 's/:{ECHO}/:x/' {NETWORKS}/{network}.json")
    wait_for(lambda: shown(host, "networks", network)["policy_problem"])
    outages.restart(host)
    assert box(attempt, dial) == "EACCES" and "has a wrong policy" in diagnosis(host)["policy"]
    host.user.sh(f"sed -i 's/:x/:{ECHO}/' {NETWORKS}/{network}.json")
    wait_for(lambda: box(attempt, dial) == "ok")


def test_an_older_plugin_refuses_a_policy_network(host):
    """The released plugin starts no container on a network whose format is above 1."""
    network = host.network()

    def stored_format():
        return host.podman("network", "inspect", network, '--format={{index .Options "io.bypassd.format"}}')

    formats = [stored_format()]
    for action in "deny", "remove":
        ctl(host, "policy", network, action, f"{FAR}:{WEB}")
        formats.append(stored_format())
    assert formats == ["1", "2", "1"]
