"""Published ports as Podman's user meets them: the forms of -p, the errors, and which clients are relayed."""

import contextlib
import os
import re
import resource
import signal
import socket

import pytest

from harness.commands import output
from harness.host import IMAGE, UNIT, unique
from harness.net import FAR, FAR6, HOST, HOST6, background, dial, listener, new_port, ping, switched, visit
from harness.place import from_caller
from harness.scope import defer
from harness.servers import answering, echoing, reporting
from harness.wait import TIMEOUT, eventually, wait_for

HANDED_OVER, FROM_THE_HOST = f"switched {FAR}", "switched container"
RELAYED, RELAYED_FROM_THE_HOST = f"unswitched {FAR}", "unswitched container"
# More ports than the link to the daemon has room for at once, and clear of `new_port`.
RANGE = range(12000, 12600)


def udp_upper_case(port):
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind(("0.0.0.0", port))
    yield
    while True:
        data, peer = sock.recvfrom(65536)
        sock.sendto(data.upper(), peer)


def datagram(address, port, data=b"ping"):
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.settimeout(TIMEOUT)
        sock.connect((address, port))
        sock.send(data)
        return sock.recv(65536)


def holders(port):
    """The processes that listen on a TCP port, by their programs."""
    pids = re.findall(r"pid=(\d+)", output("ss", "-Hltnp", f"sport = {port}"))
    return {os.readlink(f"/proc/{pid}/exe"): int(pid) for pid in pids}


def our_helper(host, port):
    """After a server's `listen` the port may be a new socket, which is still on its way to the helper."""

    def pids():
        return [pid for path, pid in host.root(holders, port).items() if path.endswith("bypassd/helpers/rootlessport")]

    [pid] = wait_for(pids)
    return pid


def holding(address, port):
    """Pings on one connection: at once, and again each time it is told to."""
    with dial(address, port) as sock:
        while True:
            yield ping(sock)
            from_caller()


def ping_again(job):
    job.send(None)
    return job.result()


def writing(port, size):
    server = listener(port)
    yield
    with server.accept()[0] as sock:
        sock.sendall(bytes(size))
    yield


def reading_late(port):
    with dial("127.0.0.1", port) as sock:
        yield
        from_caller()
        yield len(sock.makefile("rb").read())


def published(host, name):
    """What `podman port` says, as {"80/tcp": 8080}."""
    lines = host.podman("port", name).splitlines()
    return {line.split()[0]: int(line.rpartition(":")[2]) for line in lines}


@pytest.mark.parametrize("verb", ["reload", "connect"])
def test_connections_go_on_and_new_ones_are_handed_over_after(host, far, verb):
    """It stands before any long-lived container: Podman makes its namespace anew when it reloads its only one."""
    port, echo = new_port(), new_port()
    box = host.container(f"-p{port}:8000", f"-p{echo}:8001")
    box.serve(reporting, 8000)
    box.serve(echoing, 8001)
    held = [far.serve(holding, HOST, echo), host.user.serve(holding, "127.0.0.1", echo)]
    host.podman("network", verb, *([host.network()] if verb == "connect" else []), box.name)
    assert eventually(HANDED_OVER, far, visit, HOST, port) == HANDED_OVER
    assert [ping_again(job) for job in held] == ["ping", "ping"]


class TestForms:
    @pytest.fixture(scope="class")
    @classmethod
    def ports(cls):
        return {name: new_port() for name in ("any", "any6", "only6", "loopback6", "both")}

    @pytest.fixture(scope="class")
    @classmethod
    def box(cls, host, ports):
        forms = "{any}:8000", "[::]:{any6}:8001", "[{host6}]:{only6}:8002", "[::1]:{loopback6}:8003"
        forms += "{both}:8004/tcp", "{both}:8005/udp", "8006", "{first}-{last}:{first}-{last}"
        words = (form.format(host6=HOST6, first=RANGE[0], last=RANGE[-1], **ports) for form in forms)
        return host.container(*(f"-p{word}" for word in words), "--expose=8007", "-P")

    @pytest.mark.parametrize(("name", "inner"), [("any", 8000), ("any6", 8001)])
    def test_a_wildcard_serves_both_families(self, far, box, ports, name, inner):
        box.serve(reporting, inner, "::")
        seen = [far(visit, address, ports[name]) for address in (HOST, HOST6)]
        assert seen == [f"switched ::ffff:{FAR}", f"switched {FAR6}"]

    def test_an_ipv6_address_serves_only_itself(self, host, far, box, ports):
        box.serve(reporting, 8002, "::")
        box.serve(reporting, 8003)
        seen = [far(visit, address, ports["only6"]) for address in (HOST6, HOST)]
        assert seen == [f"switched {FAR6}", "ECONNREFUSED"]
        seen = [host.user(visit, address, ports["loopback6"]) for address in ("::1", "127.0.0.1", HOST6)]
        assert seen == [RELAYED_FROM_THE_HOST, "ECONNREFUSED", "ECONNREFUSED"]

    def test_tcp_and_udp_share_a_number(self, host, far, box, ports):
        box.serve(reporting, 8004)
        box.serve(udp_upper_case, 8005)
        assert far(visit, HOST, ports["both"]) == HANDED_OVER
        for place, address in (far, HOST), (far, HOST6), (host.user, "127.0.0.5"):
            for data in b"", b"ping", b"x" * 65507:
                assert place(datagram, address, ports["both"], data) == data.upper()

    @pytest.mark.parametrize("inner", [8006, 8007], ids=["random", "publish-all"])
    def test_podman_port_names_a_port_that_podman_picked(self, host, far, box, inner):
        box.serve(reporting, inner)
        assert far(visit, HOST, published(host, box.name)[f"{inner}/tcp"]) == HANDED_OVER

    def test_a_large_range_is_open_to_its_end(self, far, box):
        for port in RANGE[0], RANGE[-1]:
            box.serve(reporting, port)
        seen = [far(visit, HOST, port) for port in (RANGE[0], RANGE[1], RANGE[-1], RANGE[-1] + 1)]
        assert seen == [HANDED_OVER, "dropped", HANDED_OVER, "ECONNREFUSED"]


