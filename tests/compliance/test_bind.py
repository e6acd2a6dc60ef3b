"""The daemon makes `bind` for a container whose host sockets are sealed. The result is the kernel's own."""

import ctypes
import os
import socket
import stat
import struct
import tempfile
import threading

import pytest

from compliance.calls import libc, sockaddr, storm
from compliance.cases import case
from compliance.process32 import ENTRIES, Process32
from harness.net import attempt, dial, tcp

CORE = True
CONTAINER = [
    "--sysctl=net.ipv4.ip_unprivileged_port_start=2000",
    "--cap-add=NET_RAW",
    "--tmpfs=/frozen:ro",
    "--cap-add=SYS_CHROOT,SETFCAP",
]
USER, GROUP, OTHER_GROUP = 1234, 2345, 3456
CAP_DAC_OVERRIDE, CAP_NET_BIND_SERVICE = 1, 10


def scratch(mode=0o777):
    os.chdir(tempfile.mkdtemp())
    os.chmod(".", mode)
    return os.getcwd()


def bound(address, family=socket.AF_UNIX, kind=socket.SOCK_STREAM):
    with socket.socket(family, kind) as sock:
        return attempt(sock.bind, address)


def become(groups=()):
    os.setgroups(groups)
    os.setgid(GROUP)
    os.setuid(USER)


def give_up(capability):
    header, sets = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), (ctypes.c_uint32 * 6)()
    assert libc("capget", header, sets) == 0
    sets[0] &= ~(1 << capability)
    assert libc("capset", header, sets) == 0


def file_of(path):
    found = os.lstat(path)
    return stat.filemode(found.st_mode), found.st_uid, found.st_gid


@case((("srwxr-x---", USER, GROUP), "server", "ping"))
def test_relative_path_with_the_callers_umask_and_ids():
    scratch()
    become()
    os.umask(0o027)
    server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    server.bind("server")
    server.listen()
    client.connect(f"{os.getcwd()}/server")
    client.send(b"ping")
    return file_of("server"), server.getsockname(), server.accept()[0].recv(4).decode()


@case(["ok", "EADDRINUSE", "ENOENT", "ENOTDIR", "EROFS", "EADDRINUSE", "ELOOP", "ok", "ok", "EADDRINUSE"])
def test_errors_of_paths():
    directory = scratch()
    os.symlink("nowhere", "dangling")
    os.symlink("loop", "loop")
    os.symlink(directory, "absolute")
    paths = ["a", "a", "no/a", "a/b", "/frozen/a", "dangling", "loop/a", "absolute/b", "x" * 107, f"{directory}/b"]
    return list(map(bound, paths))


@case((["EACCES", "ok"], OTHER_GROUP, "ok"))
def test_a_users_groups_decide():
    outside = scratch()
    for name, group in ("closed", 0), ("open", OTHER_GROUP):
        os.mkdir(name)
        os.chown(name, 0, group)
        os.chmod(name, 0o2770)
    os.chdir("closed")
    become([OTHER_GROUP])
    results = [bound("a"), bound(f"{outside}/open/a")]
    return results, file_of(f"{outside}/open/a")[2], bound(f"{outside}/a")


@case(("ok", "EACCES"))
def test_roots_capabilities_decide():
    scratch(0o700)
    os.chown(".", USER, GROUP)
    first = bound("a")
    for capability in CAP_DAC_OVERRIDE, CAP_DAC_OVERRIDE + 1:
        give_up(capability)
    return first, bound("b")


@case((("srwxr-xr-x", USER, 0), 0))
def test_the_file_system_id_of_one_thread():
    scratch()
    os.umask(0o022)
    thread = threading.Thread(target=lambda: (libc("setfsuid", USER), bound("a")))
    thread.start()
    thread.join()
    return file_of("a"), bound("b") == "ok" and file_of("b")[1]


@case(["a", "b"])
def test_a_root_of_its_own():
    os.chroot(scratch())
    assert [bound("/a"), bound("/../../b")] == ["ok"] * 2
    return sorted(os.listdir("/"))


@case(["a", "b", "c"])
def test_paths_through_proc_self():
    fd = os.open(scratch(), os.O_PATH)
    assert {bound(path) for path in (f"/proc/self/fd/{fd}/a", f"/dev/fd/{fd}/b", "/proc/thread-self/cwd/c")} == {"ok"}
    return sorted(os.listdir())


