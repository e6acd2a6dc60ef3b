"""`proxy=URL`, with OpenSSH, tinyproxy and mitmproxy on the host's loopback."""

import socket

import pytest

from harness.control import ctl, diagnosis, log, refusal, shown, talking, talks, temporary_file
from harness.net import (
    CLOSED,
    ECHO,
    FAR,
    FAR6,
    HOST,
    TIMEOUT,
    attempt,
    dial,
    listener,
    new_port,
    ping,
    resolve,
    switched,
    visit,
)
from harness.scope import defer
from harness.servers import answering, handle_all
from harness.wait import wait_for
from policy.servers import OTHER
from policy.test_ways_out import KINDS, outside
from policy.ways import try_all
from stress import outages

__all__ = ["outside"]
LOGIN = "me:s3cret"


def on_host_network(host):
    """The proxies' programs are in the image. There, names come from far."""
    return host.container(f"--dns={FAR}", network="host")


def tinyproxy(host, settings=""):
    """Gives its URL, and a way to read its log."""
    box, port = on_host_network(host), new_port()
    box.write("/tmp/conf", f'Port {port}\nListen 127.0.0.1\nLogFile "/tmp/log"\nLogLevel Connect\n{settings}')
    box.spawn("tinyproxy", "-d", "-c", "/tmp/conf", port=port)
    return f"http://127.0.0.1:{port}", lambda: box.out("cat", "/tmp/log")


def openssh(host):
    box, ssh, port = on_host_network(host), new_port(), new_port()
    box.sh("mkdir -p /run/sshd; ssh-keygen -q -t ed25519 -N '' -f /tmp/key")
    options = "-oAuthorizedKeysFile=/tmp/key.pub", "-oStrictModes=no", "-oListenAddress=127.0.0.1", "-oLogLevel=DEBUG"
    box.spawn("/usr/sbin/sshd", "-D", "-E/tmp/log", "-p", ssh, "-h", "/tmp/key", *options, port=ssh)
    box.spawn("ssh", "-Ni/tmp/key", "-oStrictHostKeyChecking=no", f"-p{ssh}", f"-D{port}", "127.0.0.1", port=port)
    return f"socks5://localhost:{port}", lambda: box.out("cat", "/tmp/log")


def dialled(address, port=ECHO):
    with dial(address, port) as sock:
        return ping(sock), sock.getpeername()[0], switched(sock)


@pytest.mark.parametrize("start", [tinyproxy, openssh])
@pytest.mark.parametrize("kind", KINDS)
def test_connections_go_through_it_with_their_names(host, guarded, start, kind):
    (url, read_log), (options, arguments) = start(host), KINDS[kind]
    box = host.container(*arguments, network=guarded(f"proxy={url}", "log=all", *options))
    assert box(visit, "other.test", ECHO) == "ping" and "other.test" in read_log()
    assert [box(dialled, to) for to in (FAR, FAR6)] == [("ping", FAR, kind == "supervised"), ("ping", FAR6, False)]
    assert FAR in read_log()
    way = "proxy" if kind == "supervised" else "proxy-relay"
    held = box.serve(talking)
    assert [(each["way"], each["peer"]) for each in ctl(host, "connections", box.name)["connections"]][-1:] == [
        (way, f"{FAR}:{ECHO}")
    ]
    assert ctl(host, "explain", box.name, f"{FAR}:{ECHO}")["way"] == way
    wait_for(lambda: way in {record["path"] for record in log(host, box.name) if record["event"] == "close"})
    outages.kill(host)
    assert talks(held)


def test_mitmproxy_with_credentials_that_show_nowhere(host, guarded):
    port = new_port()
    options = "--mode=socks5", f"--proxyauth={LOGIN}", "--ignore-hosts=.*", "--listen-host=127.0.0.1"
    host.user.spawn(host.testbed.call("mitmproxy").strip(), *options, f"--listen-port={port}", port=port)
    temporary_file(host, "/home/dev/proxy", f"\ufeff# Ours\r\nSOCKS5://{LOGIN}@127.0.0.1:{port}/\r\n")
    label = f"--label=io.bypassd.proxy=socks5://{LOGIN}@127.0.0.1:{port}"
    for network in guarded("proxy=@~/proxy"), host.network(label):
        assert host.container(network=network)(visit, FAR, ECHO) == "ping"
        assert "s3cret" not in host.podman("network", "inspect", network) + str(ctl(host, "status")) + host.journal()
    box = host.container(network=guarded(f"proxy=socks5://me:wrong@127.0.0.1:{port}"))
    assert box(visit, FAR, ECHO) == "ECONNREFUSED" and "other credentials" in wait_for(log, host, box.name)[0]["rule"]


