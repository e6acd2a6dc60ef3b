"""Runs each case in a container on each network, and builds the suite's own programs."""

import inspect
import shutil
from pathlib import Path

import pytest

from compliance.cases import SUBJECT, on_neighbour
from compliance.differences import Differs
from compliance.tap import tap
from harness.commands import execute
from harness.net import new_port
from harness.scope import until_session_ends
from harness.testbed import Testbed

APPS = Path(__file__).parent / "apps"
# Name: the network, the fixture that gives the host, more arguments for `podman run`.
SETUPS = {
    "stock": ("stock", "host", []),
    "fast": ("fast", "host", []),
    "fast-runc": ("fast", "host", ["--runtime=runc"]),
    "fast-podman5.8": ("fast", "newer_host", []),
}
# Cases that older kernels keep on the bridge, with the first one that switches them: PIDFD_THREAD came in Linux 6.9.
SWITCHED_SINCE = {"test_thread_with_a_descriptor_table_of_its_own": (6, 9), "test_main_thread_has_exited": (6, 9)}


def pytest_configure(config):
    config.addinivalue_line("markers", "case: the test's body runs in a container; see compliance/cases.py")


def pytest_generate_tests(metafunc):
    if "subject" in metafunc.fixturenames:
        names = list(SETUPS) if getattr(metafunc.module, "CORE", False) else ["stock", "fast"]
        metafunc.parametrize("subject", names, indirect=True, scope="module")


@pytest.fixture(scope="session")
def newer_host():
    """With Podman 5.8. An instance of its own gives it the addresses that the cases know."""
    with until_session_ends():
        return Testbed("newer").main_host(newer_podman=True)


@pytest.fixture(scope="module")
def subject(request):
    network, fixture, args = SETUPS[request.param]
    host = request.getfixturevalue(fixture)
    args = [*args, f"--env=COMPLIANCE_NETWORK={network}", *getattr(request.module, "CONTAINER", [])]
    options = getattr(request.module, "NETWORK", None)
    joined = host.network("--ipv6", *options) if options and network == "fast" else network
    with host.container(*args, network=joined, name=SUBJECT) as box:
        box.network, box.joined = network, joined
        box.pid, daemon = box.inspect()["State"]["Pid"], host.daemon_pid()
        yield box
        assert host.daemon_pid() == daemon, "the daemon did not live through these cases"


@pytest.fixture(scope="module")
def neighbour(subject):
    with subject.host.container(network=subject.joined, name=on_neighbour.name) as box:
        yield box


@pytest.fixture(scope="module")
def pair(host, request):
    """A container on each network at once, stock first. Each has its port 8000 published on its `port`."""
    boxes = []
    for network in "stock", "fast":
        port, args = new_port(), getattr(request.module, "CONTAINER", [])
        boxes.append(host.container(f"-p{port}:8000", f"--env=COMPLIANCE_NETWORK={network}", *args, network=network))
        boxes[-1].port = port
    daemon = host.daemon_pid()
    yield boxes
    assert host.daemon_pid() == daemon, "the daemon did not live through these tests"


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not (mark := pyfuncitem.get_closest_marker("case")):
        return None
    box, function = pyfuncitem.funcargs["subject"], pyfuncitem.obj
    want, route, on_bypass = mark.kwargs["want"], mark.kwargs["route"], box.network == "fast"
    if isinstance(want, Differs):
        want = want.bypass if on_bypass else want.stock
    if box.host.linux < SWITCHED_SINCE.get(function.__name__, ()):
        route = "bridged"
    watch = route and box.host.root.serve(tap, box.pid)
    args = {name: pyfuncitem.funcargs[name] for name in inspect.signature(function).parameters}
    got = box(function, timeout=mark.kwargs["timeout"], **args)
    assert got == want, f"\n got {got!r}\nwant {want!r}"
    if watch:
        watch.send("stop")
        bridged = watch.result()
        if route == "switched" and on_bypass:
            assert not bridged, f"{bridged} of its connections were not switched"
        else:
            assert bridged, "none of its connections crossed the bridge"
    return True


@pytest.fixture(scope="session")
def c_build(testbed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("c")
    for source, flags in [
        (APPS / "calls32.c", ["-m32", "-nostdlib", "-fno-pie", "-no-pie", "-fno-stack-protector"]),
        (testbed.checkout / "contrib/bench/eintr.c", []),
    ]:
        execute(["cc", "-O1", "-static", *flags, "-o", directory / source.stem, source]).check()
    return directory


@pytest.fixture(scope="module")
def c_programs(c_build, subject):
    for program in c_build.iterdir():
        shutil.copy(program, subject.host.testbed.directory)


@pytest.fixture(scope="session")
def go_programs(testbed, host):
    for architecture in "amd64", "386":
        command = ["go", "build", "-o", testbed.directory / f"client-{architecture}", APPS / "client.go"]
        execute(command, env={"CGO_ENABLED": "0", "GOARCH": architecture}, timeout=300).check()
