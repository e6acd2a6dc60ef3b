"""Decorators for cases: tests whose body runs in a container, once on each network. conftest.py runs them.

A file's cases share one container, started with the file's CONTAINER arguments. Each case has a process of its own.
With NETWORK, a list of arguments for `podman network create`, its bypass network is a new one.
With CORE = True they also run under runc and under Podman 5.8.
"""

import os

import pytest

from harness.net import switched
from harness.place import Place

SUBJECT = "subject"
on_neighbour = Place("neighbour")


def case(want, route=None, timeout=120):
    """The function must return `want`."""
    mark = pytest.mark.case(want=want, route=route, timeout=timeout)
    return lambda function: pytest.mark.usefixtures("subject")(mark(function))


def switched_case(want, **options):
    """Also, its connections to far must cross the container's interface on stock, and none may on a bypass network."""
    return case(want, "switched", **options)


def bridged_case(want, **options):
    """Also, a connection to far must cross the container's interface on both networks."""
    return case(want, "bridged", **options)


def on_bypass():
    return os.environ["COMPLIANCE_NETWORK"] == "fast"


def check_path(sock):
    """Give the socket back, after checking that it is switched exactly if this is a bypass network."""
    assert switched(sock) == on_bypass(), f"switched is {switched(sock)}"
    return sock


def outside(port):
    """The host port that a container port is published on."""
    return port + 10000


def publish(*ports):
    return [f"--publish={outside(port)}:{port}" for port in ports]