def test_each_family_can_have_a_mapping_of_its_own(host, far):
    port = new_port()
    # On a network with --ipv6, netavark 1.14 cannot remove its own firewall rules for this pair.
    box = host.container(f"-p0.0.0.0:{port}:8000", f"-p[::]:{port}:8001", network=host.network())
    box.serve(answering, 8000, "four")
    box.serve(answering, 8001, "six")
    assert [far(visit, address, port) for address in (HOST, HOST6)] == ["four", "six"]


def test_the_members_of_a_pod_share_its_ports(host, far):
    pod, ports = unique("pod"), {8000: new_port(), 8001: new_port()}
    host.podman("pod", "create", "--network=fast", *(f"-p{outer}:{inner}" for inner, outer in ports.items()), pod)
    defer(host.podman, "pod", "rm", "--force", "--time=0", pod)
    for inner in ports:
        host.container(f"--pod={pod}", network=None).serve(reporting, inner)
    assert [far(visit, HOST, port) for port in ports.values()] == [HANDED_OVER] * 2
    assert host.user(visit, "127.0.0.1", ports[8001]) == FROM_THE_HOST


def test_ports_follow_the_container_from_network_to_network(host, far):
    tcp, udp, other = new_port(), new_port(), host.network()
    box = host.container(f"-p{tcp}:8000", f"-p{udp}:8001/udp")
    box.serve(reporting, 8000)
    box.serve(udp_upper_case, 8001)

    def all_paths():
        return far(visit, HOST, tcp), host.user(visit, "127.0.0.1", tcp), far(datagram, HOST, udp)

    def change(*words):
        host.podman("network", *words, box.name)
        working = HANDED_OVER, FROM_THE_HOST, b"PING"
        assert eventually(working, all_paths) == working, words

    change("connect", other)
    change("reload")
    change("disconnect", "fast")
    host.podman("network", "disconnect", other, box.name)
    assert [far(visit, HOST, tcp), host.user(visit, "127.0.0.1", tcp)] == ["dropped", "dropped"]
    change("connect", "fast")
    assert published(host, box.name) == {"8000/tcp": tcp, "8001/udp": udp}


def test_a_restart_keeps_the_port_and_a_kill_leaves_nothing(host, far):
    port = new_port()
    box = host.container(f"-p{port}:8000")
    host.podman("restart", "--time=0", box.name)
    box.wait().serve(reporting, 8000)
    assert far(visit, HOST, port) == HANDED_OVER
    helper, reload_socket = our_helper(host, port), f"/run/user/1000/libpod/tmp/rp/{box.inspect()['Id']}"
    assert host.root(os.path.exists, reload_socket)
    host.podman("kill", box.name)
    wait_for(lambda: not host.root(os.path.exists, f"/proc/{helper}/fd/0"))
    assert (far(visit, HOST, port), host.root(os.path.exists, reload_socket)) == ("ECONNREFUSED", False)


def test_a_relayed_client_gets_all_that_a_container_wrote_before_it_ended(host):
    port, size = new_port(), 1 << 20
    box = host.container(f"-p{port}:8000")
    server, helper = box.serve(writing, 8000, size), our_helper(host, port)
    client = host.user.serve(reading_late, port)
    server.result()
    box.remove()
    wait_for(lambda: not host.root(os.path.exists, f"/proc/{helper}/fd/0"))
    client.send(None)
    assert client.result() == size


def refusal(host, form):
    command = "podman", "run", "--rm", "--network=fast", f"-p{form}", IMAGE, "true"
    result = host.user.run(*command, check=False)
    return result.returncode, result.stderr


