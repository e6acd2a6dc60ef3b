"""Docker Compose v2, which goes through Podman's Docker API."""

import json

import pytest

from harness.control import refusal
from harness.host import unique
from harness.net import FAR, answer, listener, new_port, own_addresses, switches, visit
from harness.scope import defer
from harness.servers import answering
from podman.test_front_ends import serve_docker_api, service


@pytest.fixture(autouse=True)
def docker_api(host):
    serve_docker_api(host)


def compose_command(host, services, driver="bypass", labels=None):
    """For a project that lasts until the test ends."""
    model = {"services": services, "networks": {"default": {"driver": driver, "labels": labels or {}}}}
    file = host.user.write(f"/tmp/{unique('project')}/compose.yaml", json.dumps(model))
    command = "env", "DOCKER_HOST=unix:///run/user/1000/podman/podman.sock", "docker-compose", "--file", file
    defer(host.user.run, *command, "down", "--timeout=0")
    return command


def project_of_one(host, **network):
    box = host.planned_container()
    host.user.run(*compose_command(host, {"only": service(box)}, **network), "up", "--detach")
    return box.wait()


def asking(name, upstream):
    """Answer each client on port 8000 with what the upstream service says."""
    server = listener(8000)
    yield
    while True:
        answer(server.accept()[0], f"{name} < {visit(upstream, 8000)}")


def test_services_find_each_other_by_name(host):
    (proxy, app, database), port = (host.planned_container() for _ in range(3)), new_port()
    services = {"proxy": service(proxy, ports=[f"{port}:8000"]), "app": service(app), "database": service(database)}
    host.user.run(*compose_command(host, services), "up", "--detach")
    database.wait().serve(answering, 8000, "database")
    app.wait().serve(asking, "app", "database")
    proxy.wait().serve(asking, "proxy", "app")
    assert host.testbed.far(visit, host.address, port) == "proxy < app < database"
    assert proxy(switches) and app(switches) and database(switches)


def test_projects_are_isolated_from_each_other_and_from_stock_ones(host):
    client = project_of_one(host)
    assert client(switches)

    def address_of_server(**network):
        server = project_of_one(host, **network)
        server.serve(answering, 8000)
        [address] = server(own_addresses)
        assert server(visit, address, 8000) == "pong"
        return address

    assert client(visit, address_of_server(labels={"io.bypassd.isolate": "false"}), 8000) == "pong"
    for driver in "bypass", "bridge":
        assert client(visit, address_of_server(driver=driver), 8000, 1) == "ETIMEDOUT"


def test_labels_give_options(host):
    box = project_of_one(host, labels={"io.bypassd.exclude": FAR, "io.bypassd.mtu": 1400})
    assert not box(switches)
    assert box.out("cat", "/sys/class/net/eth0/mtu") == "1400"


@pytest.mark.parametrize(
    ("label", "words"),
    [("mode", 'label io.bypassd.mode: mode "fats" is not one of off'), ("speed", '"speed" is not one of mode')],
)
def test_a_wrong_label_stops_the_project(host, label, words):
    services = {"only": service(host.planned_container())}
    command = compose_command(host, services, labels={f"io.bypassd.{label}": "fats"})
    assert words in refusal(host, *command, "up", "--detach")
