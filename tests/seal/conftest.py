"""The fixtures of the seal's tests: the program race.c, and a host whose settings may be changed."""

from pathlib import Path

import pytest

from harness.commands import execute


@pytest.fixture(scope="session")
def race_program(testbed, host):
    execute(
        ["cc", "-O1", "-static", "-pthread", "-o", testbed.directory / "race", Path(__file__).parent / "race.c"]
    ).check()


@pytest.fixture(scope="module")
def spare(testbed):
    """A host whose routes and settings the tests may change."""
    host = testbed.boot("c")
    host.install()
    return host
