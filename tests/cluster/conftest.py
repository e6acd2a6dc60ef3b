"""The fixtures of the multinode tests: three hosts for the whole session, and a Consul and a network per module."""

import pytest

from cluster.consul import Consul
from cluster.mesh import Mesh
from harness.scope import until_session_ends
from harness.testbed import KEEP, Testbed


@pytest.fixture(scope="session")
def testbed(session_scope):
    with until_session_ends():
        return Testbed("cluster")


@pytest.fixture(scope="session")
def nodes(testbed):
    with until_session_ends():
        hosts = [testbed.boot(name, keep=KEEP) for name in "abc"]
        for node in hosts:
            if KEEP:
                node.tidy()
            node.install()
    return hosts


@pytest.fixture(scope="session")
def host(nodes):
    return nodes[0]


@pytest.fixture(scope="session")
def far(testbed, nodes):
    return testbed.far


@pytest.fixture(scope="module")
def consul(testbed, nodes):
    return Consul(testbed)


@pytest.fixture(scope="module")
def mesh(consul, nodes):
    """A dual-stack network that all three hosts have joined."""
    return Mesh(consul, ipv6=True).of(*nodes)
