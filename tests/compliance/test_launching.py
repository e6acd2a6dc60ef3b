"""Programs that start by `podman exec`, under keep-id or with inherited sockets, and the seccomp profile they get."""

import ctypes
import fcntl
import socket
import subprocess

from compliance.calls import libc
from harness.host import IMAGE
from harness.net import FAR, HOST, answer, attempt, dial, listener, new_port, ping, switches, visit
from harness.place import on_far
from harness.servers import answering
from harness.wait import eventually


def test_exec_and_keep_id(host, network):
    box = host.container("--userns=keep-id", network=network)
    assert [place(switches) for place in (box, box.exec(), box.exec("--user=0"))] == [network == "fast"] * 3


def test_port_is_free_after_stop(host, far, network):
    port = new_port()
    for text in "first", "second":
        box = host.container(f"-p{port}:8000", network=network)
        box.serve(answering, 8000, text)
        assert far(visit, HOST, port) == text
        host.podman("stop", "--time=0", box.name)
        assert eventually("ECONNREFUSED", far, visit, HOST, port) == "ECONNREFUSED"


def use_inherited_sockets(port):
    server, connection = socket.socket(fileno=3), socket.socket(fileno=4)
    visitor = on_far.start(visit, HOST, port)
    sock, peer = server.accept()
    seen = [server.getsockname(), sock.getsockname(), peer[0], connection.getsockname()[0], ping(connection)]
    answer(sock)
    return [*seen, visitor.result()]


def run_with_sockets(port, *command):
    """Give the command a listener and a connection of the host's, as descriptors 3 and 4."""
    fds = [fcntl.fcntl(sock, fcntl.F_DUPFD, 100) for sock in (listener(port), dial())]
    script = f'exec "$@" 3<&{fds[0]} 4<&{fds[1]} {fds[0]}<&- {fds[1]}<&-'
    subprocess.run(["bash", "-c", script, "-", *command], pass_fds=fds, check=True, start_new_session=True)


def test_sockets_passed_in_from_the_host_stay_as_they_are(host, network):
    """As under systemd's socket activation."""
    port, box = new_port(), host.planned_container()
    options = "-d", "--preserve-fds=2", f"--name={box.name}", f"--network={network}", "-v/share:/share"
    host.user(run_with_sockets, port, "podman", "run", *options, IMAGE, *box.command)
    assert box.wait()(use_inherited_sockets, port) == [("0.0.0.0", port), (HOST, port), FAR, HOST, "ping", "pong"]
    assert box(switches) == (network == "fast")


def refusals():
    """One call for each way in which Podman's profile says no: by rule, by default, and by argument."""
    addr_no_randomize, netlink_audit = ctypes.c_ulong(0x40000), 9
    audit = attempt(socket.socket, socket.AF_NETLINK, socket.SOCK_RAW, netlink_audit)
    return libc("vmsplice", -1, None, 0, 0), libc("personality", addr_no_randomize), audit, switches()


def test_default_seccomp_profile_holds(host, network):
    assert host.container(network=network)(refusals) == ("EPERM", "ENOSYS", "EINVAL", network == "fast")