def connect_error(address, port, blocking):
    with socket.socket() as sock:
        sock.settimeout(None if blocking else TIMEOUT)
        return attempt(sock.connect, (address, port))


@pytest.mark.parametrize("kind", ["supervised", "opted-out"])
def test_a_refusal_is_a_failed_connect(host, guarded, kind):
    url, _ = tinyproxy(host, f"BasicAuth {LOGIN.replace(':', ' ')}\nConnectPort {ECHO}\nConnectPort {CLOSED}\n")
    box = host.container(*KINDS[kind][1], network=guarded(f"proxy={url.replace('//', f'//{LOGIN}@')}"))
    for blocking in True, False:
        results = [box(connect_error, FAR, port, blocking) for port in (ECHO, ECHO + 1, CLOSED)]
        assert results == ["ok", "ECONNREFUSED", "ECONNREFUSED"]
    assert "status 403" in wait_for(log, host, box.name)[0]["rule"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_way_goes_round_a_proxy_that_is_down(host, guarded, outside, kind):
    """tests/policy shows that each way works on a plain network."""
    options, arguments = KINDS[kind]
    box = host.container(*arguments, network=guarded(outside.option, f"proxy=socks5h://127.0.0.1:{CLOSED}", *options))
    box(try_all, box.name, outside.ports, "--privileged" in arguments)
    assert outside.heard(box.name) == {f"{box.name}-host-port", f"{box.name}-host-port-udp"}
    assert "does not answer" in diagnosis(host)["proxy"]


def test_socks5h_leaves_names_to_the_proxy_and_keeps_to_a_policy(host):
    url, read_log = openssh(host)
    network = host.network(f"-oproxy={url.replace('socks5', 'socks5h')}", "-oallow=other.test,localhost")
    box, neighbour = (host.container(network=network) for _ in range(2))
    neighbour.serve(answering, 8000)
    [address] = box(resolve, "other.test")
    assert int(address.split(".")[0]) >= 240 and box(resolve, "far.test") == box(resolve, "a.localhost") == set()
    outages.restart(host)
    assert box(visit, address, ECHO) == "ping" and "other.test" in read_log()
    assert box(visit, OTHER, ECHO) == "EACCES" and box(visit, neighbour.name, 8000) == "pong"


def slow_proxy(port):
    """Greets in the same segment as its reply, after a second."""

    def serve(sock):
        sock.recv(1000)
        sock.settimeout(1)
        attempt(sock.recv, 1)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\nhello")

    server = listener(port, "127.0.0.1")
    yield
    handle_all(server, serve)


def greeting(blocking):
    with socket.create_connection((FAR, 25), None if blocking else TIMEOUT) as sock:
        return sock.recv(5), switched(sock)


def test_only_a_blocking_call_waits_for_a_slow_proxy(host, guarded):
    host.user.serve(slow_proxy, port := new_port())
    box = host.container(network=guarded(f"proxy=http://127.0.0.1:{port}"))
    assert [box(greeting, blocking) for blocking in (True, False)] == [(b"hello", True), (b"hello", False)]
    counts = {"ways": {"proxy": 1}, "left": {"proxy": 1}}
    wait_for(lambda: counts.items() <= shown(host, "containers", box.name)["counts"].items())


def test_published_ports_work_and_wrong_options_are_refused(host, far, guarded):
    box = host.container(f"-p{(port := new_port())}:8000", network=guarded(f"proxy=http://127.0.0.1:{CLOSED}"))
    box.serve(answering, 8000)
    assert far(visit, HOST, port) == "pong"
    defer(host.podman, "network", "rm", "--force", "wrong")
    for options, words in [
        ([f"-oproxy={LOGIN}@proxy:1080"], "write socks5://HOST:PORT"),
        (["-oproxy=http://proxy", "--internal"], "leave out --internal"),
        (["-oinspect_through=ids"], "add -o inspect=RULES"),
        (["-oinspect=*", "-oinspect_trust=/etc/passwd"], "holds no certificate"),
    ]:
        said = refusal(host, "podman", "network", "create", "-dbypass", *options, "wrong")
        assert words in said and "s3cret" not in said
