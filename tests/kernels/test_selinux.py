"""Containers under SELinux, enforcing contrib/testbed/policy.cil."""

import os
import re
import socket
from pathlib import Path

import pytest

from compliance.calls import connect, disconnect, finish_connect, start_connect
from harness.control import diagnosis, shown
from harness.net import (
    CLOSED,
    ECHO,
    FAR,
    FAR6,
    HOST,
    answer,
    dial,
    listener,
    new_port,
    ping,
    switched,
    switches,
    tcp,
    visit,
)
from harness.place import RUN, on_far
from harness.scope import defer
from harness.servers import reporting
from local.ends import passes
from local.rig import Rig
from stress import outages

VOLUME = "--volume=/data"


def own_label():
    return Path("/proc/thread-self/attr/current").read_text().rstrip("\0\n")


def label_of(file):
    return os.getxattr(file, "security.selinux").decode().rstrip("\0")


def describe(sock):
    """Whether the socket is switched, and whether it has this process's label."""
    return switched(sock), label_of(sock.fileno()) == own_label()


def publishing(host, *args, **options):
    port = new_port()
    box = host.container(f"-p{port}:8000", VOLUME, *args, **options)
    box.port = port
    return box


@pytest.fixture(scope="module")
def box(host):
    return publishing(host)


@pytest.fixture(scope="module")
def stock(host):
    return publishing(host, network="stock")


def take_and_connect(path):
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    channel.bind(str(RUN / path))
    yield
    sock = socket.socket(fileno=socket.recv_fds(channel, 1, 1)[1][0])
    yield connect(sock, FAR, ECHO)


def give_a_socket(path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel, tcp() as sock:
        channel.connect(str(RUN / path))
        socket.send_fds(channel, [b"x"], [sock.fileno()])


def test_the_policy_keeps_a_container_from_connecting_a_socket_of_the_users(host, stock):
    """The control of the tests below: a host socket with the daemon's label would fail like this."""
    assert re.fullmatch(r"system_u:system_r:container_t:s0:c\d+,c\d+", stock(own_label))
    job = stock.serve(take_and_connect, "agents/passed-socket")
    host.user(give_a_socket, "agents/passed-socket")
    assert job.result() == "EACCES"


def blocking(address):
    sock = dial(address)
    return ping(sock), *describe(sock)


def non_blocking(address):
    sock, result = start_connect(ECHO, address)
    return result, finish_connect(sock), ping(sock), *describe(sock)


@pytest.mark.parametrize("address", [FAR, FAR6])
def test_blocking_connect(box, address):
    assert box(blocking, address) == ("ping", True, True)


@pytest.mark.parametrize("address", [FAR, FAR6])
def test_non_blocking_connect(box, address):
    assert box(non_blocking, address) == ("EINPROGRESS", "ok", "ping", True, True)


def connect_again():
    sock = tcp()
    results = connect(sock, FAR, CLOSED), connect(sock, FAR, ECHO), disconnect(sock), connect(sock, FAR, ECHO)
    return *results, ping(sock), *describe(sock)


def test_second_connect_on_a_closed_socket(box):
    assert box(connect_again) == ("ECONNREFUSED", 0, 0, 0, "ping", True, True)


def test_published_port(box, far):
    box.serve(reporting, 8000)
    assert far(visit, HOST, box.port) == f"switched {FAR}"


def use_a_client(port):
    """All that a server does with a client, whose socket has the label of the host's listener."""
    server, visitor = listener(), on_far.start(visit, HOST, port)
    sock = server.accept()[0]
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setblocking(True)
    seen = switched(sock), sock.getsockname()[1], sock.getpeername()[0], os.fstat(sock.fileno()).st_size
    answer(sock.dup())
    sock.shutdown(socket.SHUT_WR)
    return *seen, visitor.result()


def test_a_client_can_be_used_like_any_socket(box):
    assert box(use_a_client, box.port) == (True, 8000, FAR, 0, "pong")


def connect_a_former_client(port):
    server, visitor = listener(), on_far.start(visit, HOST, port)
    sock = server.accept()[0]
    answer(sock.dup())
    return visitor.result(), disconnect(sock), connect(sock, FAR, ECHO)


def test_second_connect_on_a_clients_socket(box, stock):
    assert stock(connect_a_former_client, stock.port) == ("pong", 0, 0)
    assert box(connect_a_former_client, box.port) == ("pong", 0, 0)


def bind_paths():
    """The labels of a socket file in the image and of one in a volume, with the container's categories by name."""
    labels, categories = [], own_label().rpartition(":")[2]
    for directory in "/tmp", "/data":
        with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
            server.bind(path := f"{directory}/a-path-longer-than-any-ipv6-address")
            server.listen()
            client.connect(path)
            labels.append(label_of(path).replace(categories, "own"))
            os.unlink(path)
    return labels


def test_a_socket_file_has_the_label_that_it_has_on_stock(box, stock):
    assert box(bind_paths) == stock(bind_paths) == ["system_u:object_r:container_file_t:s0:own"] * 2


def test_labels_outlive_the_daemon(host, box):
    outages.kill(host)
    assert box(blocking, FAR) == ("ping", True, True)


def has_own_label(sock):
    return label_of(sock.fileno()) == own_label()


def test_pair(host):
    client, server = Rig(host, "pair").connect(cold=True)
    assert passes(client, server, 1000) and passes(server, client, 1000)
    assert client(has_own_label)


def test_doctor_finds_no_fault(host):
    """It may warn of the pin."""
    assert [finding for finding in diagnosis(host).values() if not finding.startswith("warning")] == []


def set_boolean(name, value):
    Path("/sys/fs/selinux/booleans", name).write_text(str(int(value)))
    Path("/sys/fs/selinux/commit_pending_bools").write_text("1")


@pytest.mark.parametrize("right", ["user_sets_socket_labels", "user_makes_container_sockets"])
def test_where_the_label_is_refused_a_container_works_unswitched(host, far, right):
    defer(host.root, set_boolean, right, True)
    host.root(set_boolean, right, False)
    box = publishing(host)
    box.serve(reporting, 8000)
    assert not box(switches)
    assert far(visit, HOST, box.port) == f"unswitched {FAR}"
    status = shown(host, "containers", box.name)
    assert (status["supervised"], status["reason"]) == (False, "selinux")
    assert "allow it, and restart the container" in host.user.out("bypassctl", "status", box.name)
    host.root(set_boolean, right, True)
    host.podman("restart", "--time=0", box.name)
    assert box.wait()(switches)


def test_a_daemon_with_podmans_label_seals_and_binds_as_the_container(host, stock):
    host.label_daemon_as_podman()
    box = publishing(host)
    assert shown(host, "containers", box.name)["guard"] == "seal"
    assert box(blocking, FAR) == ("ping", True, True)
    assert box(bind_paths) == stock(bind_paths)
