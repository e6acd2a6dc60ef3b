"""Gives far more addresses and a name server, for each module."""

import pytest

from harness.net import FAR
from policy.servers import OTHER, OTHER6, name_server
from ports.clients import add_address


@pytest.fixture(scope="module", autouse=True)
def far_with_names(far):
    for address in OTHER, OTHER6:
        add_address(far, address)
    far.serve(name_server)


@pytest.fixture
def guarded(host):
    """Makes a dual-stack network with these options, whose names come from far."""
    return lambda *options: host.network("--ipv6", f"--dns={FAR}", *(f"--opt={option}" for option in options))
