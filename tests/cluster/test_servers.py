"""The hand-over tests of test_pending_clients.py again, with the client on another host."""

import pytest

from test_pending_clients import Peers, TestHandOver

__all__ = ["TestHandOver"]


@pytest.fixture(scope="module")
def peers(mesh, nodes):
    return Peers.between(mesh.container(nodes[1]), mesh.container(nodes[0]))
