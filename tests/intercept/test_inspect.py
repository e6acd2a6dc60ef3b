"""`inspect=RULES`: what is opened, what is refused, and who trusts the result."""

import contextlib
import socket
import ssl
import time

import pytest

from harness.control import ctl, log, shown
from harness.host import IMAGE
from harness.net import CLOSED, ECHO, FAR, FAR6, TIMEOUT, attempt, dial, new_port, resolve, switches, visit
from harness.servers import answering
from harness.wait import wait_for
from intercept.sites import ask, conversing, signer
from intercept.test_proxy import tinyproxy
from policy.servers import OTHER
from policy.test_ways_out import KINDS
from ports.clients import udp
from stress import outages

SECRETS = "/home/dev/.local/state/bypassd/secrets"
VERSIONS = ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3


def last_refusal(host, box, words):
    return wait_for(lambda: [record for record in log(host, box.name) if words in (record["rule"] or "")])[-1]


@pytest.mark.parametrize("kind", KINDS)
def test_only_matching_connections_are_opened_and_they_outlive_the_daemon(host, sites, inspected, kind):
    (options, arguments), server = KINDS[kind], sites.echoing()
    box = host.container(*arguments, network=inspected("log=all", *options))
    for newest in VERSIONS:
        assert [box(signer, server.port, address=to, newest=newest) for to in (None, FAR, FAR6)] == ["bypassd"] * 3
    assert box(signer, server.port, "shared.test", sites.authority) == "tests"
    assert box(switches, OTHER) == (kind == "supervised") and box(visit, FAR, CLOSED) == "ECONNREFUSED"
    talk = box.serve(conversing, server.port)
    assert ask(talk, b"before") == b"before"
    [listed] = [each for each in ctl(host, "connections", box.name)["connections"] if each["bytes_sent"] == 6]
    assert listed["way"] == ctl(host, "explain", box.name, "far.test:1")["way"] == "inspect"
    wait_for(lambda: shown(host, "containers", box.name)["counts"]["left"].get("inspect") == 8)
    ended = {("inspect", "far.test", 4), ("relay", "shared.test", None)}
    wait_for(
        lambda: (
            ended
            <= {
                (one["path"], one["name"], one["bytes_sent"] if one["path"] == "inspect" else None)
                for one in log(host, box.name)
            }
        )
    )
    outages.kill(host)
    assert ask(talk, b"after") == b"after" and box(signer, server.port) == "bypassd"


@pytest.mark.parametrize("kind", ["expired", "misnamed", "self-signed"])
def test_a_bad_certificate_never_becomes_a_good_one(host, sites, inspected, kind):
    box, server = host.container(network=inspected()), sites.echoing(kind)
    assert box.run("curl", "-k", f"https://far.test:{server.port}", check=False).returncode == 35
    assert last_refusal(host, box, "certificate is not valid")["program"] == "curl" and ask(server) == []


def test_the_hosts_authorities_count_and_a_self_signed_server_can_be_named(host, sites, guarded):
    good, own = sites.echoing(), sites.echoing("self-signed")
    assert host.container(network=guarded("inspect=*"))(signer, good.port) == "failed"
    box = host.container(network=guarded("inspect=*", f"inspect_trust={sites.directory}/self-signed.pem"))
    assert [box(signer, own.port, name) for name in ("far.test", FAR, "unnamed.test")] == ["bypassd"] * 2 + ["failed"]
    installed = "/etc/ssl/certs/tests.pem"
    host.root.run("cp", sites.authority, installed)
    try:
        assert host.container(network=guarded("inspect=*"))(signer, good.port) == "bypassd"
    finally:
        host.root.run("rm", installed)


def test_the_name_in_the_client_hello_must_be_allowed_too(host, sites, inspected, guarded):
    server = sites.echoing()

    def other_site(network):
        box = host.container(network=network)
        assert box(resolve, "far.test")
        return box, box(signer, server.port, "shared.test", sites.authority, FAR)

    assert other_site(guarded("allow=far.test"))[1] == "tests"
    for network, rule in (inspected("allow=far.test"), "not in allow"), (inspected(), "names no server"):
        box, result = other_site(network)
        assert result == "failed" and last_refusal(host, box, rule)["name"] == "shared.test"


def test_a_container_with_a_user_namespace_trusts_it_too(host, sites, inspected):
    box = host.container("--userns=keep-id", "--read-only", network=inspected())
    assert box(signer, sites.echoing().port) == "bypassd"


def test_programs_trust_it_with_no_change_to_the_image(testbed, host, sites, inspected):
    box = host.container(network=(network := inspected()))
    url, java = sites.url, f"{testbed.inside}/tests/intercept/Get.java"
    python = f"import urllib.request; print(urllib.request.urlopen('{url}').read().decode())"
    node = f"require('https').get('{url}', reply => reply.pipe(process.stdout))"
    clients = [["curl", "-s", url], ["python3", "-c", python], ["node", "-e", node], ["java", java, url]]
    for command in clients:
        assert box.out(*command) == "the page"
    # These get no variable of ours.
    for command in clients[0], clients[1], clients[3]:
        assert host.podman("exec", box.name, *command) == "the page"
    # Consul is written in Go.
    go = box.run(testbed.call("consul").strip(), "kv", "get", f"-http-addr={url[:-1]}", "key", check=False)
    assert "No key exists" in go.stderr
    assert box.out("curl", "-so/dev/null", "-w%{http_version}", url) == "2"
    assert box.out("cat", "/etc/bypassd/ca.pem") == host.user.out("bypassctl", "ca", network)


