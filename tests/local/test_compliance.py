"""The compliance suite's cases, with a container on the same network in place of the machine `far`."""

import functools
import importlib
import itertools

import pytest

from compliance import test_published
from compliance.calls import storm
from compliance.differences import Differs
from harness.control import ctl
from harness.net import FAR
from harness.servers import default_servers

# Each takes no fixture, and cares only that its peer is elsewhere.
CASES = {
    "test_outbound": """
        blocking nonblocking every_family connect_again connect_elsewhere_while_connected reuse_after_disconnect
        reuse_after_a_refused_blocking_connect second_connect_reports_the_refusal reuse_after_the_refusal_was_read
        refused_socket_then_reaches_the_containers_loopback connected_socket_cannot_bind_listen_or_accept
        listener_cannot_connect send_timeout_limits_connect cloexec_and_nonblock_are_kept signal_driven_io
        bind_before_connect port_that_the_kernel_chose_at_bind_is_kept bound_port_is_taken_until_close
        name_is_known_while_connecting sockaddr_is_unchanged half_close close_reaches_the_server
        abort_reaches_the_server reset_by_the_server signal_interrupts_connect signal_restarts_connect
        signal_storm_connects_once threads multipath_tcp fast_open bulk_upload_by_sendfile""",
    "test_options": """
        common_option all_common_options_at_once rare_option options_survive_a_refusal_and_a_disconnect""",
    "test_descriptors": """
        duplicates_made_before_connect connection_lasts_until_the_last_duplicate_closes child_connects_for_its_parent
        parent_connects_for_its_child passed_to_another_process inherited_across_exec
        connect_leaves_no_descriptor_behind epoll_before_connect several_epolls epoll_made_after_earlier_connects
        epoll_registration_of_a_duplicate epoll_oneshot epoll_oneshot_that_has_fired_stays_silent
        epoll_keeps_all_64_bits_of_data epoll_inside_epoll epoll_follows_a_reconnect close_ends_the_registration
        another_thread_already_waits""",
}


def cases():
    for module, names in CASES.items():
        for name in names.split():
            yield pytest.param(getattr(importlib.import_module(f"compliance.{module}"), f"test_{name}"), id=name)


def marks(function, name):
    return [mark for mark in function.pytestmark if mark.name == name]


def wanted(rig, function):
    want = marks(function, "case")[0].kwargs["want"]
    want = want.bypass if isinstance(want, Differs) else want
    return want.replace(FAR, rig.address) if isinstance(want, str) else want


def variants(function):
    """The arguments of each run of a case."""
    choices = [[(mark.args[0], value) for value in mark.args[1]] for mark in marks(function, "parametrize")]
    return map(dict, itertools.product(*choices))


def with_a_neighbour(function, arguments):
    """Turns off `check_path`, which looks for the host's namespace. `far_neighbour` checks the counters instead."""
    function.__globals__.update(check_path=lambda sock: sock, on_bypass=lambda: True)
    # A debug build takes longer to make a pair than the usual storm leaves it.
    function.__globals__.update(storm=functools.partial(storm, every=0.003))
    return function(**arguments)


def ways(rig):
    [box] = (box for box in ctl(rig.host, "status")["containers"] if box["name"] == rig.client.name)
    return box["counts"]["ways"]


@pytest.fixture(scope="module")
def far_neighbour(rig):
    with rig.server.serve(default_servers):
        yield
        counts = ways(rig)
    assert not counts if rig.way == "bridge" else counts[rig.way] > 100


@pytest.mark.parametrize("case", list(cases()))
def test_with_a_neighbour(rig, far_neighbour, case):
    want = wanted(rig, case)
    for arguments in variants(case):
        got = rig.client(with_a_neighbour, case, arguments)
        assert got == want, arguments


@pytest.mark.parametrize(
    "case", [test_published.test_neighbour_is_seen_by_its_own_address, test_published.test_unpublished_port]
)
def test_as_a_server(rig, case):
    assert rig.server(case) == wanted(rig, case)