def test_a_port_that_cannot_be_opened_says_why(host):
    taken, busy = new_port(), new_port()
    host.container(f"-p{taken}:8000")
    host.user.serve(udp_upper_case, busy)
    errors = {
        f"{taken}:80": f"address already in use.*another container.*pid {our_helper(host, taken)}",
        f"{busy}:80/udp": f"listen udp 0.0.0.0:{busy}: bind: address already in use",
        "80:80": "cannot expose privileged port 80.*net.ipv4.ip_unprivileged_port_start=80.*currently 1024",
        f"192.0.2.7:{new_port()}:80": "cannot assign requested address: 192.0.2.7 is not an address of this host",
        f"{new_port()}:80/sctp": 'unsupported port protocol "sctp"',
    }
    # Podman takes 3 s to notice each failure, so they run side by side.
    results = {}
    for thread in [background(lambda form: results.update({form: refusal(host, form)}), form) for form in errors]:
        thread.join()
    for form, pattern in errors.items():
        status, message = results[form]
        assert status != 0
        assert re.search(pattern, message), message


def test_an_internal_network_gets_no_socket_of_the_hosts(host, far):
    port = new_port()
    box = host.container(f"-p{port}:8000", network=host.network("--internal", "-oloopback=switch"))
    box.serve(reporting, 8000)
    assert [far(visit, HOST, port), host.user(visit, "127.0.0.1", port)] == [RELAYED, RELAYED_FROM_THE_HOST]


def naming_the_peer(port):
    server = listener(port)
    yield
    sock, peer = server.accept()
    yield switched(sock), peer, sock.getpeername()


def test_loopback_switch_hands_a_local_client_over_under_another_name(host):
    port = new_port()
    box = host.container(f"-p{port}:8000", network=host.network("-oloopback=switch"))
    server = box.serve(naming_the_peer, 8000)
    host.user.start(visit, "127.0.0.1", port)
    handed_over, peer, asked_again = server.result()
    assert handed_over
    assert peer == asked_again
    assert not peer[0].startswith("127.")


@pytest.mark.parametrize("mode", ["off", "egress"])
def test_other_modes_relay_with_the_clients_address(host, far, mode):
    port = new_port()
    host.container(f"-p{port}:8000", network=host.network(f"-omode={mode}")).serve(reporting, 8000)
    assert far(visit, HOST, port) == RELAYED


def test_other_networks_get_podmans_own_helper(host, far):
    port = new_port()
    host.container(f"-p{port}:8000", network="stock").serve(reporting, 8000)
    assert far(visit, HOST, port) == "unswitched container"
    assert list(host.root(holders, port)) == ["/usr/libexec/podman/rootlessport"]


def exhaust(helper, port, more):
    """Lower the helper's descriptor limit and fill it with clients. Gives what one more gets, and then the others."""
    limits = resource.prlimit(helper, resource.RLIMIT_NOFILE)
    resource.prlimit(helper, resource.RLIMIT_NOFILE, (64 + more, limits[1]))
    held = []
    with contextlib.suppress(ConnectionError):
        while len(held) < 64 and ping(sock := dial("127.0.0.1", port)):
            held.append(sock)
    result = visit("127.0.0.1", port), {ping(sock) for sock in held}
    resource.prlimit(helper, resource.RLIMIT_NOFILE, limits)
    return result


class TestOptedOut:
    """None of this container's calls wait for the daemon, so the helper can be seen on its own."""

    @pytest.fixture(scope="class")
    @classmethod
    def ports(cls):
        return new_port(), new_port()

    @pytest.fixture(scope="class")
    @classmethod
    def box(cls, host, ports):
        return host.container("--annotation=io.bypassd.mode=off", f"-p{ports[0]}:8000", f"-p{ports[1]}:8001")

    @pytest.fixture(autouse=True)
    def servers(self, box):
        box.serve(reporting, 8000)
        box.serve(echoing, 8001)

    @staticmethod
    def stop_the_daemon(host):
        defer(host.systemctl, "start", "bypassd.socket", UNIT)
        host.systemctl("stop", "bypassd.socket", UNIT)

    def test_clients_are_relayed(self, far, ports):
        assert far(visit, HOST, ports[0]) == RELAYED

    def test_ports_and_connections_outlive_the_daemon(self, host, far, ports):
        held, daemon = far.serve(holding, HOST, ports[1]), host.daemon_pid()
        host.user(os.kill, daemon, signal.SIGKILL)
        assert (far(visit, HOST, ports[0]), ping_again(held)) == (RELAYED, "ping")
        host.wait_for_new_daemon(daemon)
        self.stop_the_daemon(host)
        assert (far(visit, HOST, ports[0]), ping_again(held), host.daemon_pid()) == (RELAYED, "ping", 0)
        host.systemctl("start", "bypassd.socket")
        wait_for(host.daemon_pid, what="the helper to start the daemon")
        assert (far(visit, HOST, ports[0]), ping_again(held)) == (RELAYED, "ping")

    @pytest.mark.parametrize("daemon_runs", [True, False])
    def test_running_out_of_descriptors_drops_only_the_client_at_hand(self, host, far, ports, daemon_runs):
        helper = our_helper(host, ports[0])
        if not daemon_runs:
            self.stop_the_daemon(host)
        # A client takes two, so in one round it is the first that is missing, and in the other the second.
        for more in 0, 1:
            assert host.user(exhaust, helper, ports[1], more) == ("dropped", {"ping"})
            assert far(visit, HOST, ports[0]) == RELAYED
