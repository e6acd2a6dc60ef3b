"""No client from another machine appears with a local or private address that is not its own."""

import socket
import time

import pytest

from harness.commands import config, daemon, sh
from harness.control import ctl, varlink
from harness.net import ECHO, FAR, FAR6, HOST, HOST6, attempt, dial, new_port, ping, visit
from harness.place import from_caller
from harness.scope import defer
from harness.servers import echoing, reporting
from harness.wait import TIMEOUT, eventually, wait_for
from ports.clients import add_address, ask, exchange, is_stand_in, udp, udp_reporting, visit_from
from stress import outages

OTHER, OTHER6 = "198.18.0.77", "2001:db8::77"
RULE = "table inet own { chain own { type filter hook input priority 0; %s; }; }"


def published(host, *args, network="fast", address="::"):
    """A container that reports its TCP and UDP clients, and its port on the host."""
    port = new_port()
    box = host.container(f"-p{port}:8000", f"-p{port}:8000/udp", *args, network=network)
    box.serve(reporting, 8000, address)
    box.serve(udp_reporting, 8000, address)
    return box, port


def tcp_client(far, address, port):
    return far(visit, address, port).split()[-1].removeprefix("::ffff:")


def seen(far, port):
    return [
        client(address)
        for client in (lambda at: tcp_client(far, at, port), lambda at: far(ask, at, port))
        for address in (HOST, HOST6)
    ]


@pytest.mark.parametrize(
    ("options", "args"),
    [
        ([], []),
        (["--ipv6"], []),
        (["--internal"], []),
        (["--internal", "--ipv6"], []),
        (["--ipv6", "-omode=off"], []),
        (["--ipv6"], ["--annotation=io.bypassd.mode=off"]),
        ([], ["--annotation=io.bypassd.mode=off"]),
        (["-oaccept=direct"], []),
        (["--ipv6"], ["--sysctl=net.ipv4.conf.all.rp_filter=1"]),
    ],
    ids=lambda words: " ".join(words) or "plain",
)
def test_tcp_and_udp_clients_keep_their_addresses(host, far, options, args):
    _, port = published(host, *args, network=host.network(*options))
    assert seen(far, port) == [FAR, FAR6] * 2


def test_the_control_on_a_stock_network_hides_them(host, far):
    _, port = published(host, network="stock")
    assert set(seen(far, port)) == {"container"}


def test_an_ipv6_client_is_handed_over_without_ipv6_on_the_network(host, far):
    _, port = published(host, network=host.network())
    assert far(visit, HOST6, port) == f"switched {FAR6}"


def holding(address, port):
    with dial(address, port) as sock:
        yield ping(sock)
        from_caller()


@pytest.mark.parametrize("options", [[], ["--ipv6"], ["--internal"]], ids=str)
def test_an_ipv4_server_sees_a_steady_stand_in_for_each_ipv6_client(host, far, options):
    _, port = published(host, network=host.network(*options), address="0.0.0.0")
    _, by_tcp, _, by_udp = seen(far, port)
    other = far(visit_from, add_address(far, OTHER6), HOST6, port).split()[-1]
    assert by_tcp == by_udp == tcp_client(far, HOST6, port) != other
    assert is_stand_in(by_tcp)
    assert is_stand_in(other)


def test_connections_list_the_real_address_beside_the_stand_in(host, far):
    port = new_port()
    box = host.container(f"-p{port}:8000", f"-p{port}:8000/udp")
    box.serve(echoing, 8000, "0.0.0.0")
    box.serve(udp_reporting, 8000, "0.0.0.0")
    assert far.serve(holding, HOST6, port).first == "ping"
    shown = far(ask, HOST6, port)
    for rows in ctl(host, "connections", box.name), varlink(host, "ListConnections", container=box.name):
        found = {row["way"]: (row["peer"].rpartition(":")[0], row["shown_as"]) for row in rows["connections"]}
        assert {way: (peer, name.split(":")[0]) for way, (peer, name) in found.items()} == dict.fromkeys(
            ("relay", "udp"), (f"[{FAR6}]", shown)
        )
    assert f"(seen as {shown}" in host.user.out("bypassctl", "connections", box.name)


def test_a_client_with_an_address_of_the_containers_subnet_gets_a_stand_in(host, far):
    _, port = published(host, "--annotation=io.bypassd.mode=off", network=host.network("--subnet=10.77.0.0/24"))
    assert is_stand_in(far(visit_from, add_address(far, "10.77.0.9"), HOST, port).split()[-1].removeprefix("::ffff:"))


