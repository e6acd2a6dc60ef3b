"""What test_guests.py asks of pairs holds for clients from another host too."""

import pytest

from test_guests import Route, TestRoute

__all__ = ["TestRoute"]


@pytest.fixture(scope="module")
def route(mesh, nodes):
    return Route.between(mesh.container(nodes[1]), mesh.container(nodes[0]))
