"""The harness itself: a failure elsewhere must fail the test, and nothing may outlive its job."""

import pytest

from harness.commands import listening
from harness.net import FAR, HOST, new_port, switches, visit
from harness.place import RemoteError, from_caller, on_far
from harness.servers import answering
from harness.wait import wait_for


def divide(dividend, divisor):
    return dividend / divisor


def doubler():
    yield
    yield from_caller() * 2


def test_results_and_failures_come_back(host):
    assert host.user(divide, 6, divisor=3) == 2
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        host.user(divide, 1, 0)
    job = host.root.serve(doubler)
    job.send(21)
    assert job.result() == 42


def test_commands(host, far):
    assert [place.out("id", "-u") for place in (host.user, host.root, far)] == ["1000", "0", "0"]
    failed = host.user.run("sh", "-c", "cat >&2; exit 3", stdin="text", check=False)
    assert (failed.returncode, failed.stderr) == (3, "text")
    with pytest.raises(AssertionError, match="ended with 1"):
        host.user.run("false")


def test_a_job_takes_its_processes_with_it(far):
    port = new_port()
    with far.spawn("socat", f"TCP-LISTEN:{port},fork", "PIPE", port=port):
        assert far(visit, FAR, port) == "ping"
    assert not far(listening, port)


def visit_from_far(port):
    return on_far(visit, HOST, port)


def test_places_reach_each_other(host):
    port = new_port()
    box = host.container(f"-p{port}:8000", network="stock")
    box.serve(answering, 8000)
    assert box.exec("--user=nobody")(visit_from_far, port) == "pong"


def test_switched_tells_the_namespaces_apart(host):
    assert [host.container(network=network)(switches) for network in ("stock", "host")] == [False, True]


def test_a_panic_is_noticed(bare_host):
    bare_host.user.run("systemd-cat", "echo", "thread 'main' panicked at nowhere")
    wait_for(lambda: "panicked" in bare_host.journal(everything=True))
    with pytest.raises(AssertionError, match="panicked at nowhere"):
        bare_host.check_health()