def burst(address, port, sizes):
    """Sends all before it reads, so that the helper meets them as one batch."""
    with udp(address) as sock:
        sock.settimeout(TIMEOUT)
        sock.connect((address, port))
        sent = [bytes([index]) * size for index, size in enumerate(sizes)]
        for data in sent:
            sock.send(data)
        return [sock.recv(65536) for _ in sent] == sent


@pytest.mark.parametrize("options", [["--ipv6"], ["--internal"]], ids=str)
def test_datagrams_keep_their_sizes_and_order(host, far, options):
    _, port = published(host, network=host.network(*options))
    for address in HOST, HOST6:
        assert far(exchange, address, port, b"") == b""
        assert far(exchange, address, port, b"x" * 60000) == b"x" * 60000
        assert far(burst, address, port, [1200] * 10 + [0, 0, 700, 1200, 1200, 1, 3000, 3000, 1400])


def test_a_reply_leaves_from_the_address_that_the_client_wrote_to(host, far):
    _, port = published(host)
    assert [far(ask, add_address(host.root, address), port) for address in (OTHER, OTHER6)] == [FAR, FAR6]


def test_clients_keep_their_addresses_while_the_daemon_is_away(host, far):
    _, port = published(host, "--annotation=io.bypassd.mode=off")
    with outages.stopped_with_socket(host):
        assert seen(far, port) == [FAR, FAR6] * 2


def test_with_the_source_check_that_wg_quick_sets(host, far):
    _, port = published(host, "--annotation=io.bypassd.mode=off")
    setting = "podman unshare --rootless-netns /usr/sbin/sysctl net.ipv4.conf.all.src_valid_mark="
    host.user.sh(setting + "1")
    defer(host.user.sh, setting + "0")
    assert seen(far, port) == [FAR, FAR6] * 2


def test_a_containers_own_rule_and_route_ban_one_client(host, far):
    box, port = published(host, "--cap-add=NET_ADMIN", address="0.0.0.0")
    add_address(far, OTHER)
    assert far(visit_from, OTHER, HOST, port) == f"switched {OTHER}"
    bans = {
        f"nft '{RULE % f'ip saddr {OTHER} reject'}'": "nft delete table inet own",
        f"ip route add unreachable {OTHER}": f"ip route del unreachable {OTHER}",
    }
    for ban, undo in bans.items():
        box.sh(ban)
        assert eventually("dropped", far, visit_from, OTHER, HOST, port) == "dropped", ban
        assert tcp_client(far, HOST, port) == FAR
        box.sh(undo)
        assert far(visit_from, OTHER, HOST, port).endswith(OTHER)


def test_a_container_with_a_vpn_of_its_own_sees_a_stand_in(host, far):
    box, port = published(host, "--cap-add=NET_ADMIN", "--annotation=io.bypassd.mode=off", address="0.0.0.0")
    box.sh("ip link add vpn type veth peer name vpn-end; ip link set vpn up; ip link set vpn-end up")
    box.sh("ip route add 128.0.0.0/1 dev vpn")
    assert is_stand_in(tcp_client(far, HOST, port))
    assert is_stand_in(far(ask, HOST, port))


def send_from(port, target):
    with udp(FAR) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("0.0.0.0", port))
        attempt(sock.sendto, b"out", (FAR, target))


def listening_for(port):
    with udp(FAR) as sock:
        sock.bind(("0.0.0.0", port))
        sock.settimeout(2)
        yield
        from_caller()
        yield attempt(sock.recv, 100)


@pytest.mark.parametrize(("options", "arrives"), [(["--internal"], "ETIMEDOUT"), ([], "ok")], ids=["internal", "open"])
def test_an_internal_network_gains_no_way_out_from_a_published_port(host, far, options, arrives):
    port, target = new_port(), new_port()
    box = host.container(f"-p{port}:8000/udp", f"-p{port}:8000", network=host.network(*options))
    box.serve(reporting, 8000)
    with box.serve(udp_reporting, 8000, "0.0.0.0"):
        assert (far(ask, HOST, port), tcp_client(far, HOST, port)) == (FAR, FAR)
    outside = far.serve(listening_for, target)
    wait_for(lambda: box(attempt, send_from, 8000, target) == "ok")
    outside.send(None)
    assert outside.result() == arrives
    assert (box(visit, FAR, ECHO, 2) == "ping") == (arrives == "ok")


NGINX = """daemon off; pid /tmp/nginx.pid; error_log /tmp/error.log; events {}
http { access_log /tmp/access.log; server { %s root /tmp; location / { %s } } }"""


