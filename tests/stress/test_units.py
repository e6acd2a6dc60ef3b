"""Containers live through what users and systemd do to the daemon's units."""

import os
import signal
import socket
import time
from pathlib import Path

import pytest

from harness.control import ctl, diagnosis, shown
from harness.host import IMAGE, UNIT, unique
from harness.net import attempt, dial, switches
from harness.scope import defer
from harness.wait import eventually, wait_for
from podman import quadlet
from stress import outages, stalls, watch
from stress.test_restarts import InFlight

UNITS = outages.SOCKET, UNIT
KEEPER = "bypassd-keeper.service"


def stored(host):
    """The names in systemd's store, with what each descriptor is."""
    rows = (line.split() for line in host.user.out("systemd-analyze", "--user", "fdstore", UNIT).splitlines())
    return {row[0]: row[1:4] for row in rows if row and row[0][0].isdigit()}


def mask(host, *options):
    defer(host.systemctl, "start", UNIT)
    defer(host.systemctl, "unmask", *UNITS)
    host.systemctl("mask", *options, *UNITS)
    assert host.systemctl("show", "--value", "-pNFileDescriptorStore", UNIT) == "0", "systemd has kept its store"


def seal_is_held(port):
    with socket.socket() as sock:
        return attempt(sock.bind, ("0.0.0.0", port)) == "EADDRINUSE"


def test_mask_and_unmask(host, box, far):
    flight, before = InFlight(host, box, far), stored(host)
    seals = [int(name.removeprefix("1s.")) for name in before if name.startswith("1s.")]
    assert seals
    with outages.replacing(host):
        mask(host, "--now")
        unseen = box.serve(stalls.held_up_connect)
        assert all(host.user(seal_is_held, port) for port in seals)
        host.systemctl("unmask", *UNITS)
    assert unseen.result() is True
    assert stored(host) == before
    flight.finish()


def mask_while_it_runs(host):
    mask(host)
    host.systemctl("unmask", *UNITS)


def mask_while_it_is_stopped(host):
    host.systemctl("stop", *UNITS)
    mask_while_it_runs(host)


def clean(host):
    host.systemctl("stop", *UNITS)
    host.systemctl("clean", "--what=fdstore", UNIT)


@pytest.mark.parametrize("empty_the_store", [mask_while_it_runs, mask_while_it_is_stopped, clean])
def test_other_ways_in_which_systemd_empties_its_store(host, box, empty_the_store):
    with outages.replacing(host):
        empty_the_store(host)
        host.systemctl("restart", *UNITS)
    assert box(switches)


def kept(host):
    pid = host.systemctl("show", "--value", "-pMainPID", KEEPER)
    return len(host.root(os.listdir, f"/proc/{pid}/fd"))


def test_the_keeper_lets_go_of_a_container_that_has_ended(host, box):
    before = kept(host)
    with host.container():
        assert kept(host) > before
    wait_for(lambda: kept(host) <= before)


def test_a_new_keeper_gets_all_from_the_next_daemon(host, box):
    host.systemctl("stop", KEEPER)
    assert "systemctl --user restart bypassd" in diagnosis(host)["daemon"]
    outages.restart(host)
    with outages.replacing(host):
        mask(host, "--now")
        host.systemctl("unmask", *UNITS)
    assert box(switches)


def reason(host, box):
    return shown(host, "containers", box.name)["reason"]


def test_a_container_that_has_lost_its_listener_is_named_with_a_hint(fresh_host):
    """Also the control for the tests above: without the keeper, a mask is fatal."""
    host = fresh_host
    box, ended = host.container(), host.container()
    pid = ended.inspect()["State"]["Pid"]
    host.systemctl("stop", KEEPER)
    mask(host, "--now")
    host.user(outages.send, pid, signal.SIGKILL)
    wait_for(lambda: not host.root(os.path.exists, f"/proc/{pid}"))
    host.systemctl("unmask", *UNITS)
    host.systemctl("start", UNIT)
    assert box(attempt, dial) == "ENOSYS"
    assert f"{box.name} has no network" in watch.log(host, host.since)
    assert shown(host, "containers", ended.name) is None

    # Neither the listener of a `podman exec` nor another daemon hides it.
    assert not box.exec()(switches)
    outages.restart(host)
    assert reason(host, box) == "lost-listener"
    assert "ENOSYS; restart it" in host.user.out("bypassctl", "status")
    assert f"podman restart {box.name}" in diagnosis(host)["daemon"]

    host.podman("restart", "--time=0", box.name)
    assert box.wait()(switches)
    assert eventually(None, reason, host, box) is None


# It connects only when it is told to, after its SIGTERM. Each step leaves a file.
SAVES_AT_SHUTDOWN = """
import os, signal, socket, sys, time
server, name = socket.create_server(("127.0.0.1", 9000)), sys.argv[1]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
open(f"{name}.running", "w")
signal.sigwait([signal.SIGTERM])
open(f"{name}.stopping", "w")
while not os.path.exists(f"{name}.go"):
    time.sleep(0.02)
socket.create_connection(("127.0.0.1", 9000))
open(f"{name}.saved", "w")
"""
QUADLET = """
[Container]
Image={image}
Network=fast
Volume=/share:/share
StopTimeout=80
Exec=python3 {directory}/program.py {directory}/quadlet
"""
MANAGER = "user@1000.service"


def test_the_daemon_outlasts_its_containers_when_the_users_systemd_stops(fresh_host):
    host, directory = fresh_host, Path(fresh_host.testbed.inside) / unique("shutdown")
    host.root.run("install", "-d", "-m777", directory)
    host.user.write(directory / "program.py", SAVES_AT_SHUTDOWN)
    unit = quadlet.NO_WAIT + QUADLET.format(image=IMAGE, directory=directory)
    host.user.write(f"{quadlet.DIRECTORY}/saver.container", unit)
    host.systemctl("daemon-reload")
    host.systemctl("start", "saver")
    program = "python3", directory / "program.py", directory / "plain"
    host.podman("run", "-d", "--network=fast", "-v/share:/share", IMAGE, *program)

    def both_reach(step):
        files = [str(directory / f"{name}.{step}") for name in ("plain", "quadlet")]
        wait_for(lambda: all(host.root(os.path.exists, file) for file in files), what=step)

    def manager():
        return host.root.out("systemctl", "show", "--value", "-pActiveState", MANAGER)

    both_reach("running")
    assert [container["supervised"] for container in ctl(host, "status")["containers"]] == [True, True]
    pid, since = host.daemon_pid(), time.time()
    defer(host.start_agents)
    defer(host.root.run, "systemctl", "start", MANAGER)
    host.root.run("systemctl", "stop", "--no-block", MANAGER)
    both_reach("stopping")
    # Even a crash at this point only makes them wait.
    host.root(outages.send, pid, signal.SIGKILL)
    host.root.run("touch", directory / "plain.go", directory / "quadlet.go")
    both_reach("saved")
    # That is sooner than the 90 s for which systemd waits for anything that lingers.
    assert eventually("inactive", manager) == "inactive"
    assert not host.root.run("pgrep", "bypassd", check=False).stdout
    assert "timed out" not in host.journal(since, everything=True)
