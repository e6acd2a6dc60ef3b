"""The root helper of `local=sockmap`: what it refuses, how it bounds a user, and how a network does without it."""

import os
import re
import resource
import socket

import pytest

from harness.control import ctl
from harness.net import listener
from harness.scope import defer
from harness.wait import eventually, wait_for
from local.ends import MIB, WARM_UP_MESSAGES, by_tcp, digest, fill, noise, passes, read_all, unread, warm, write_noise
from local.requests import Helper, greeting
from local.rig import SERVICE, SOCKET, Rig, helper_pid, stop_helper

pytestmark = pytest.mark.usefixtures("helper")


def connection(server=None):
    server = server or listener(0, "127.0.0.1")
    return socket.create_connection(server.getsockname()), server.accept()[0]


def is_redirected(writer, reader):
    writer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    before = by_tcp(reader)
    for _ in range(WARM_UP_MESSAGES):
        writer.sendall(b"x")
        assert reader.recv(1) == b"x"
    return by_tcp(reader) - before < WARM_UP_MESSAGES


def refusals():
    helper, (a, b), (c, d), (used, using) = Helper(), connection(), connection(), connection()
    used.sendall(b"x")
    using.recv(1)
    udp = socket.socket(type=socket.SOCK_DGRAM)
    with open(os.devnull) as file:
        wrong = [(a, d), (a, a), (a,), (a, b, c), (), (a, file), (a, udp), (a, listener(0)), socket.socketpair()]
        answers = [helper.ask("join", *ends) for ends in [*wrong, (used, using)]]
    untouched = not is_redirected(a, b)
    return answers, untouched, helper.ask("part", c), helper.ask("join", c, d), helper.ask("join", c, d)


def test_only_the_two_ends_of_one_new_connection_are_joined(host):
    answers, untouched, unjoined, first, again = host.user(refusals)
    wanted = ["different connections", "same socket", "holds 1", "holds 3", "holds 0", "not a TCP", "not a TCP"]
    for answer, words in zip(answers, [*wanted, "not connected", "not a TCP", "already carried"], strict=True):
        assert words in answer
    assert untouched and "not joined" in unjoined and first == "ok" and "joined already" in again


def equal_addresses():
    """Two connections with the same addresses, each in a namespace of its own."""
    helper, pairs = Helper(), []
    for _ in range(2):
        os.unshare(os.CLONE_NEWNET)
        assert os.system("ip link set lo up") == 0
        server, client = listener(8000, "127.0.0.1"), socket.socket()
        client.bind(("127.0.0.1", 8001))
        client.connect(("127.0.0.1", 8000))
        pairs.append((client, server.accept()[0]))
    crossed = helper.ask("join", pairs[0][0], pairs[1][1])
    assert all(helper.ask("join", *ends) == "ok" and is_redirected(*ends) for ends in pairs)
    for (writer, _), text in zip(pairs, [b"one", b"two"], strict=True):
        writer.sendall(text)
    return crossed, [reader.recv(100) for _, reader in pairs]


def test_equal_addresses_in_two_namespaces_never_mix(host):
    assert host.root(equal_addresses) == ("the ends are in different network namespaces", [b"one", b"two"])


def nonsense():
    answers = []
    for message in b"{", b'"dance"', b'"join"', bytes(100000):
        with Helper() as helper:
            helper.send(message)
            answers.append(helper.answer()["Err"])
    return answers


def test_nonsense_costs_only_its_sender(host):
    pid = helper_pid(host)
    hung_up, missing = "hung up", "a request comes with one descriptor, and this one has 0"
    assert host.user(nonsense) == [hung_up, hung_up, missing, hung_up]
    assert (host.user(greeting), helper_pid(host)) == ({"Ok": None}, pid)