def nginx(listen, rules=""):
    config("index.html", "hello")
    daemon(8000, "nginx", "-c", config("nginx.conf", NGINX % (listen, rules)))
    yield
    from_caller()


def status(far, address, port, path="/", source=FAR):
    words = "-so", "/dev/null", "-w%{http_code}", "--max-time", "10", "--interface", source
    return far.run("curl", *words, f"http://{address}:{port}{path}", check=False).stdout


@pytest.mark.parametrize("listen", ["listen 8000;", "listen 8000; listen [::]:8000;"])
@pytest.mark.parametrize(("driver", "answer"), [("bypass", "403"), ("bridge", "200")])
def test_nginx_does_not_take_outside_clients_for_private_ones(host, far, listen, driver, answer):
    port = new_port()
    box = host.container(f"-p{port}:8000", network=host.network(driver=driver))
    box.serve(nginx, listen, "allow 10.0.0.0/8; deny all;")
    assert [status(far, HOST, port), status(far, f"[{HOST6}]", port, source=FAR6)] == [answer] * 2


JAIL = """[sshd]
enabled = false
[nginx-botsearch]
enabled = true
backend = polling
logpath = /tmp/access.log
banaction = nftables
port = 8000
maxretry = 2
"""


def fail2ban():
    with open("/etc/fail2ban/jail.local", "w") as file:
        file.write(JAIL)
    sh("mkdir -p /run/fail2ban; fail2ban-client start")
    yield
    from_caller()


def test_fail2ban_bans_the_one_client(host, far):
    port = new_port()
    box = host.container(f"-p{port}:8000", "--cap-add=NET_ADMIN")
    box.serve(nginx, "listen 8000;")
    box.serve(fail2ban)
    add_address(far, OTHER)
    assert status(far, HOST, port, source=OTHER) == "200"

    def probing():
        time.sleep(0.2)
        return status(far, HOST, port, "/wp-login.php", OTHER)

    assert eventually("000", probing) == "000"
    assert box.out("fail2ban-client", "get", "nginx-botsearch", "banip") == OTHER
    assert [status(far, HOST, port, source=source) for source in (OTHER, FAR)] == ["000", "200"]
    assert box.out("tail", "-n1", "/tmp/access.log").startswith(f"{FAR} ")


def dnsmasq():
    options = "--no-resolv --port=5300 --address=/web.test/192.0.2.1 --log-queries --log-facility=/tmp/dns.log"
    daemon(5300, "dnsmasq", "--keep-in-foreground", "--user=root", *options.split())
    yield
    from_caller()


def test_dnsmasq_logs_each_client(host, far):
    port = new_port()
    box = host.container(f"-p{port}:5300/udp", network=host.network())
    box.serve(dnsmasq)
    query = b"id\1\0\0\1\0\0\0\0\0\0\3web\4test\0\0\1\0\1"
    for address in HOST, HOST6:
        assert far(exchange, address, port, query).endswith(socket.inet_aton("192.0.2.1"))

    def clients():
        return box.sh("sed -n 's/.*query.A. web.test from //p' /tmp/dns.log").split()

    assert eventually([FAR, FAR6], clients) == [FAR, FAR6]


def test_direct_accept_gives_way_to_a_container_that_may_add_rules(host, far):
    box, port = published(host, "--cap-add=NET_ADMIN", network=host.network("-oaccept=direct"), address="0.0.0.0")
    assert "NET_ADMIN" in host.user.out("bypassctl", "status")
    box.run("nft", RULE % f"ip saddr {add_address(far, OTHER)} reject")
    assert eventually("dropped", far, visit_from, OTHER, HOST, port) == "dropped"
    assert tcp_client(far, HOST, port) == FAR


def test_a_direct_listener_refuses_clients_whose_address_it_cannot_show(host, far):
    box, port = published(host, network=host.network("-oaccept=direct"), address="0.0.0.0")
    assert [far(visit, address, port) for address in (HOST, HOST6)] == [f"switched {FAR}", "dropped"]
    enter = f"podman unshare nsenter --net={box.inspect()['NetworkSettings']['SandboxKey']} /usr/sbin/nft"
    host.user.sh(f"{enter} '{RULE % 'tcp dport 8000 reject'}'")
    assert eventually("dropped", far, visit, HOST, port) == "dropped"
    host.user.sh(f"{enter} delete table inet own")
    assert eventually(f"switched {FAR}", far, visit, HOST, port) == f"switched {FAR}"
