"""Gives far the policy tests' names, and servers that speak TLS."""

import pytest

from intercept.sites import Sites
from policy.conftest import far_with_names, guarded

__all__ = ["far_with_names", "guarded"]


@pytest.fixture(scope="module")
def sites(testbed, far):
    return Sites(testbed, far)


@pytest.fixture
def inspected(guarded, sites):
    """Makes a network that inspects far.test, and trusts its authority."""
    return lambda *options: guarded("inspect=far.test", f"inspect_trust={sites.authority}", *options)
