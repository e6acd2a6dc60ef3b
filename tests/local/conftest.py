"""The fixtures of the tests of `local=`. One network for each of its values serves a whole file."""

import pytest

from harness.wait import wait_for
from local.requests import greeting
from local.rig import WAYS, Rig, start_helper


def pytest_configure(config):
    config.addinivalue_line("markers", "case: one of the compliance suite's cases, which these tests import")


@pytest.fixture(scope="module")
def helper(host):
    start_helper(host)
    assert wait_for(host.user, greeting) == {"Ok": None}


@pytest.fixture(scope="module", params=WAYS)
def rig(host, helper, request):
    made = Rig(host, request.param)
    with made.server, made.client:
        yield made
