"""Whenever a container ends, nothing of it stays: no process, port, thread, descriptor, record or connection."""

import concurrent.futures
import contextlib
import signal

import pytest

from harness.host import IMAGE, UNIT
from harness.net import CLOSED, FAR, HOST, new_port, switches, visit
from harness.servers import answering
from harness.wait import eventually
from stress import load, outages, stalls, watch
from stress.load import ask


@contextlib.contextmanager
def leaving_nothing(host, ports=1):
    host.systemctl("start", UNIT)
    before, published = watch.usage(host), [new_port() for _ in range(ports)]
    yield published
    assert watch.growth(host, before) == {}
    for port in published:
        assert watch.sockets(host, "--tcp", "--udp", "--listening", f"sport = {port}") == []


def test_killed_in_the_middle_of_everything(host, far, same_daemon):
    far.serve(stalls.black_hole, hole := new_port())
    with leaving_nothing(host, ports=2) as (parked, slow):
        box = host.container(f"-p{parked}:80", f"-p{slow}:81", f"-p{slow}:81/udp")
        box.serve(stalls.parked_accepts, 80, 4)
        box.serve(stalls.stalled_server, 81)
        clients = far.serve(stalls.waiting_clients, HOST, slow, 5)
        box.exec().serve(stalls.parked_connect, FAR, hole)
        box.serve(stalls.blocked_connects, FAR, hole, 200)
        assert eventually(201, watch.dialing, host, hole) == 201
        box.serve(load.spinner, FAR, CLOSED)
        box.remove()
    assert eventually(0, watch.dialing, host, hole) == 0
    assert ask(clients) == ["dropped"] * 5


def test_several_at_once_that_are_killed_or_end_by_themselves(host, far, same_daemon):
    def use(port):
        box = host.container(f"-p{port}:80")
        box.serve(answering, 80)
        assert (box(switches), far(visit, HOST, port)) == (True, "pong")
        return box.name

    with leaving_nothing(host, ports=6) as ports:
        with concurrent.futures.ThreadPoolExecutor(len(ports)) as pool:
            names = list(pool.map(use, ports))
        host.podman("kill", *names[:3])
        host.podman("kill", "--signal=TERM", *names[3:])
        host.podman("wait", *names)
    host.podman("rm", *names)


@pytest.mark.parametrize("remapped", [False, True], ids=["plugin-first", "hook-first"])
def test_killed_before_its_program_starts(host, same_daemon, remapped):
    box, image = host.planned_container(), ["--userns=keep-id", *host.slim_image()] if remapped else [IMAGE]
    with leaving_nothing(host) as [port]:
        host.podman("create", f"--name={box.name}", "--network=fast", f"-p{port}:80", *image, "true")
        host.podman("init", box.name)
        assert watch.backlog(host, port) == 0
        box.remove()


def test_a_start_that_fails(host, same_daemon):
    with leaving_nothing(host) as [port]:
        result = host.user.run("podman", "run", "--rm", "--network=fast", f"-p{port}:80", IMAGE, "/absent", check=False)
        assert "/absent" in result.stderr


def test_killed_together_with_the_daemon(host):
    with leaving_nothing(host) as [port]:
        box = host.container(f"-p{port}:80")
        box.serve(stalls.parked_accepts, 80)
        pid = box.inspect()["State"]["Pid"]
        with outages.frozen(host):
            host.root(outages.send, pid, signal.SIGKILL)
            outages.kill(host)
        host.podman("wait", box.name)
