"""The fixtures of the end-to-end tests. harness/__init__.py explains them."""

import os
import time

import pytest

from harness.scope import scope
from harness.testbed import HOSTS, KERNEL, Testbed

JOURNAL_LINES = 60
# These need a virtual machine.
collect_ignore = [] if KERNEL else ["kernels"]


@pytest.fixture(scope="session", autouse=True)
def session_scope():
    if os.geteuid():
        pytest.fail("the end-to-end tests boot throwaway hosts, which needs root; run them with sudo", pytrace=False)
    with scope():
        yield


@pytest.fixture(scope="session")
def testbed(session_scope):
    return Testbed()


@pytest.fixture(scope="session")
def host(testbed):
    return testbed.main_host()


@pytest.fixture(scope="session")
def far(testbed, host):
    return testbed.far


@pytest.fixture(scope="module", autouse=True)
def module_scope(host):
    """Depends on `host` so that the session's things are made first, and never fall into a narrower scope."""
    with scope():
        yield


@pytest.fixture(scope="module", autouse=True)
def daemon_that_can_seal(request, host, module_scope):
    if KERNEL == "selinux" and request.path.parent.name == "seal":
        host.label_daemon_as_podman()


@pytest.fixture(autouse=True)
def function_scope(request):
    request.node.started = time.time()
    with scope():
        yield


@pytest.fixture
def bare_host(testbed):
    return testbed.boot("b")


@pytest.fixture
def fresh_host(bare_host):
    bare_host.install()
    return bare_host


@pytest.fixture(params=["stock", "fast"])
def network(request):
    return request.param


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    for host in HOSTS if report.failed else []:
        logs = {"the daemon's journal": host.journal} | ({"denials": host.denials} if KERNEL == "selinux" else {})
        for title, read in logs.items():
            try:
                lines = read(since=getattr(item, "started", None)).splitlines()
            except (OSError, AssertionError) as error:
                lines = [f"unreadable: {error}"]
            if lines:
                report.sections.append((f"{title} on host {host.name}", "\n".join(lines[-JOURNAL_LINES:])))
