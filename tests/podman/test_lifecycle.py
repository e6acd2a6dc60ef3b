"""Containers stay switched through restarts, pauses and health checks."""

import os
import signal

import pytest

from harness.net import ECHO, FAR, switches, visit
from harness.servers import reporting
from harness.wait import wait_for
from podman.checks import CRUN, KEEP_ID, RUNC, SWITCHED, holding, probe, published, records, state_of, traffic


@pytest.mark.parametrize("option", [RUNC, KEEP_ID])
def test_every_kind_of_restart(host, option):
    box, port = published(host, "--restart=always", option)
    box.start(os.kill, 1, signal.SIGTERM)
    wait_for(lambda: (found := box.inspect())["RestartCount"] and found["State"]["Running"], seconds=60)
    assert traffic(box.wait(), port) == SWITCHED
    host.podman("restart", box.name)
    assert traffic(box.wait(), port) == SWITCHED
    host.podman("stop", box.name)
    wait_for(lambda: box.name not in records(host))
    host.podman("start", box.name)
    assert traffic(box.wait(), port) == SWITCHED


def test_pause_loses_no_connection_and_no_client(host, far):
    box, port = published(host)
    box.serve(reporting, 8000)
    held = box.serve(holding, FAR, ECHO)
    host.podman("pause", box.name)
    visitor = far.start(visit, host.address, port, 60)
    wait_for(host.user.out, "ss", "-Htn", f"sport = {port}")
    host.podman("unpause", box.name)
    assert (visitor.result(), held.first, state_of(held), box(switches)) == (SWITCHED["in"], True, "open", True)


def first_health_check(box):
    return wait_for(lambda: box.inspect()["State"]["Health"]["Log"], seconds=60)[0]["Output"].strip()


@pytest.mark.parametrize("runtime", [CRUN, RUNC])
def test_health_check(host, runtime):
    box = host.container(runtime, f"--health-cmd={probe(host)}", "--health-interval=1h")
    assert first_health_check(box) == "switched=True"
    assert box(switches)
