"""`bypassctl publish` and `unpublish`, on running containers and pods."""

import os
import random
import signal

import pytest

from harness.control import NAME, ROOT, bus, ctl, refusal, shown, varlink
from harness.host import unique
from harness.net import FAR, FAR6, HOST, HOST6, new_port, visit
from harness.scope import defer
from harness.servers import answering, echoing, reporting
from harness.wait import eventually, wait_for
from ports.clients import ask, udp_reporting
from stress import outages
from test_ports import holders, holding, ping_again

CLOSED = "ECONNREFUSED"


def ports(host, name):
    listed = shown(host, "containers", name)["ports"]
    return {(port["protocol"], port["host_port"]): port["container_port"] for port in listed}


@pytest.mark.parametrize("starts_with_a_port", [True, False])
def test_ports_open_and_close(host, far, starts_with_a_port):
    box, port = host.container(*[f"-p{new_port()}:9"] * starts_with_a_port), new_port()
    box.serve(reporting, 8000)
    box.serve(udp_reporting, 53)
    said = host.user.out("bypassctl", "publish", box.name, f"{port}:8000", f"{port}:53/udp")
    assert said.splitlines() == [f"8000/tcp -> 0.0.0.0:{port}", f"53/udp -> 0.0.0.0:{port}"]
    path = "switched" if starts_with_a_port else "unswitched"
    assert (far(visit, HOST, port), far(ask, HOST6, port)) == (f"{path} {FAR}", FAR6)
    assert str(port) not in host.podman("port", box.name)
    ctl(host, "unpublish", box.name, port)
    assert (far(visit, HOST, port), far(ask, HOST, port)) == (CLOSED, FAR)
    ctl(host, "unpublish", box.name, f"{port}/udp")
    assert (far(ask, HOST, port, 2), len(ports(host, box.name))) == ("nothing", starts_with_a_port)


def test_every_form_of_a_mapping(host, far):
    box, (local, six, first, last) = host.container(), [new_port() for _ in range(4)]
    for inner in 8000, 8001:
        box.serve(answering, inner, str(inner))
    forms = f"127.0.0.1:{local}:8000/tcp", f"[{HOST6}]:{six}:8000", f"{first}-{last}:8000-8001", "8001", f"{HOST}::8000"
    picked = [port["host_port"] for port in ctl(host, "publish", box.name, *forms)["ports"]][-2:]
    assert (host.user(visit, "127.0.0.1", local), far(visit, HOST, local)) == ("8000", CLOSED)
    assert (far(visit, HOST6, six), far(visit, HOST, six)) == ("8000", CLOSED)
    assert [far(visit, HOST, port) for port in (first, last, *picked)] == ["8000", "8001", "8001", "8000"]


def test_a_port_from_the_start_closes_and_its_clients_go_on(host, far):
    box = host.container(f"-p{(port := new_port())}:8000")
    box.serve(echoing, 8000)
    held = far.serve(holding, HOST, port)
    ctl(host, "unpublish", box.name, port)
    assert (far(visit, HOST, port), ping_again(held)) == (CLOSED, "ping")
    host.podman("restart", "--time=0", box.name)
    box.wait().serve(echoing, 8000)
    assert far(visit, HOST, port) == "ping"


def test_a_pod_by_its_name_and_ports_end_with_it(host, far):
    pod, port = unique("pod"), new_port()
    host.podman("pod", "create", "--network=fast", pod)
    defer(host.podman, "pod", "rm", "--force", "--time=0", pod)
    host.container(f"--pod={pod}", network=None).serve(reporting, 8000)
    ctl(host, "publish", pod, f"{port}:8000")
    assert far(visit, HOST, port).endswith(FAR)
    host.podman("pod", "restart", pod)
    assert eventually(CLOSED, far, visit, HOST, port) == CLOSED