def test_the_helper_serves_without_any_privilege(host):
    status = host.root.out("cat", f"/proc/{helper_pid(host)}/status")
    assert set(re.findall(r"Cap(?:Inh|Prm|Eff|Amb):\s*(\w+)", status)) == {"0" * 16}
    assert not re.search(r"Uid:\s*0\b", status) and re.search(r"NoNewPrivs:\s*1", status)


def join_one():
    with Helper() as helper:
        return helper.greeting.get("Err") or helper.ask("join", *connection())


def exhaust(what):
    """Take as many as there are, and keep them. Gives their number, and the refusal."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (10000, 10000))
    held, helper, server, answer = [], Helper(), listener(0, "127.0.0.1"), "ok"
    while answer == "ok" and len(held) < 4500:
        held.append(Helper() if what == "clients" else connection(server))
        answer = held[-1].greeting.get("Err", "ok") if what == "clients" else helper.ask("join", *held[-1])
    yield len(held), answer


@pytest.mark.parametrize(("what", "most", "words"), [("clients", 128, "too many"), ("pairs", 4097, "the limit")])
def test_one_user_cannot_take_all(host, what, most, words):
    with host.user.serve(exhaust, what) as job:
        assert most - 10 < job.first[0] <= most and words in job.first[1]
        assert host.root(join_one) == "ok"
    assert eventually("ok", host.user, join_one) == "ok"


def stalled_queues(count):
    """How much each of many readers that have stopped holds beyond TCP's share."""
    helper, pairs, held = Helper(), [connection() for _ in range(count)], []
    for writer, reader in pairs:
        for mark in 8 * MIB, 1:
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, mark)
        assert helper.ask("join", writer, reader) == "ok" and is_redirected(writer, reader)
        before = by_tcp(reader)
        writer.setblocking(False)
        taken = fill(writer, bytes(256 << 10), 16 << 10)
        assert eventually(taken, unread, reader) == taken
        held.append(taken - (by_tcp(reader) - before))
    return held


def test_only_some_of_a_users_queues_grow_long(host):
    assert host.user(stalled_queues, 20) == [256 << 10] * 16 + [64 << 10] * 4


@pytest.fixture(scope="module")
def joining(host, helper):
    return Rig(host, "sockmap")


def test_a_joined_connection_outlasts_the_helper(host, joining):
    writer, reader = joining.connect()
    pid = helper_pid(host)
    writer(write_noise, 1)
    host.root.run("systemctl", "kill", "--signal=KILL", SERVICE)
    wait_for(lambda: helper_pid(host) != pid)
    assert reader(read_all, 1) == digest(noise(1))
    assert passes(writer, reader)
    assert eventually({"sockmap"}, lambda: warm(*joining.open())) == {"sockmap"}


def test_a_stuck_helper_holds_nothing_up_and_nothing_open(host, joining):
    joining.connect()
    defer(host.root.run, "systemctl", "kill", "--signal=CONT", SERVICE)
    host.root.run("systemctl", "kill", "--signal=STOP", SERVICE)
    for _ in range(3):
        client, server = joining.open()
        assert warm(client, server) != {"sockmap"}
        client("close")
        assert server("recv", 1) == b""
    host.root.run("systemctl", "kill", "--signal=CONT", SERVICE)
    assert eventually({"sockmap"}, lambda: warm(*joining.open())) == {"sockmap"}


def test_without_the_helper_a_network_pairs_and_says_so(host, joining):
    def shown():
        [network] = (one for one in ctl(host, "status")["networks"] if one["name"] == joining.network)
        return network["local"], "bypassd-sockmap.socket" in (network["notice"] or "")

    defer(host.root.run, "systemctl", "start", SOCKET)
    stop_helper(host)
    assert passes(*joining.connect("pair"))
    assert eventually(("pair", True), shown) == ("pair", True)
    host.root.run("systemctl", "start", SOCKET)
    assert eventually({"sockmap"}, lambda: warm(*joining.open())) == {"sockmap"}
    assert eventually(("sockmap", False), shown) == ("sockmap", False)
