"""Quadlet, podman-compose, `podman kube play`, the Docker API and `podman build` with a bypass network."""

import importlib
import json

from harness.host import IMAGE, unique
from harness.net import new_port, visit
from harness.scope import defer
from harness.servers import answering
from podman import quadlet
from podman.checks import SWITCHED, configure, probe, traffic


def test_quadlet(host):
    box, port = quadlet.define(host)
    for verb in "start", "restart":
        host.systemctl(verb, box.name)
        assert traffic(box.wait(), port) == SWITCHED


def service(box, **more):
    return {"image": IMAGE, "container_name": box.name, "command": box.command, "volumes": ["/share:/share"], **more}


def test_podman_compose(host):
    web, database, port = host.planned_container(), host.planned_container(), new_port()
    services = {
        "web": service(web, ports=[f"{port}:8000"], networks=["default", "back"]),
        "database": service(database, networks=["back"]),
    }
    networks = {"default": {"driver": "bypass", "driver_opts": {"exclude": "192.0.2.0/24"}}, "back": {"internal": True}}
    model = json.dumps({"services": services, "networks": networks})
    compose = "podman-compose", "--file", host.user.write(f"/tmp/{unique('project')}/compose.yaml", model)
    defer(host.user.run, *compose, "down")
    host.user.run(*compose, "up", "--detach")
    database.wait().serve(answering, 8000)
    assert traffic(web.wait(), port) == SWITCHED
    assert web(visit, "database", 8000) == "pong"


def test_kube_play(host):
    name, port = unique("kube"), new_port()
    box = host.planned_container(f"{name}-web")
    container = {
        "name": "web",
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": box.command,
        "ports": [{"containerPort": 8000, "hostPort": port}],
        "volumeMounts": [{"name": "share", "mountPath": "/share"}],
    }
    spec = {"containers": [container], "volumes": [{"name": "share", "hostPath": {"path": "/share"}}]}
    model = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    host.podman("kube", "play", "--network=fast", "-", stdin=model)
    defer(host.podman, "kube", "down", "-", stdin=model)
    assert traffic(box.wait(), port) == SWITCHED


def serve_docker_api(host):
    host.systemctl("start", "podman.socket")
    defer(host.systemctl, "stop", "podman.socket", "podman.service")


def run_through_docker(network, name, command, port):
    # Only the hosts have this package.
    client = importlib.import_module("docker").DockerClient("unix:///run/user/1000/podman/podman.sock")
    made = client.networks.create(network, driver="bypass", options={"com.docker.network.driver.mtu": "1400"})
    options = {"name": name, "network": network, "ports": {8000: port}, "volumes": ["/share:/share"]}
    client.containers.run(IMAGE, command, detach=True, **options)
    return made.attrs["Driver"]


def test_docker_api(host):
    network = unique("docker")
    defer(host.podman, "network", "rm", "--force", network)
    box, port = host.planned_container(), new_port()
    serve_docker_api(host)
    assert host.user(run_through_docker, network, box.name, box.command, port) == "bypass"
    assert traffic(box.wait(), port) == SWITCHED
    assert box.out("cat", "/sys/class/net/eth0/mtu") == "1400"
    # The service ends by itself when it is idle, and the container has to outlive it.
    host.systemctl("stop", "podman.service")
    assert traffic(box, port) == SWITCHED


def test_build_works_unswitched(host):
    """Rootless builds never join a Podman network: not the default one, and not by name."""
    configure(host, '[containers]\nnetns = "bridge"\n[network]\ndefault_network = "fast"\n')
    assert host.podman("run", "--rm", "-v/share:/share", IMAGE, "sh", "-c", probe(host)) == "switched=True"
    recipe = host.user.write("/tmp/build/Containerfile", f"FROM {IMAGE}\nRUN {probe(host)} && exit 7\n")
    # The step ends in an error of its own, which spares us the slow commit of a layer.
    build = "podman", "build", "-v/share:/share", "--file", recipe
    result = host.user.run(*build, check=False)
    assert (result.stdout.splitlines()[-1], result.returncode) == ("switched=False", 7)
    assert "cannot use networks as rootless" in host.user.run(*build, "--network=fast", check=False).stderr