def test_the_authority_is_one_networks_alone_and_goes_with_it(host, inspected):
    first, second = inspected(), inspected()
    certificates = {host.user.out("bypassctl", "ca", network) for network in (first, second)}
    file = f"{SECRETS}/{shown(host, 'networks', first)['id']}.json"
    assert len(certificates) == 2 and host.user.out("stat", "-c%a", file, SECRETS).split() == ["600", "700"]
    script = (
        "update-ca-certificates >/dev/null; grep -rl 'PRIVATE KEY' /etc/bypassd; cat /etc/ssl/certs/ca-certificates.crt"
    )
    inside = host.podman("run", "--rm", f"--network={first}", IMAGE, "sh", "-c", script)
    assert sum(certificate in inside for certificate in certificates) == 1 and "/etc/" not in inside
    host.podman("network", "rm", first)
    wait_for(lambda: host.user.run("test", "-e", file, check=False).returncode)


def in_pieces(port, with_alert):
    """Sends a ClientHello in many records, a byte at a time at first, and then a message and its end in one go."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = ssl.create_default_context().wrap_bio(incoming, outgoing, server_hostname="far.test")
    with socket.create_connection(("far.test", port), TIMEOUT) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def drive(step):
            while True:
                try:
                    return step()
                except ssl.SSLWantReadError:
                    if outgoing.pending:
                        sock.sendall(outgoing.read())
                    incoming.write(data) if (data := sock.recv(1 << 16)) else incoming.write_eof()

        attempt(tls.do_handshake)
        hello = outgoing.read()[5:]
        parts = [hello[at : at + 200] for at in range(0, len(hello), 200)]
        records = b"".join(b"\x16\3\1" + len(part).to_bytes(2) + part for part in parts)
        for piece in *(records[at : at + 1] for at in range(8)), records[8:]:
            sock.sendall(piece)
            time.sleep(0.01)
        drive(tls.do_handshake)
        tls.write(b"ping")
        if with_alert:
            attempt(tls.unwrap)
        sock.sendall(outgoing.read())
        sock.shutdown(socket.SHUT_WR)
        return drive(tls.read), tls.getpeercert()["subjectAltName"][:2]


@pytest.mark.parametrize("with_alert", [True, False])
def test_a_client_hello_in_pieces_and_a_half_close(host, sites, inspected, with_alert):
    names = ("DNS", "far.test"), ("DNS", "shared.test")
    assert host.container(network=inspected())(in_pieces, sites.echoing().port, with_alert) == (b"ping", names)


def hears_first(port):
    with dial("far.test", port) as sock:
        return sock.recv(100)


def sends_endless_hello(port):
    with dial("far.test", port) as sock, contextlib.suppress(OSError):
        sock.sendall(b"\x16\3\1\0\4\1\xff\xff\xff")
        return sock.recv(1)


def answers_datagram(data):
    with udp(FAR) as sock:
        sock.settimeout(2)
        sock.connect((FAR, ECHO))
        return attempt(lambda: sock.send(data) and sock.recv(1)) == "ok"


def test_plain_text_passes_and_quic_does_not(host, far, inspected, guarded):
    far.spawn("socat", f"tcp6-listen:{(port := new_port())},fork,reuseaddr", "exec:echo hello", port=port)
    box, quic = host.container(network=inspected()), b"\xc3\0\0\0\1".ljust(1200)
    assert box(visit, "far.test", ECHO) == "ping" and box(hears_first, port) == b"hello\n"
    assert [box(answers_datagram, data) for data in (b"ping", quic)] == [True, False]
    assert host.container(network=guarded())(answers_datagram, quic)
    assert last_refusal(host, box, "QUIC")["name"] == "far.test"
    assert not box(sends_endless_hello, ECHO) and last_refusal(host, box, "ClientHello is not")


@pytest.mark.parametrize("newest", VERSIONS)
def test_a_pin_and_a_wish_for_the_clients_certificate_are_logged_with_the_cure(host, sites, inspected, newest):
    box = host.container(network=inspected())
    wishes = ssl.CERT_OPTIONAL, ssl.CERT_REQUIRED
    results = [box(signer, sites.echoing(wants_client=wish, newest=newest).port) for wish in wishes]
    assert (
        results == ["bypassd", "failed"]
        and "leave this server out" in last_refusal(host, box, "wants the client's")["rule"]
    )
    assert box(signer, sites.echoing(newest=newest).port, authority=sites.authority) == "failed"
    assert box.run("curl", "--pinnedpubkey", "sha256//AAAA", sites.url, check=False).returncode == 90
    wait_for(
        lambda: {one["program"] for one in log(host, box.name) if "if it pins" in one["rule"]} == {"python3", "curl"}
    )


def test_it_works_with_a_proxy_and_a_policy_that_changes(host, sites, inspected):
    (url, read_log), server = tinyproxy(host), sites.echoing()
    box = host.container(network=(network := inspected(f"proxy={url}", "allow=*.test")))
    neighbour = host.container(network=network)
    neighbour.serve(answering, 8000)
    talk = box.serve(conversing, server.port)
    assert box(signer, server.port) == "bypassd" and f"CONNECT far.test:{server.port}" in read_log()
    assert box(visit, neighbour.name, 8000) == "pong"
    ctl(host, "policy", network, "deny", "192.0.2.1")
    assert ask(talk, b"still") == b"still"
    ctl(host, "policy", network, "deny", "far.test")
    with pytest.raises(AssertionError, match="Error"):
        ask(talk, b"gone")
