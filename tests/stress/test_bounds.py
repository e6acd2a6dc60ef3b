"""Floods and shortages hurt only the call at hand, and cost a bounded amount."""

import collections
import contextlib
import itertools
import os
import resource
import select
import time

import pytest

from harness import net
from harness.host import UNIT
from harness.net import CLOSED, ECHO, FAR, HOST, new_port, switches, visit
from harness.scope import defer
from harness.servers import answering, reporting
from harness.wait import eventually, wait_for
from stress import load, outages, runtime, stalls, watch
from stress.load import ask

# From docs/limits.md.
PARKED_CALLS, LISTENERS, ALL_LISTENERS = 4096, 512, 1450


def logged(host, since, text):
    return wait_for(lambda: text in watch.log(host, since), what=f"{text!r} in the log")


def assert_counted(box, want, before=None):
    """A connection may be counted after the program has its answer."""

    def risen():
        now = watch.counts(box) - collections.Counter(before)
        return {name: now[name] for name in want}

    assert eventually(want, risen) == want


def at_limits(box):
    return sum(count for name, count in watch.counts(box).items() if name.endswith(" limit"))


def visits(address, port, count):
    return collections.Counter(visit(address, port) for _ in range(count))


@pytest.mark.parametrize(("origin", "descriptors", "kib"), [("far", 16, 1024), ("host", 1000, 32768)])
def test_a_server_that_never_accepts(host, far, same_daemon, origin, descriptors, kib):
    """Here clients on the host itself are relayed, which takes descriptors of the helper's."""
    box = watch.publishing(host, 2, host.network("--opt=loopback=relay"))
    stalled_port, other = box.ports
    server, before = box.serve(stalls.stalled_server, stalled_port), watch.usage(host)
    box.serve(reporting, other)
    with (far if origin == "far" else host.user).serve(stalls.many_clients, HOST, stalled_port, 3000) as many_clients:
        assert many_clients.first > 400
        if origin == "host":
            assert eventually(0, watch.backlog, host, stalled_port) == 0
            wait_for(lambda: watch.counts(box)["refused limit"], what="the helper's refusals to be counted")
        assert far(visit, HOST, other) == f"switched {FAR}"
        assert box(switches)
        assert watch.growth(host, before, descriptors, kib) == {}
    ask(server)
    assert eventually("pong", far, visit, HOST, stalled_port) == "pong"
    assert watch.growth(host, before, descriptors=16) == {}


def test_more_waiting_accepts_than_can_be_parked(host, far, same_daemon):
    box = watch.publishing(host, 2)
    since, before, (parked, beyond) = time.time(), watch.counts(box), box.ports
    box.serve(stalls.parked_accepts, parked, PARKED_CALLS)
    assert not at_limits(box)
    box.serve(answering, beyond, addresses=["0.0.0.0"])
    logged(host, since, watch.LIMIT_REACHED)
    assert far(visit, HOST, beyond) == "pong"
    assert at_limits(box)
    wait_for(lambda: any(name.startswith("relayed") for name in watch.counts(box) - before))
    assert box(switches)
    assert far(visits, HOST, parked, 100) == {"switched": 100}
    assert_counted(box, {"switched_in": 100}, before)


def start_connects(address, port, count):
    for _ in range(count):
        load.begin(address, port).close()


def test_a_flood_writes_a_few_lines(host, far, same_daemon):
    box = watch.publishing(host, 1, host.network("--opt=loopback=relay"))
    since, [port] = time.time(), box.ports
    box(start_connects, HOST, CLOSED, 500)
    box(start_connects, FAR, CLOSED, 500)
    assert far(visits, HOST, port, 500) == {"dropped": 500}
    assert host.user(visits, "127.0.0.1", port, 500) == {"dropped": 500}
    logged(host, since, "the client runs on the host itself")
    # The connection log has bounds of its own, which tests/observe checks.
    lines = [line for line in watch.log(host, since).splitlines() if " refused (" not in line]
    assert any("nothing in the container listens" in line for line in lines)
    assert len(lines) <= 10, lines
    assert_counted(
        box, {"left host-address": 500, "switched_out": 500, "refused no-listener": 500, "relayed local-client": 500}
    )


