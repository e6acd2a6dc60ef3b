"""The host listener of `accept=direct` can only listen, outlives the daemon, and needs the seal."""

import socket

import pytest

from compliance.peers import arrivals, counting_server
from harness.control import ctl, refusal, shown
from harness.host import unique
from harness.net import FAR, HOST, answer, listener, new_port, switched, visit
from harness.wait import wait_for
from seal.racing import former_listener_can_connect, offer, offer_sealed_with_a_named_port, race, sealing_port
from seal.test_races import TRIES, UNTIL_ESCAPE
from stress import outages

pytestmark = pytest.mark.usefixtures("race_program")
# The listener's family is IPv6, and the address on the host's loopback that it is aimed at.
AIMS = [(False, "127.0.0.1"), (True, "::ffff:127.0.0.1"), (True, "::1")]
ATTACKS = [("none", "connect", "direct"), ("none", "fastopen", "direct"), ("bind", "connect", "socketcall")]


@pytest.fixture(scope="module")
def direct(host):
    return host.network("--ipv6", "--opt=accept=direct")


def shut_down_listener(host, network, ipv6):
    box, name = host.container(f"-p{new_port()}:8000", network=network), unique("used")
    box.serve(offer, name, "listener", ipv6)
    return box, name


@pytest.mark.parametrize(("ipv6", "address"), AIMS)
def test_no_race_gets_a_listener_to_connect(host, direct, ipv6, address):
    (box, name), port = shut_down_listener(host, direct, ipv6), new_port()
    server = host.user.serve(counting_server, port, ["127.0.0.1", "::1"])
    results = [box(race, name, attack, (address, port), TRIES // 9 + 1, timeout=1200) for attack in ATTACKS]
    _, stopped, escaped = map(sum, zip(*results, strict=True))
    assert (escaped, arrivals(server)) == (0, 0) and stopped > 0, results


def test_the_race_escapes_with_a_socket_that_has_not_listened(host, direct):
    (box, listeners), name, port = shut_down_listener(host, direct, False), unique("bound"), new_port()
    server = host.user.serve(counting_server, port, ["127.0.0.1"])
    host.user.serve(offer_sealed_with_a_named_port, name, new_port(), box(sealing_port, listeners))
    assert box(race, name, ATTACKS[0], ("127.0.0.1", port), UNTIL_ESCAPE, timeout=1200)[2]
    wait_for(arrivals, server)


def naming_server():
    """Answers each client with its address."""
    server = listener()
    yield switched(server)
    while True:
        sock, peer = server.accept()
        answer(sock, peer[0])


@pytest.mark.parametrize("outage", [outages.kill, outages.restart])
def test_every_client_still_arrives_after_an_outage(host, far, direct, outage):
    box = host.container(f"-p{(port := new_port())}:8000", network=direct)
    assert box.serve(naming_server).first
    for _ in range(2):
        outage(host)
        seen = far(visit, HOST, port), host.user(visit, "127.0.0.1", port), box(visit, "127.0.0.1", 8000)
        assert seen == (FAR, HOST, "127.0.0.1")


def test_only_a_kernel_that_guards_it_gives_one(host, far, direct):
    box, is_guarded = (
        host.container(f"-p{(port := new_port())}:8000", network=direct),
        not host.user(former_listener_can_connect),
    )
    assert (box.serve(naming_server).first, far(visit, HOST, port)) == (is_guarded, FAR)
    assert ("accept=exact" in (shown(host, "containers", box.name)["notice"] or "")) != is_guarded


def test_without_the_seal_clients_are_handed_over(host, far, direct):
    box = host.container(f"-p{(port := new_port())}:8000", "--security-opt=seccomp=unconfined", network=direct)
    assert not box.serve(naming_server).first
    assert far(visit, HOST, port) == FAR
    assert "accept=exact" in shown(host, "containers", box.name)["notice"]


def greeting_server():
    server = listener()
    yield
    while True:
        sock = server.accept()[0]
        sock.send(b"hello")
        sock.detach()


def greeted(port):
    sock = socket.create_connection((HOST, port))
    yield sock.recv(5), sock.getsockname()[1]
    sock.recv(1)


def test_its_clients_are_listed(host, far, direct):
    box = host.container(f"-p{(port := new_port())}:8000", network=direct)
    box.serve(greeting_server)
    client_port = far.serve(greeted, port).first[1]
    assert f"{FAR}:{client_port}" in str(ctl(host, "connections", box.name))
    assert shown(host, "networks", direct)["options"]["accept"] == "direct"


@pytest.mark.parametrize("other", ["local=pair", "pin=always"])
def test_an_option_that_rules_it_out_is_named(host, other):
    command = "podman", "network", "create", "-d", "bypass", "-o", "accept=direct", "-o", other, unique("net")
    assert f"accept=direct does not work with {other}" in refusal(host, *command)
