"""Python's own test_socket and test_asyncio give the same results on both networks."""

import os
from xml.etree import ElementTree

from harness.commands import execute
from harness.net import switches


def run_suites(*args):
    """The outcome of each test, by its name."""
    report = f"/tmp/report-{os.getpid()}.xml"
    result = execute(["python3", "-m", "test", "--timeout=200", f"--junit-xml={report}", *args], timeout=400)
    assert os.path.exists(report), result
    kinds = {"failure", "error", "skipped"}
    return {
        test.get("name"): next((child.tag for child in test if child.tag in kinds), "passed")
        for test in ElementTree.parse(report).iter("testcase")
    }


def side_by_side(pair, *args):
    jobs = [box.start(run_suites, *args, timeout=420) for box in pair]
    return [job.result() for job in jobs]


def test_socket_and_asyncio(pair):
    assert [box(switches) for box in pair] == [False, True]
    suites = "test_socket", "test_asyncio"
    stock, fast = side_by_side(pair, "-j4", *suites)
    assert stock.keys() == fast.keys()
    for suite, least in zip(suites, (400, 2000), strict=True):
        assert sum(outcome == "passed" for name, outcome in stock.items() if f".{suite}." in name) > least
    # A few of them depend on timing, and fail now and then on a busy machine. Those get a second run, alone.
    if differing := [name for name in stock if stock[name] != fast[name]]:
        stock, fast = side_by_side(pair, *(f"--match={name}" for name in differing), *suites)
        assert stock.keys() >= set(differing)
    assert fast == stock
