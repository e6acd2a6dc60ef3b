"""The daemon goes away, and running containers only pause."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

from harness.host import IMAGE
from harness.net import ECHO, FAR, HOST, new_port, switches, visit
from harness.servers import reporting
from harness.wait import TIMEOUT, eventually, wait_for
from stress import load, outages, stalls, watch
from stress.load import ask
from test_pending_clients import accepting_late, await_crash_store, shared_port_accepting_late, waiting

# The benchmark measures the pause. This limit only tells one from a hang.
LONGEST_PAUSE = 25
# How long plugin and hook wait for a daemon, from docs/limits.md.
PLUGINS_WAIT = 3
SPEAK = ["sh", "-c", f"echo hello | socat -t30 - TCP:{FAR}:{ECHO}"]


def check_accepts(server, kills):
    """On some kernels a kill inside a hand-over makes `accept` return 0 (docs/limits.md), which here is no socket."""
    counters = ask(server)
    assert counters.pop("ENOTSOCK", 0) <= kills
    assert set(counters) == {"accepted", "greeted"}


@pytest.mark.parametrize(
    ("outage", "times", "may_lose"),
    [(outages.kill, 10, 10), (outages.restart, 5, 0), (outages.stop, 2, 0), (outages.stop_and_start, 2, 0)],
    ids=["kill", "restart", "stop", "stop_and_start"],
)
def test_traffic_goes_on(host, directions, outage, times, may_lose):
    servers = [direction.server.serve(load.server, direction.ports) for direction in directions.values()]
    clients = [
        direction.client.serve(load.steady, direction.address, direction.ports) for direction in directions.values()
    ]
    stored = watch.usage(host)["stored"]
    for _ in range(times):
        outage(host)
        reports = [ask(client, 5) for client in clients]
    for counters, pause in reports:
        del counters["answered"]
        assert "broken streams" not in counters
        assert "another's data" not in counters
        assert sum(counters.values()) <= may_lose, counters
        assert pause < LONGEST_PAUSE
    for server in servers:
        check_accepts(server, kills=may_lose)
    assert watch.usage(host)["stored"] <= stored


def kill_in_hand_over(pid):
    """Kills the daemon while it waits for a program to take a descriptor."""

    def hands_over(thread):
        with contextlib.suppress(OSError):
            return "seccomp" in thread.read_text()

    threads, deadline = list(Path(f"/proc/{pid}/task").glob("*/wchan")), time.monotonic() + TIMEOUT
    while not any(map(hands_over, threads)):
        assert time.monotonic() < deadline, "the daemon was never seen in a hand-over"
        time.sleep(0.0001)
    os.kill(pid, signal.SIGKILL)


def test_a_kill_in_the_middle_of_a_hand_over(host, direction):
    kills = 5
    server = direction.server.serve(load.server, direction.ports)
    client = direction.client.serve(load.steady, direction.address, direction.ports, streams=0)
    for _ in range(kills):
        with outages.replacing(host) as pid:
            host.root(kill_in_hand_over, pid)
        counters, _ = ask(client, 5)
    check_accepts(server, kills)
    assert sum(counters.values()) - counters["answered"] <= kills, counters


class InFlight:
    """A parked `accept`, a parked `connect`, and clients that wait for a slow server."""

    CLIENTS = 3

    def __init__(self, host, box, far):
        self.box, self.far, self.port, slow, hole = box, far, *box.ports[:2], new_port()
        watch.await_ports(box)
        self.accept = box.serve(stalls.parked_accepts, self.port)
        self.slow_server = box.serve(stalls.stalled_server, slow)
        self.clients = far.serve(stalls.waiting_clients, HOST, slow, self.CLIENTS)
        await_crash_store(host, 1)
        self.hole = far.serve(stalls.black_hole, hole)
        self.connect = box.serve(stalls.parked_connect, FAR, hole)
        assert watch.dialing(host, hole) == 1

    def finish(self):
        ask(self.hole)
        watch.await_ports(self.box)
        assert self.far(visit, HOST, self.port) == "switched"
        ask(self.slow_server)
        assert ask(self.clients) == ["pong"] * self.CLIENTS
        assert self.connect.result() == ("ok", "pong")


@pytest.mark.parametrize("outage", [outages.kill, outages.restart, outages.stop], ids=lambda outage: outage.__name__)
def test_all_that_is_in_flight_is_answered(host, box, far, outage):
    flight, newcomer, port = InFlight(host, box, far), host.planned_container(), new_port()
    host.podman(
        "create",
        f"--name={newcomer.name}",
        "--network=fast",
        "-v/share:/share",
        f"-p{port}:80",
        IMAGE,
        *newcomer.command,
    )
    with outages.frozen(host):
        unseen = box.serve(stalls.held_up_connect)
        command = host.user.spawn("podman", "exec", box.name, *SPEAK)
        wait_for(watch.queued, host, "seccomp.sock")
        began, start = time.monotonic(), host.user.spawn("podman", "start", newcomer.name)
        wait_for(watch.queued, host, "podman.sock")
        outage(host)
    said, took = start.result().check().stdout, time.monotonic() - began
    flight.finish()
    assert unseen.result() is True
    assert command.result().check().stdout == "hello"
    # On a very busy machine the outage outlasts the plugin's wait. The container must then say so, and work.
    gave_up = took > PLUGINS_WAIT and "bypassd:" in said
    assert newcomer.wait()(switches) or gave_up
    newcomer.serve(reporting, 80)
    wait_for(lambda: far(visit, HOST, port) in [f"switched {FAR}", *[f"unswitched {FAR}"] * gave_up])


def test_many_pending_clients_outlive_every_kind_of_kill(host, far):
    """The daemon has taken one client of the first port, and all of the second, whose listeners share it."""
    box = watch.publishing(host, 2)
    plans = list(zip((accepting_late, shared_port_accepting_late), box.ports, (500, 30), strict=True))
    servers = [box.serve(server, port) for server, port, _ in plans]
    client_jobs = [far.serve(waiting, HOST, port, count) for _, port, count in plans]
    for outage in outages.kill, outages.kill_parent, outages.kill_service:
        await_crash_store(host, 1 + 30)
        outage(host)
        watch.await_ports(box)
    for server in servers:
        ask(server, "serve")
    for many_clients, (_, _, count) in zip(client_jobs, plans, strict=True):
        assert [heard.split()[:2] for heard in ask(many_clients)] == [["handed", FAR]] * count
    await_crash_store(host, 0)


def test_with_its_socket_stopped_too_the_log_says_why_calls_wait(host, box, far):
    flight, since = InFlight(host, box, far), time.time()
    with outages.stopped_with_socket(host):
        unseen = box.serve(stalls.held_up_connect)
        said = watch.log(host, since)
        assert "calls wait" in said
        assert "systemctl --user start bypassd" in said
        assert watch.backlog(host, box.ports[2]) == 0, "the published port stays open"
        assert host.daemon_pid() == 0
    assert unseen.result() is True
    flight.finish()


def test_the_parent_holds_nothing_and_tells_systemd_how_the_daemon_ended(host, box):
    outages.restart(host)
    # The standard streams, the pipe from the daemon, and its signals.
    assert eventually(5, lambda: len(host.root(os.listdir, f"/proc/{host.parent_pid()}/fd"))) == 5
    since = time.time()
    outages.kill(host)
    assert "code=killed, status=9/KILL" in watch.log(host, since)
    with outages.frozen(host):
        since = time.time()
        outages.restart(host)
    said = watch.log(host, since)
    assert "stopping with" in said
    assert "Failed with result" not in said
    assert box(switches)


def program_of(pid):
    return os.readlink(f"/proc/{pid}/exe")


def test_an_upgrade_in_place(host, box, far):
    flight, ports = InFlight(host, box, far), box.ports[2:]
    box.serve(load.server, ports)
    established = far.serve(load.holder, HOST, ports, 8)
    host.testbed.call("install", host.name, host.testbed.checkout)
    assert host.root(program_of, host.daemon_pid()).endswith("(deleted)")
    outages.restart(host)
    assert not host.root(program_of, host.daemon_pid()).endswith("(deleted)")
    flight.finish()
    assert ask(established) == {"echoed": 8}
    assert host.podman("exec", box.name, *SPEAK) == "hello"


def test_a_damaged_record_costs_only_the_switch(host):
    box = host.container()
    record = watch.RUNTIME / f"namespaces/{box.inspect()['Id']}.json"
    host.user.write(record, '{"version": 999}')
    since = time.time()
    outages.kill(host)
    assert not box(switches)
    assert "its record cannot be read" in watch.log(host, since)
    host.podman("stop", "--time=0", box.name)
    wait_for(lambda: not host.user(os.path.exists, str(record)))