def test_garbage_and_silence_on_the_daemons_sockets(host, box):
    # A new daemon has not used up its rate limit for warnings.
    outages.restart(host)
    assert box(switches)
    watch.await_ports(box)
    pid, since = host.daemon_pid(), time.time()
    before = watch.usage(host)
    assert host.user(runtime.garbage, box.inspect()["Id"], 200) == []
    lines = watch.log(host, since).splitlines()
    with host.user.serve(runtime.silence, 50), host.container() as newcomer:
        assert newcomer(switches)
    assert box(switches)
    assert watch.growth(host, before, descriptors=8) == {}
    assert host.daemon_pid() == pid
    assert 0 < sum("refused" in line for line in lines) <= 10


def limit_descriptors(pid, spare):
    """Leaves the daemon's main thread so many free descriptors, and gives the limit that it had."""
    taken = {int(name) for name in os.listdir(f"/proc/{pid}/fd")}
    free = (number for number in itertools.count() if number not in taken)
    old = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    # With none to spare, only the standard streams fit, so that every thread's table is full.
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (next(itertools.islice(free, spare, None)) if spare else 3, old[1]))
    return old


def restore_limit(pid, limit):
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limit)


@contextlib.contextmanager
def short_of_descriptors(host, pid, spare):
    old = host.user(limit_descriptors, pid, spare)
    try:
        yield
    finally:
        host.user(restore_limit, pid, old)


def test_out_of_descriptors_connections_take_the_bridge_and_clients_wait(host, far, same_daemon):
    box = watch.publishing(host, 1)
    [port] = box.ports
    server, since = box.serve(stalls.stalled_server, port), time.time()
    with short_of_descriptors(host, same_daemon, spare=0):
        clients = far.serve(stalls.waiting_clients, HOST, port, 3)
        assert not box(switches)
        logged(host, since, watch.LIMIT_REACHED)
    ask(server)
    assert ask(clients) == ["pong"] * 3
    assert box(switches)
    assert_counted(box, {"switched_out": 1})
    assert watch.counts(box)["left limit"] > 0


@pytest.mark.parametrize("spare", [0, 1])
def test_out_of_descriptors_a_new_listener_is_not_lost(host, box, same_daemon, spare):
    """One descriptor is enough for the runtime's connection, but not for the listener that comes with it."""
    mark = f"/tmp/started-{spare}"
    speak = f"touch {mark}; echo hello | socat -t30 - TCP:{FAR}:{ECHO}"
    with short_of_descriptors(host, same_daemon, spare):
        command = host.user.spawn("podman", "exec", box.name, "sh", "-c", speak)
        wait_for(lambda: box.run("test", "-e", mark, check=False).returncode == 0)
    assert command.result().check().stdout == "hello"


def awaiting_a_reset():
    with net.dial() as sock:
        yield net.switched(sock)
        yield net.ready(sock) and net.attempt(sock.recv, 1)


def test_a_rule_that_comes_in_a_shortage_resets_connections_once_that_is_over(host, same_daemon):
    box, nft = host.container(), ["unshare", "--rootless-netns", "/usr/sbin/nft"]
    held, pid = box.serve(awaiting_a_reset), host.daemon_pid()
    defer(host.podman, *nft, "delete table inet late")
    with short_of_descriptors(host, pid, 0):
        host.podman(
            *nft, f"table inet late {{ chain f {{ type filter hook forward priority 0; ip daddr {FAR} drop; }}; }}"
        )
        # Long enough for the first check to fail. Nothing outside the daemon shows when it has.
        time.sleep(1)
        assert watch.sockets(host, "--tcp", "state", "established", f"dport = {ECHO}")
    assert (held.first, held.result()) == (True, "ECONNRESET")


