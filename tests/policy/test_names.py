"""Rules by name, and the real programs that need them."""

import socket
import time

import pytest

from harness.control import ctl, log, temporary_file
from harness.net import ECHO, FAR, attempt, dial, new_port, resolve, switches, visit
from harness.scope import defer
from harness.wait import wait_for
from policy.repositories import make_repositories
from policy.servers import OTHER, OTHER6, PRIVATE, query
from ports.clients import add_address
from stress import outages


def test_a_name_opens_its_addresses_for_as_long_as_a_client_keeps_them(host, guarded):
    box = host.container(network=guarded(f"allow=other.test:{ECHO}"))
    assert box(attempt, dial, OTHER) == "EACCES"
    assert box(resolve, "OTHER.test") == {OTHER, OTHER6} and box(resolve, "far.test") == set()
    # The records' lifetime is over by then.
    time.sleep(1.1)
    outages.kill(host)
    assert box(switches, OTHER) and box(switches, OTHER6)
    assert [box(attempt, dial, *to) for to in [(OTHER, ECHO + 1), (FAR, ECHO)]] == ["EACCES"] * 2


def over_tcp(name):
    with socket.create_connection(("192.0.2.53", 53)) as sock:
        sock.sendall(len(message := query(name)).to_bytes(2) + message)
        return sock.recv(int.from_bytes(sock.recv(2)), socket.MSG_WAITALL)


@pytest.mark.parametrize("arguments", [[], ["--annotation=io.bypassd.mode=off"]])
@pytest.mark.parametrize("name", ["alias.test", "many.test", "edge.cdn.test"])
def test_aliases_long_answers_and_wildcards(host, guarded, name, arguments):
    box = host.container(*arguments, network=guarded("allow=alias.test,many.test,*.cdn.test"))
    assert OTHER in box(resolve, name) and box(visit, OTHER, ECHO) == "ping"
    assert socket.inet_aton(OTHER) in box(over_tcp, name) and box(resolve, "cdn.test") == set()


def test_deny_wins_also_behind_an_alias(host, guarded):
    box = host.container(network=guarded("allow=*.test", f"deny=tracker.test,other.test:{ECHO}"))
    assert [box(resolve, name) for name in ("tracker.test", "cloak.test")] == [set(), set()]
    assert box(switches, "far.test") and box(visit, "other.test", ECHO) == "EACCES"
    assert box(visit, "other.test", ECHO + 3) == "ECONNREFUSED"


@pytest.mark.parametrize(
    ("arguments", "reply"), [([], "EACCES"), (["--disable-dns"], "EACCES"), ([f"--dns={FAR}"], "ping")]
)
def test_only_the_networks_own_name_server_opens_a_private_address(host, far, arguments, reply):
    add_address(far, PRIVATE)
    defer(host.root.write, "/etc/resolv.conf", host.root.out("cat", "/etc/resolv.conf"))
    host.root.write("/etc/resolv.conf", f"nameserver {FAR}\n")
    box = host.container(network=host.network("-oallow=*.test", *arguments))
    assert box(switches, "far.test") and box(visit, "inside.test", ECHO) == reply


def test_a_refusal_is_logged_and_explained_with_its_rule(host, guarded):
    network = guarded("allow=*.test:80", "deny=tracker.test")
    box, unsupervised = (host.container(*more, network=network) for more in ([], ["--annotation=io.bypassd.mode=off"]))
    for each in box, unsupervised:
        for url in f"edge.cdn.test:{ECHO}", "tracker.test":
            assert each.run("curl", "-s", url, check=False).returncode in (6, 7)

        def refusals(each=each):
            found = {
                tuple(record[key] for key in ("program", "name", "peer", "rule")) for record in log(host, each.name)
            }
            return found if len(found) > 1 else None

        connection = "curl", "edge.cdn.test", f"{OTHER}:{ECHO}", "not in allow"
        assert wait_for(refusals) == {connection, ("curl", "tracker.test", None, "deny=tracker.test")}
        rules = [
            ctl(host, "explain", each.name, to)["rule"] for to in ("tracker.test:80", "far.test:80", "far.test:81")
        ]
        assert rules == ["deny=tracker.test", "allow=*.test:80", "not in allow"]
    assert "Refused (policy): " in host.user.out("bypassctl", "explain", box.name, "far.test:81")
    assert ctl(host, "status", box.name)["containers"][0]["counts"]["refused"]["policy"] >= 2


def test_an_audit_refuses_nothing_and_its_suggestions_allow_just_that(host, guarded):
    box = host.container(network=(network := guarded("policy=audit")))
    assert box(switches, "edge.cdn.test") and box(switches) and box(resolve, "other.test")
    box.run("socat", "-t1", "-", f"udp:{FAR}:{ECHO}", stdin="ping")
    wanted = [f"{FAR}:{ECHO}", f"{FAR}:{ECHO}/udp", f"edge.cdn.test:{ECHO}", "other.test"]
    wait_for(lambda: ctl(host, "policy", network, "--suggest")["allow"] == wanted)
    temporary_file(host, "/home/dev/rules", host.user.out("bypassctl", "policy", network, "--suggest"))
    host.user.sh(f"cd; bypassctl policy {network} allow @rules; bypassctl policy {network} enforce")
    assert box(switches, "edge.cdn.test") and box(switches) and box(visit, FAR, ECHO + 1) == "EACCES"
    assert {record["verdict"] for record in log(host, box.name)} >= {"audit"}


def test_pip_apt_git_and_curl_work_under_two_names(host, far, guarded):
    port, directory = new_port(), f"{host.testbed.inside}/repositories"
    (host.testbed.directory / "repositories").mkdir()
    (host.testbed.directory / "repositories").chmod(0o777)
    box = host.container(network=guarded(f"allow=index.test:{port},*.cdn.test:{port}"))
    index, files = f"http://index.test:{port}", f"http://edge.cdn.test:{port}"
    box(make_repositories, directory, files)
    far.spawn("python3", "-m", "http.server", f"--directory={directory}", "--bind=::", port, port=port)
    box.run(
        "pip",
        "install",
        "--target=/tmp/lib",
        f"--index-url={index}/simple",
        "--trusted-host=index.test",
        "--trusted-host=edge.cdn.test",
        "requests",
    )
    box.sh(f"rm -f /etc/apt/apt.conf.d/*; echo 'deb [trusted=yes] {index}/debian ./' >/etc/apt/sources.list")
    box.sh(
        f"cd /tmp; apt-get update; apt-get download sample; git clone {files}/sample.git; "
        f"curl -fO {index}/debian/Packages"
    )
    box.run("ls", "/tmp/lib/requests.py", "/tmp/sample_1_all.deb", "/tmp/sample/README", "/tmp/Packages")
    assert box.run("curl", f"http://far.test:{port}/", check=False).returncode == 6
