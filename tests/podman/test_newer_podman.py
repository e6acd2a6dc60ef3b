"""The main tests of tests/podman again, on Podman 5.8 with its own netavark and runc."""

import pytest

from podman import test_containers_conf as containers_conf
from podman import test_docker_compose as docker_compose
from podman import test_front_ends as front_ends
from podman import test_lifecycle as lifecycle
from podman import test_network_changes as network_changes
from podman import test_shared_namespaces as shared_namespaces
from podman.checks import CRUN, KEEP_ID, RUNC, STOCK, probe, published, traffic


@pytest.fixture(scope="module")
def newer(testbed):
    host = testbed.boot("d")
    host.use_newer_podman()
    # conda-forge's Quadlet has a garbled path to Podman built in.
    host.user.write("/home/dev/.config/environment.d/quadlet.conf", "PODMAN=/usr/bin/podman\n")
    host.install()
    return host


@pytest.mark.parametrize("name", ["quadlet", "podman_compose", "kube_play", "docker_api"])
def test_front_end(newer, name):
    getattr(front_ends, f"test_{name}")(newer)


def test_docker_compose(newer):
    front_ends.serve_docker_api(newer)
    docker_compose.test_services_find_each_other_by_name(newer)


def test_the_file_for_rootless_users_is_read(newer):
    assert containers_conf.pool_in_use(newer) == "172.29"


def test_a_stock_network_gets_the_port_helper_below_podmans_own_prefix(newer):
    assert traffic(*published(newer, network="stock")) == STOCK


def test_pod(newer):
    shared_namespaces.test_pod(newer, RUNC, KEEP_ID)


def test_every_kind_of_restart(newer):
    lifecycle.test_every_kind_of_restart(newer, KEEP_ID)


def test_health_check(newer):
    """conda-forge builds Podman without systemd's timers, so the check is started by hand."""
    box = newer.container(RUNC, f"--health-cmd={probe(newer)}")
    newer.podman("healthcheck", "run", box.name)
    assert lifecycle.first_health_check(box) == "switched=True"


def test_reload_resets_nothing_and_disconnect_resets_all(newer, far):
    network_changes.test_reload_resets_nothing_and_disconnect_resets_all(newer, far, CRUN)
