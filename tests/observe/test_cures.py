"""Each reason that has a cure. A case yields a container that has the reason, follows the cure, and yields again."""

import json
import socket

import pytest

from harness.control import ROOT, diagnosis, properties, temporary_file
from harness.host import unique
from harness.net import switches
from harness.place import from_caller
from harness.scope import defer
from harness.wait import wait_for
from stress import outages

DROP_IN = "/home/dev/.config/containers/containers.conf.d/70-mine.conf"
IN_PODMANS = "podman unshare --rootless-netns /usr/sbin/"
RULE = "nft 'table inet own { chain own { type filter hook forward priority 0; tcp dport 9 reject; }; }'"
# Those that need a host of their own, with the test that follows their cure.
ELSEWHERE = {
    "lost-listener": "stress/test_units.py::test_a_container_that_has_lost_its_listener_is_named_with_a_hint",
    "selinux": "kernels/test_selinux.py::test_where_the_label_is_refused_a_container_works_unswitched",
}


def restarted(box):
    box.host.podman("restart", "--time=0", box.name)
    return box.wait()


def own_firewall(host):
    box = host.container("--cap-add=NET_ADMIN")
    box.sh(RULE.replace("forward", "output"))
    yield box, "`nft list ruleset`"
    assert "table inet own" in box.sh("nft list ruleset; nft delete table inet own")
    yield box


def podman_firewall(host):
    box = host.container()
    host.user.sh(IN_PODMANS + RULE)
    yield box, "`podman unshare --rootless-netns nft list ruleset`"
    assert "table inet own" in host.user.sh(f"{IN_PODMANS}nft list ruleset; {IN_PODMANS}nft delete table inet own")
    yield box


def podman_route(host):
    box = host.container()
    host.user.sh(IN_PODMANS + "ip route add blackhole 192.0.2.0/24")
    yield box, "`podman unshare --rootless-netns ip route`"
    assert "blackhole" in host.user.sh(f"{IN_PODMANS}ip route; {IN_PODMANS}ip route del 192.0.2.0/24")
    yield box


def pasta(host):
    temporary_file(host, DROP_IN, '[network]\npasta_options = ["--no-tcp"]\n')
    with host.container() as box:
        yield box, "out of pasta_options"
    host.user.run("rm", DROP_IN)
    yield host.container()


def run_without(host, option, cure):
    yield host.container(option), cure
    yield host.container()


def opted_out(host):
    yield from run_without(host, "--annotation=io.bypassd.mode=off", "without that annotation")


def with_profile(host, **fields):
    temporary_file(host, path := "/home/dev/profile.json", json.dumps({"defaultAction": "SCMP_ACT_ALLOW", **fields}))
    return f"--security-opt=seccomp={path}"


def taking_listeners(path):
    with socket.create_server(path, family=socket.AF_UNIX):
        yield
        from_caller()


def own_listener(host):
    host.user.serve(taking_listeners, path := f"/tmp/{unique('agent')}.sock")
    yield from run_without(host, with_profile(host, listenerPath=path), "no listenerPath")


def profile(host):
    condition = {"index": 0, "value": 999, "op": "SCMP_CMP_EQ"}
    denial = {"names": ["connect"], "action": "SCMP_ACT_ERRNO", "args": [condition]}
    yield from run_without(host, with_profile(host, syscalls=[denial]), "default seccomp profile")


def runtime(host):
    """The runtime is known by its name, so crun under gVisor's will do."""
    host.root.run("ln", "-s", "/usr/bin/crun", "/usr/bin/runsc")
    defer(host.root.run, "rm", "/usr/bin/runsc")
    yield from run_without(host, "--runtime=runsc", "crun or runc")


def mode_off(host):
    box = host.container(network=(network := host.network("-omode=off")))
    host.user.run("bypassctl", "set-mode", network, "full")
    yield box, "restart the container"
    yield restarted(box)


def no_hook(host):
    box = host.container(network="stock")
    host.podman("network", "connect", "fast", box.name)
    yield box, "restart the container, and"
    yield restarted(box)


def no_answer(host):
    host.systemctl("start", "bypassd")
    with outages.frozen(host):
        box = host.container()
    yield box, "restart the container"
    yield restarted(box)


CASES = own_firewall, podman_firewall, podman_route, pasta, opted_out, own_listener, profile, runtime
CASES += mode_off, no_hook, no_answer


@pytest.mark.parametrize("case", CASES)
def test_following_the_cure_gets_the_container_switched(host, case):
    def advice(box):
        return host.user.run("bypassctl", "status", box.name, check=False).stdout.partition("Cure: ")[2]

    steps = case(host)
    box, words = next(steps)
    cure = properties(host, ROOT, "Manager")["Cures"][case.__name__.replace("_", "-")]
    assert wait_for(advice, box) == cure and words in cure
    box = next(steps)
    assert box(switches) and not advice(box)


def test_every_cure_has_a_case(host):
    named = {case.__name__.replace("_", "-") for case in CASES}
    assert set(properties(host, ROOT, "Manager")["Cures"]) == named | set(ELSEWHERE)
    for file, name in (test.split("::") for test in ELSEWHERE.values()):
        assert f"def {name}(" in (host.testbed.checkout / "tests" / file).read_text()


def test_doctor_names_the_pasta_forwarder_of_podman_6(host):
    """Only the version is made up: no Podman 6 is packaged."""
    shim = '#!/bin/sh\n[ "$1" = --version ] && echo podman version 6.0.0 || exec /usr/bin/podman "$@"\n'
    host.user.write("/tmp/six/podman", shim, 0o755)
    options = {"env": {"PATH": "/tmp/six:/usr/bin"}}
    temporary_file(host, DROP_IN, '[network]\nrootless_port_forwarder = "pasta"\n')
    found = diagnosis(host, **options)
    assert 'rootless_port_forwarder = "rootlessport"' in found["helper"] and "hooks-dir" not in str(found)
    host.user.write(DROP_IN, '[network]\nrootless_port_forwarder = "rootlessport"\n')
    assert diagnosis(host, **options) == {}
