"""A pytest plugin that picks a lane's tests out of all the end-to-end tests. Each entry is the start of a test's id."""

import pytest

from harness.testbed import KERNEL

EVERY_LANE = [
    "tests/compliance/",
    "tests/kernels/test_kernel.py",
    "tests/stress/test_restarts.py::test_traffic_goes_on",
    "tests/stress/test_restarts.py::test_an_upgrade_in_place",
]
ONE_LANE = {
    # It has the kernel's TLS.
    "6.12": ["tests/seal/", "tests/cluster/test_encryption.py"],
    # Of the routing tests, it runs those of the pin.
    "6.1": ["tests/seal/test_routing.py", "tests/seal/test_races.py::test_no_race"],
    "selinux": ["tests/kernels/test_selinux.py", "tests/seal/test_races.py"],
}
# What emulation or these kernels cannot bear, and why.
LEFT_OUT = {
    **dict.fromkeys(
        [
            "tests/compliance/test_direct.py",
            "tests/seal/test_listener.py::test_no_race",
            "tests/seal/test_listener.py::test_the_race",
            "tests/seal/test_listener.py::test_every_client",
        ],
        "these kernels let a former listener connect, so the daemon gives out no host listener",
    ),
    "tests/compliance/test_python_suites.py": "3,000 tests on each network, with time limits of their own",
}
# The cases for what Linux 6.1 lacks: Landlock's rules for TCP, and SO_PEEK_OFF on a TCP socket.
NOT_ON_6_1 = [
    "tests/compliance/test_landlock.py",
    "tests/compliance/test_options.py::test_rare_option[fast-SO_PEEK_OFF]",
    "tests/compliance/test_options.py::test_accepted_socket_inherits_rare_option[fast-SO_PEEK_OFF]",
]
# For --brief: what fits into a few minutes. Most of the time goes into starting containers, so it takes whole files.
BRIEF = [
    "tests/kernels/test_kernel.py::test_the_host",
    "tests/kernels/test_kernel.py::test_a_container",
    "tests/kernels/test_selinux.py",
]


def pytest_addoption(parser):
    parser.addoption("--brief", action="store_true", help="only the few minutes of a lane that CI runs")


def among(item, entries):
    return item.nodeid.startswith(tuple(entries))


def is_on_fast(item):
    """The stock side and the other runtimes would take as long again each, and `make test` has them."""
    params = getattr(item, "callspec", None) and item.callspec.params or {}
    if KERNEL == "6.1" and among(item, ["tests/seal/test_routing.py"]):
        return params.get("guard") == "pin"
    return not among(item, ["tests/compliance/"]) or {params.get("subject"), params.get("network")} <= {"fast", None}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    lane = [*EVERY_LANE, *ONE_LANE.get(KERNEL, [])]
    if config.args_source is not config.ArgsSource.ARGS:
        stale = [
            entry
            for entry in [*lane, *LEFT_OUT, *NOT_ON_6_1, *BRIEF]
            if not any(among(item, [entry]) for item in items)
        ]
        if stale:
            raise pytest.UsageError(f"{__file__} names tests that do not exist: {', '.join(stale)}")

    def wanted(item):
        brief_enough = among(item, BRIEF) or not config.getoption("brief")
        left_out = [*LEFT_OUT, *(NOT_ON_6_1 if KERNEL == "6.1" else [])]
        return among(item, lane) and not among(item, left_out) and is_on_fast(item) and brief_enough

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
