"""Changes to the host's addresses and routes, reboots, and other Podman setups. The tests share a host of their own."""

import pytest

from harness.host import IMAGE
from harness.net import ECHO, FAR, FAR6, new_port, switches, visit
from harness.scope import defer
from harness.servers import answering, reporting
from harness.wait import eventually
from podman import quadlet
from podman.checks import SWITCHED, configure, holding, published, records, slim_container, state_of, traffic

# An address of far's that only a default route leads to, and a second subnet on the wire.
BEYOND, WIFI_HOST, WIFI_ROUTER = "198.19.1.1", "198.19.0.1", "198.19.0.2"


@pytest.fixture(scope="module")
def spare(testbed):
    host = testbed.boot("c")
    host.install()
    return host


@pytest.fixture
def source_of(far):
    """Gives a function that tells from which address a container's switched connection reaches BEYOND."""
    addresses = f"ip address {{0}} {BEYOND}/32 dev lo; ip address {{0}} {WIFI_ROUTER}/24 dev eth0"
    far.sh(addresses.format("add"))
    defer(far.sh, addresses.format("del"))
    far.serve(reporting, port := new_port())

    def source(box):
        assert box(switches, BEYOND)
        return box(visit, BEYOND, port).split()[-1]

    return source


def test_slirp4netns(spare):
    configure(spare, '[network]\ndefault_rootless_network_cmd = "slirp4netns"\n')
    box, port = published(spare)
    assert "slirp4netns" in spare.user.out("ps", "-eo", "comm")
    assert traffic(box, port) == SWITCHED
    spare.user.serve(answering, service := new_port())
    assert box(visit, "host.containers.internal", service) == "pong"


def copy_iptables_from_the_image(host):
    archive, packages = (
        f"{host.testbed.inside}/iptables.tar",
        "iptables libip[46]tc2 libnetfilter-conntrack3 libnfnetlink0",
    )
    listed = f"dpkg-query -Wf '${{db-fsys:Files}}' {packages} | grep -E '^ /usr/(sbin|lib)/'"
    pack = f"tar --no-recursion -cf {archive} $({listed}) /etc/alternatives/ip*tables* /usr/sbin/ip*tables*"
    host.podman("run", "--rm", "--network=none", "-v/share:/share", IMAGE, "sh", "-c", pack)
    host.root.run("tar", "-C/", "-xf", archive)


def test_iptables_firewall_driver(spare):
    copy_iptables_from_the_image(spare)
    configure(spare, '[network]\nfirewall_driver = "iptables"\n')
    box, port = published(spare)
    assert "NETAVARK_FORWARD" in spare.podman("unshare", "--rootless-netns", "/usr/sbin/iptables-save")
    assert traffic(box, port) == SWITCHED
    held = box.serve(holding, FAR, ECHO)
    spare.container(network=spare.network("--opt=isolate=true"))
    assert (traffic(box, port), state_of(held)) == (SWITCHED, "open")


def test_host_gets_another_address(spare, far, source_of):
    box, port = published(spare)
    box.serve(reporting, 8000)
    assert source_of(box) == spare.address
    move = "ip address del {}/24 dev eth0; ip address add {}/24 dev eth0; ip route add default via " + FAR
    spare.root.sh(move.format(spare.address, new := "198.18.0.40"))
    defer(spare.root.sh, move.format(new, spare.address))
    assert (source_of(box), far(visit, new, port)) == (new, SWITCHED["in"])
    spare.user.serve(answering, service := new_port())
    assert eventually("pong", box, visit, "host.containers.internal", service, 2) == "pong"


def join_wifi(host):
    host.root.sh("ip link add wifi up link eth0 type macvlan")
    defer(host.root.sh, "ip link del wifi")
    host.root.sh(f"ip address add {WIFI_HOST}/24 dev wifi; ip route add default via {WIFI_ROUTER}")


def test_default_route_moves_to_another_interface(spare, far, source_of):
    box, port = published(spare)
    box.serve(reporting, 8000)
    assert source_of(box) == spare.address
    held = box.serve(holding, BEYOND, ECHO)
    spare.root.sh("ip route del default")
    defer(spare.root.sh, f"ip route replace default via {FAR}")
    assert box(visit, BEYOND, ECHO) in ("ECONNREFUSED", "ENETUNREACH")
    join_wifi(spare)
    assert (source_of(box), far(visit, WIFI_HOST, port)) == (WIFI_HOST, f"switched {WIFI_ROUTER}")
    spare.root.sh(f"ip route replace default via {FAR}")
    assert (source_of(box), held.first, state_of(held)) == (spare.address, True, "open")


def test_container_started_before_the_host_is_online(spare, source_of):
    spare.root.sh("ip link set eth0 down; ip address flush dev eth0")
    online = f"""ip link set eth0 up
        ip address replace {spare.address}/24 dev eth0; ip route replace default via {FAR}
        ip address replace {spare.address6}/64 dev eth0 nodad; ip route replace default via {FAR6}"""
    defer(spare.root.sh, online)
    box, port = published(spare)
    spare.root.sh(online)
    assert (source_of(box), traffic(box, port)) == (spare.address, SWITCHED)


def test_system_migrate(spare):
    """It stops every container and replaces Podman's user namespace, under a daemon that goes on."""
    box, port = published(spare)
    daemon = spare.daemon_pid()
    spare.podman("system", "migrate")
    spare.podman("start", box.name)
    assert (traffic(box.wait(), port), spare.daemon_pid()) == (SWITCHED, daemon)


def test_containers_that_start_at_boot(spare):
    service, service_port = quadlet.define(spare)
    spare.systemctl("enable", "podman-restart.service")
    box, port = published(spare, "--restart=always")
    spare.reboot()
    assert [traffic(box.wait(), port), traffic(service.wait(), service_port)] == [SWITCHED] * 2


def test_system_reset(spare):
    """It stands last, since it deletes the host's image."""
    _, port = published(spare)
    spare.podman("system", "reset", "--force")
    assert eventually({}, records, spare) == {}
    spare.podman("network", "create", "--driver=bypass", "fast")
    assert traffic(slim_container(spare, "--network=fast", f"-p{port}:8000"), port) == SWITCHED
