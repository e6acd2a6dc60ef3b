"""Python's own test_socket and test_asyncio give the same results on both networks."""

import collections
import gc
import importlib
import multiprocessing
import os
import tempfile
import unittest
from concurrent.futures import ProcessPoolExecutor

from harness.net import switches

# Each suite, with the least number of tests that must pass for the comparison to mean anything.
SUITES = {"test.test_socket": 450, "test.test_asyncio": 2000}
WORKERS = 5
# Filled before the workers fork: tests cannot be pickled.
CLASSES = collections.defaultdict(list)


def flatten(suite):
    for item in suite:
        yield from flatten(item) if isinstance(item, unittest.TestSuite) else [item]


def run_class(name):
    # Many of the tests collect garbage, which would walk through all the others each time.
    gc.freeze()
    os.chdir(tempfile.mkdtemp())
    outcomes = {test.id(): "passed" for test in CLASSES[name]}
    result = unittest.TestSuite(CLASSES[name]).run(unittest.TestResult())
    for outcome, tests in ("skipped", result.skipped), ("failed", result.failures + result.errors):
        outcomes |= {getattr(test, "test_case", test).id(): outcome for test, _ in tests}
    return outcomes


def run_suites(only=None):
    """The outcome of each test, by its name. They mostly wait, so several classes run at once."""
    # No test may use the internet, or take minutes.
    importlib.import_module("test.support").use_resources = []
    for test in flatten(unittest.defaultTestLoader.loadTestsFromNames(SUITES)):
        if only is None or test.id() in only:
            CLASSES[test.id().rpartition(".")[0]].append(test)
    with ProcessPoolExecutor(1 if only else WORKERS, multiprocessing.get_context("fork")) as pool:
        return {name: outcome for outcomes in pool.map(run_class, CLASSES) for name, outcome in outcomes.items()}


def side_by_side(pair, only=None):
    jobs = [box.start(run_suites, only, timeout=400) for box in pair]
    return [job.result() for job in jobs]


def test_socket_and_asyncio(pair):
    assert [box(switches) for box in pair] == [False, True]
    stock, fast = side_by_side(pair)
    for suite, least in SUITES.items():
        assert sum(name.startswith(suite) for name, outcome in stock.items() if outcome == "passed") >= least
    # A few depend on timing, and fail now and then on either network. A true difference stays when they run alone.
    for _ in range(4):
        if differing := {name for name in stock if stock[name] != fast.get(name)}:
            for outcomes, again in zip((stock, fast), side_by_side(pair, differing), strict=True):
                outcomes |= again
    assert fast == stock
