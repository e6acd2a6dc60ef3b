"""Which guard a container gets, how that shows, and which sockets the daemon takes for its own."""

import json
import os
import socket
import struct

import pytest

from compliance.peers import passes
from harness.commands import sh
from harness.control import ROOT, bus, ctl, diagnosis, properties, shown
from harness.host import unique
from harness.net import (
    ECHO,
    FAR,
    FAR6,
    attempt,
    dial,
    listener,
    mask_own_address,
    new_port,
    ping,
    ready,
    switched,
    visit,
)
from harness.place import from_caller
from harness.servers import echoing, reporting
from harness.wait import eventually, wait_for
from podman.checks import pod
from seal.racing import IP_LOCAL_PORT_RANGE, paired, socket_path, take
from stress import outages, watch

UNCONFINED = "--security-opt=seccomp=unconfined"


def guard_of(sock):
    sealed = any(sock.getsockopt(socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, 4))
    pinned = any(sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
    return "+".join(["seal"] * sealed + ["pin"] * pinned)


def watching():
    """Yield the guard of one connection and whether it works, each time that it is told to."""
    with dial() as sock:
        while True:
            yield guard_of(sock), passes(sock, seconds=20)
            from_caller()


def again(job):
    job.send(True)
    return job.result()


@pytest.mark.parametrize(
    "options, args, guard, reason, local_client",
    [
        ([], [], "seal", None, "switched container"),
        (["--opt=loopback=relay"], [], "seal", None, "unswitched container"),
        (["--opt=pin=always"], [], "seal+pin", "option", "unswitched container"),
        ([], [UNCONFINED], "pin", "io-uring", "unswitched container"),
        (["--opt=loopback=switch"], ["--privileged"], "pin", "io-uring", "switched container"),
    ],
)
def test_the_guard_shows_and_decides_on_the_hosts_own_clients(host, options, args, guard, reason, local_client):
    box = host.container(f"-p{(port := new_port())}:8000", *args, network=host.network(*options))
    box.serve(reporting, 8000)
    assert (box.serve(watching).first, host.user(visit, "127.0.0.1", port)) == ((guard, True), local_client)
    status, [path] = shown(host, "containers", box.name), bus(host, ROOT, "Manager.GetContainer", box.name)
    on_bus = properties(host, path, "Container")
    assert (status["guard"], status["guard_reason"]) == (guard, reason)
    assert (on_bus["Guard"], on_bus["GuardReason"], on_bus["GuardText"]) == (guard, reason or "", status["guard_text"])
    for text in host.user.out("bypassctl", "status"), ctl(host, "explain", box.name, f"{FAR}:{ECHO}")["text"]:
        assert ("not sealed: its seccomp profile allows io_uring" in text) == (guard == "pin"), text


def test_a_container_from_before_the_seal_keeps_the_pin(host):
    """Its record is put back into the form that the first release wrote."""
    box = host.container()
    path = watch.RUNTIME / f"namespaces/{box.inspect()['Id']}.json"
    with outages.stopped_with_socket(host):
        record = json.loads(host.user.out("cat", path))
        [container] = record["containers"]
        del record["label_key"], container["unsealed"], container["selinux_label"], container["traps"]["seal"]
        host.user.write(path, json.dumps(record))
    assert box.serve(watching).first == ("pin", True)
    assert shown(host, "containers", box.name)["guard_reason"] == "old-filter"
    host.podman("restart", "--time=0", box.name)
    assert box.wait().serve(watching).first == ("seal", True)


def test_doctor_names_a_pinned_container(host):
    box = host.container(UNCONFINED)
    [finding] = diagnosis(host).values()
    assert finding.startswith(f"warning: {box.name} is pinned") and "default seccomp profile" in finding


@pytest.mark.parametrize("member", ["--annotation=io.bypassd.mode=off", UNCONFINED])
def test_a_member_outside_the_filter_gets_its_pod_the_pin(host, member):
    joining = f"--pod={pod(host)}"
    box = host.container(joining, network=None)
    earlier = box.serve(watching)
    assert earlier.first == ("seal", True)
    host.container(joining, member, network=None)
    assert box.serve(watching).first == ("pin", True)
    assert eventually(("seal+pin", True), again, earlier) == ("seal+pin", True)
    assert shown(host, "containers", box.name)["guard_reason"] == "member"


def steering():
    """What becomes of each option that would send an open connection's packets by another route."""
    loose_route = bytes([131, 7, 4]) + socket.inet_aton(FAR) + b"\0"
    segment_route = bytes([0, 2, 4, 0, 0, 0, 0, 0]) + socket.inet_pton(socket.AF_INET6, FAR6)
    options = [
        (FAR, socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo"),
        (FAR, socket.SOL_SOCKET, 62, struct.pack("i", 1)),
        (FAR6, socket.IPPROTO_IPV6, socket.IPV6_RTHDR, segment_route),
        (FAR, socket.IPPROTO_IP, socket.IP_OPTIONS, loose_route),
    ]
    return [attempt(dial(address).setsockopt, *option) for address, *option in options]


def test_a_sealed_socket_cannot_be_steered(host):
    assert host.container()(steering) == ["EPERM"] * 4
    assert host.container("--cap-add=NET_RAW", network="stock")(steering) == ["ok"] * 4


def passing_in(name):
    """On the host: give a listener that is bound to a device, as systemd does for BindToDevice=, and be its client."""
    server = listener(0, "127.0.0.1", [(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")])
    with socket.socket(socket.AF_UNIX) as unix_server:
        unix_server.bind(socket_path(name))
        unix_server.listen()
        yield
        socket.send_fds(unix_server.accept()[0], [b"."], [server.fileno()])
    with dial(*server.getsockname()) as sock:
        while from_caller():
            yield ping(sock)


def serving_passed_in(name):
    """Answer with the socket's own address, after trying to disguise it as a switched one."""
    server = take(name)
    server.listen()
    sock = server.accept()[0]
    with dial() as model:
        times = os.fstat(model.fileno())
        os.utime(sock.fileno(), ns=(times.st_atime_ns, times.st_mtime_ns))
        seal = model.getsockopt(socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, 4)
    yield attempt(sock.setsockopt, socket.IPPROTO_IP, IP_LOCAL_PORT_RANGE, seal)
    while sock.recv(4):
        sock.sendall(sock.getsockname()[0].encode())


@pytest.mark.parametrize("args, forging", [([], "EPERM"), ([UNCONFINED], "ok")])
def test_a_passed_in_socket_stays_the_users(host, args, forging):
    box, name = host.container(*args), unique("passed")
    client = host.user.serve(passing_in, name)
    assert (box.serve(serving_passed_in, name).first, again(client)) == (forging, "127.0.0.1")
    outages.restart(host)
    host.podman("network", "disconnect", "fast", box.name)
    assert again(client) == "127.0.0.1"


def wiping(kind, address):
    """Overwrite a switched socket's label. Yield its own address, and then each time whether it is still connected."""
    if kind == "inbound":
        server = listener()
        yield
        sock = server.accept()[0]
    else:
        sock = wait_for(paired, address) if kind == "pair" else dial()
        yield
    assert kind == "pair" or switched(sock)
    os.utime(sock.fileno())
    yield mask_own_address(sock.getsockname()[0])
    while from_caller():
        yield attempt(sock.getpeername)


def drop(port):
    rules = f"tcp sport {port} drop; tcp dport {port} drop;"
    sh(f"nft 'table ip t{port} {{ chain out {{ type filter hook output priority 0; {rules} }}; }}'")


def idle_client(address, port):
    with dial(address, port) as sock:
        ready(sock, seconds=300)


@pytest.mark.parametrize("args", [[], [UNCONFINED]])
@pytest.mark.parametrize("kind, port", [("outbound", ECHO), ("inbound", 8000), ("pair", 8000)])
def test_overwriting_a_label_hides_nothing_from_a_rule(host, far, args, kind, port):
    network, published = host.network("--opt=local=pair"), new_port()
    box, neighbour = (
        host.container("--cap-add=NET_ADMIN", f"-p{published}:8000", *args, network=network),
        host.container(network=network),
    )
    neighbour.serve(echoing, 8000)
    held = box.serve(wiping, kind, neighbour.inspect()["NetworkSettings"]["Networks"][network]["IPAddress"])
    if kind == "inbound":
        far.start(idle_client, host.address, published)
    assert held.result() == "container"
    # The rule for another port is seen to have been applied once the connection that it concerns has gone.
    far.serve(echoing, other := new_port())
    control = box.serve(awaiting_reset, other)
    box(drop, other)
    assert (control.result(), again(held)) == (True, "ok")
    box(drop, port)
    assert eventually("ENOTCONN", again, held) == "ENOTCONN"


def awaiting_reset(port):
    with dial(FAR, port) as sock:
        yield
        yield ready(sock)