@case((b"\0" + b"n" * 30, "EADDRINUSE", "EINVAL", 6))
def test_abstract_names():
    first, unnamed = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    first.bind(name := b"\0" + b"n" * 30)
    unnamed.bind("")
    return first.getsockname(), bound(name), attempt(first.bind, b"\0" + b"m" * 30), len(unnamed.getsockname())


def ports():
    kinds = [("0.0.0.0", socket.AF_INET, socket.SOCK_STREAM), ("::", socket.AF_INET6, socket.SOCK_DGRAM)]
    return [{bound((any_address, port), *kind) for any_address, *kind in kinds} for port in (80, 1999, 2000, 0)]


@pytest.mark.parametrize("lose", ["capability", "root"])
@case(([{"ok"}] * 4, [{"EACCES"}, {"EACCES"}, {"ok"}, {"ok"}]))
def test_low_ports(lose):
    before = ports()
    give_up(CAP_NET_BIND_SERVICE) if lose == "capability" else become()
    return before, ports()


@case(("EACCES", "ok", "ok", 0))
def test_a_nested_user_namespace_has_rights_only_in_its_own_network():
    scratch()
    outer = tcp()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
    with open("/proc/self/uid_map", "w") as users:
        users.write("0 0 1")
    return attempt(outer.bind, ("0.0.0.0", 80)), bound(("0.0.0.0", 80), socket.AF_INET), bound("a"), file_of("a")[1]


@case(("ok", "ENODEV", 0, ("lo", 0x0800)))
def test_other_families():
    netlink, packet = (
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW),
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW),
    )
    missing = struct.pack("=HHi12x", socket.AF_PACKET, 0, 9999)
    roomy = struct.pack("=H126x", socket.AF_NETLINK)
    results = attempt(packet.bind, ("lo", 0x0800)), libc("bind", packet, missing, 20), libc("bind", netlink, roomy, 128)
    return *results, packet.getsockname()[:2]


@case(["EBADF", "ENOTSOCK", "EFAULT", "EINVAL", "EINVAL", "EAFNOSUPPORT", "EADDRNOTAVAIL", "EINVAL", "EAFNOSUPPORT"])
def test_bad_arguments():
    good, other_family = sockaddr("0.0.0.0", 0), sockaddr("::", 0)
    calls = [(999, good, 16), (os.pipe()[0], good, 16), (tcp(), None, 16), (tcp(), good, 15), (tcp(), bytes(200), 129)]
    calls += [
        (tcp(), other_family, 28),
        (tcp(), sockaddr("192.0.2.1", 0), 16),
        (dial(), good, 16),
        (dial(), other_family, 28),
    ]
    return [libc("bind", *call) for call in calls]


@case(({0}, True))
def test_signals_that_restart_it_bind_once():
    scratch()
    stop, results = storm(every=0.002), set()
    for number in range(150):
        for family, address in (
            (socket.AF_INET, sockaddr("0.0.0.0", 0)),
            (socket.AF_UNIX, struct.pack("=H30s", socket.AF_UNIX, b"%d" % number)),
        ):
            with socket.socket(family) as sock:
                results.add(libc("bind", sock, address, len(address)))
    return results, stop()


@pytest.mark.usefixtures("c_programs")
@pytest.mark.parametrize("entry", ENTRIES)
@case(([0, "EPERM", 0, 0, 0], 1, (3, 0), 8123))
def test_a_32_bit_programs_options_and_bind(entry):
    process, so_rcvtimeo_old, tcp_repair, mcast_join_group = Process32(entry), 20, 19, 42
    fd, udp = process.tcp(), process("socket", socket.AF_INET, socket.SOCK_DGRAM, 0)
    group = struct.pack("=I", socket.if_nametoindex("lo")) + sockaddr("239.1.2.3", 0).ljust(128, b"\0")
    options = [
        (fd, socket.IPPROTO_TCP, socket.TCP_NODELAY, struct.pack("=i", 1)),
        (fd, socket.IPPROTO_TCP, tcp_repair, struct.pack("=i", 1)),
        (fd, socket.SOL_SOCKET, so_rcvtimeo_old, struct.pack("=ii", 3, 0)),
        (udp, socket.IPPROTO_IP, mcast_join_group, group),
    ]
    results = [process("setsockopt", *option, len(option[-1])) for option in options]
    results.append(process("bind", fd, sockaddr("0.0.0.0", 8123), 16))
    with process.borrow(fd) as sock:
        limit = struct.unpack("ll", sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16))
        return results, sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY), limit, sock.getsockname()[1]