def connect_beside(descriptors, step):
    """How many of 50 connections are switched, in a process that makes the daemon search its table for each."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (16000, 16000))
    for _ in range(descriptors):
        os.open("/dev/null", os.O_RDONLY)
    count = 0
    for _ in range(50):
        with net.tcp() as sock, select.epoll() if step == "epoll" else sock.dup():
            sock.connect((FAR, ECHO))
            assert net.ping(sock) == "ping"
            count += net.switched(sock)
    return count


@pytest.mark.parametrize("step", ["epoll", "dup"])
def test_searches_of_a_large_descriptor_table_are_bounded(host, step):
    box = host.container()
    assert box(connect_beside, 100, step) == 50
    count = box(connect_beside, 15000, step)
    assert 0 < count < 25
    assert_counted(box, {"left limit": 50 - count})


def connect_twice_as_a_user():
    os.setuid(1000)
    with net.tcp() as sock:
        return [net.attempt(sock.connect, (FAR, CLOSED)) for _ in range(2)]


def test_a_socket_made_for_another_user_leaves_the_daemon_dumpable(host, same_daemon):
    box = host.container()
    assert box(connect_twice_as_a_user) == ["ECONNREFUSED"] * 2
    assert_counted(box, {"switched_out": 2})
    assert host.root(os.stat, f"/proc/{host.daemon_pid()}/fd").st_uid == 1000


def use_up_ports(port):
    held = []
    while (result := net.attempt((sock := load.abrupt()).connect, (FAR, port))) == "ok" and len(held) < 100:
        load.greet(sock, port)
        held.append(sock)
    for earlier in held:
        load.echoes(earlier)
    elsewhere = switches()
    held.pop().close()
    return result, elsewhere, net.attempt(sock.connect, (FAR, port)), net.switched(sock)


def test_the_host_out_of_ports(host, far, same_daemon):
    # Only a container's first refusal is logged, so this one must have had none.
    box = host.container()
    far.serve(load.server, [port := new_port()])
    setting, since = "net.ipv4.ip_local_port_range", time.time()
    defer(host.root.run, "sysctl", f"{setting}={host.root.out('sysctl', '-n', setting)}")
    host.root.run("sysctl", f"{setting}=61000 61019")
    assert box(use_up_ports, port) == ("EADDRNOTAVAIL", True, "ok", True)
    logged(host, since, f"refused: {watch.LIMIT_REACHED}")
    assert_counted(box, {"refused limit": 1})


def test_the_daemon_restarts_with_all_the_listeners_that_it_takes(host, box):
    def clear_store_if_stuck():
        if host.systemctl("show", "--value", "-pSubState", UNIT) != "running":
            host.systemctl("stop", outages.SOCKET, UNIT)
            host.systemctl("clean", "--what=fdstore", UNIT)
            host.systemctl("start", UNIT)

    before, since = watch.usage(host), time.time()
    defer(clear_store_if_stuck)
    with contextlib.ExitStack() as stack:
        crowded = [stack.enter_context(host.container()) for _ in range(4)]
        for container in crowded:
            execs = stack.enter_context(host.user.serve(runtime.listeners, container.inspect()["Id"], LISTENERS + 10))
            assert execs.first == LISTENERS + 10
        # Each namespace also has a journal, a crash store and two namespace descriptors there.
        assert 0 < watch.usage(host)["stored"] - ALL_LISTENERS <= before["stored"] + 4 * len(crowded)
        outages.kill(host)
        assert all(container(switches) for container in [box, *crowded])
        with host.container() as newcomer:
            assert not newcomer(switches)
            logged(host, since, f"{newcomer.name} runs unswitched: the daemon holds as many containers as it can")
    assert watch.growth(host, before, descriptors=8) == {}