def test_a_refused_mapping_changes_nothing(host, far):
    free, own, busy = new_port(), new_port(), new_port()
    box = host.container(f"-p{own}:8000")
    host.user.serve(answering, busy)
    causes = {
        f"{busy}:80": "address already in use",
        f"{own}:81": "unpublish that",
        "80:80": "privileged port",
        f"192.0.2.7:{new_port()}:80": "not an address of this host",
        "70000:80": "70000",
        "9000-9002:80-81": "9000-9002",
        f"{new_port()}:80/sctp": "sctp",
    }
    for mapping, cause in causes.items():
        assert cause in refusal(host, "bypassctl", "publish", box.name, f"{free}:8000", mapping), mapping
    assert f"{free} is not published" in refusal(host, "bypassctl", "unpublish", box.name, own, free)
    assert (ports(host, box.name), far(visit, HOST, free)) == ({("tcp", own): 8000}, CLOSED)


def test_over_dbus_and_varlink(host, far):
    box, first, second = host.container(), new_port(), new_port()
    box.serve(answering, 8000)
    [path] = bus(host, ROOT, "Manager.GetContainer", box.name)
    call = "busctl", "--user", "call", NAME, path, f"{NAME}.Container"
    assert host.user.out(*call, "Publish", "as", 1, f"{first}:8000") == f'a(ssqq) 1 "tcp" "0.0.0.0" {first} 8000'
    varlink(host, "Publish", container=box.name, mappings=[f"{second}:8000"])
    assert [far(visit, HOST, port) for port in (first, second)] == ["pong"] * 2
    host.user.out(*call, "Unpublish", "as", 1, second)
    varlink(host, "Unpublish", container=box.name, host_ports=[str(first)])
    assert [far(visit, HOST, port) for port in (first, second)] == [CLOSED] * 2


def routing(box):
    return box.sh("ip rule; ip -6 rule; ip route show table all | grep -v 'table local\\|fe80'; ip -br address show lo")


@pytest.mark.parametrize("options", [[], ["--internal"]], ids=["open", "internal"])
def test_random_changes_and_kills_lose_no_port_and_leave_no_rule(host, far, options):
    """The model is a dictionary. After each step, every port must answer as it says."""
    chance, outer, anchor = random.Random(len(options)), [new_port() for _ in range(3)], new_port()
    box = host.container(f"-p{anchor}:8002", network=host.network(*options))
    before, model = routing(box), {}
    for inner in 8000, 8001:
        box.serve(answering, inner, str(inner))
        box.serve(udp_reporting, inner)

    def toggle():
        key = protocol, port = chance.choice(["tcp", "udp"]), chance.choice(outer)
        if model.pop(key, None):
            ctl(host, "unpublish", box.name, f"{port}/{protocol}")
        else:
            model[key] = chance.choice([8000, 8001])
            ctl(host, "publish", box.name, f"{port}:{model[key]}/{protocol}")

    def helpers():
        return {pid for path, pid in host.root(holders, anchor).items() if path.endswith("/rootlessport")}

    def kill_helper():
        [old] = wait_for(helpers)
        host.user(os.kill, old, signal.SIGKILL)
        wait_for(lambda: helpers() - {old}, what="another port helper")

    def kill_daemon():
        outages.kill(host)

    def observed():
        return [(far(visit, HOST, port), far(ask, HOST, port, 2)) for port in outer], ports(host, box.name)

    steps = [toggle] * 12 + [kill_helper, kill_daemon] * 2
    chance.shuffle(steps)
    for step in steps:
        step()
        answers = [
            (str(model.get(("tcp", port), CLOSED)), FAR if ("udp", port) in model else "nothing") for port in outer
        ]
        want = answers, {**model, ("tcp", anchor): 8002}
        assert eventually(want, observed) == want, step.__name__
    ctl(host, "unpublish", box.name, anchor, *(f"{port}/{protocol}" for protocol, port in model))
    assert eventually(before, routing, box) == before
