"""A switch carries over every reference to a socket: duplicates, other processes' copies, and epoll registrations."""

import ctypes
import fcntl
import os
import platform
import select
import socket
import struct
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from compliance.calls import ESTABLISHED, connect, disconnect, in_child, libc, state
from compliance.cases import bridged_case, case, switched_case
from compliance.differences import RECYCLED, UNSEEN
from compliance.peers import reporting_close, talked
from harness.commands import output
from harness.net import CLOSED, COUNT, ECHO, FAR, attempt, background, dial, mask_own_address, ping, ready, receive, tcp
from harness.place import on_far
from harness.wait import eventually, wait_for

CORE = True
IN_OUT = select.EPOLLIN | select.EPOLLOUT


@switched_case(("ping", "ping", [False, True], True))
def test_duplicates_made_before_connect():
    sock = tcp()
    closing, staying = sock.dup(), socket.socket(fileno=os.dup2(sock.fileno(), 700))
    sock.connect((FAR, ECHO))
    same = len({os.fstat(each.fileno()).st_ino for each in (sock, closing, staying)}) == 1
    sock.close()
    return ping(closing), ping(staying), [closing.get_inheritable(), staying.get_inheritable()], same


@switched_case(("hello", True, "end of file"))
def test_connection_lasts_until_the_last_duplicate_closes():
    with on_far.serve(reporting_close) as server:
        sock = tcp()
        copy = sock.dup()
        sock.connect((FAR, server.first))
        sock.close()
        greeting, still_open = receive(copy), state(copy) == ESTABLISHED
        copy.close()
        return greeting, still_open, server.result()


@switched_case(("ENOTCONN", "ping"))
def test_duplicate_follows_a_reconnect():
    sock = dial(FAR, COUNT)
    copy = sock.dup()
    disconnect(sock)
    between = attempt(copy.getpeername)
    sock.connect((FAR, ECHO))
    return between, ping(copy)


@case(RECYCLED(stock=("ENOTCONN", "ok"), bypass=("ENOTCONN", "ECONNRESET")))
def test_child_follows_a_reconnect():
    sock, (ours, theirs) = dial(FAR, COUNT), socket.socketpair()

    def child():
        for call in sock.getpeername, lambda: talked(sock):
            theirs.recv(1)
            theirs.send(attempt(call).encode())

    in_child(child)
    theirs.close()
    disconnect(sock)
    between = ours.send(b"x") and receive(ours)
    sock.connect((FAR, ECHO))
    return between, ours.send(b"x") and receive(ours)


@bridged_case("ping")
def test_child_connects_for_its_parent():
    sock = tcp()
    os.waitpid(in_child(sock.connect, (FAR, ECHO)), 0)
    return ping(sock)


def report_through(channel, sock):
    channel.send(f"{mask_own_address(sock.getsockname()[0])} {sock.getpeername()[0]} {ping(sock)}".encode())


@bridged_case(f"container {FAR} ping")
def test_parent_connects_for_its_child():
    sock, (ours, theirs) = tcp(), socket.socketpair()
    in_child(lambda: theirs.recv(1) and report_through(theirs, sock))
    sock.connect((FAR, ECHO))
    ours.send(b"x")
    return receive(ours)


def passed(channel):
    return socket.socket(fileno=socket.recv_fds(channel, 1, 1)[1][0])


@switched_case(f"container {FAR} ping")
def test_passed_to_another_process():
    ours, theirs = socket.socketpair()
    in_child(lambda: report_through(theirs, passed(theirs)))
    with dial() as sock:
        socket.send_fds(ours, [b"x"], [sock.fileno()])
    return receive(ours)


@case(UNSEEN(stock="ok", bypass="EPIPE"))
def test_connected_while_a_copy_is_in_flight():
    sock, (ours, theirs) = tcp(), socket.socketpair()
    socket.send_fds(ours, [b"x"], [sock.fileno()])
    sock.connect((FAR, ECHO))
    return attempt(talked, passed(theirs))


@switched_case("ping")
def test_inherited_across_exec():
    return output("bash", "-c", f"exec 3<>/dev/tcp/{FAR}/{ECHO}; printf ping >&3; exec head -c4 <&3")


@switched_case("ping")
def test_thread_with_a_descriptor_table_of_its_own():
    def work():
        os.unshare(os.CLONE_FILES)
        with dial() as sock:
            return ping(sock)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@switched_case("ping")
def test_process_that_is_not_dumpable():
    """As ssh-agent, and every program that has changed its user."""
    pr_set_dumpable = 4
    libc("prctl", pr_set_dumpable, 0, 0, 0, 0)
    os.setuid(1234)
    return ping(dial())


@switched_case("ping")
def test_main_thread_has_exited():
    ours, theirs = socket.socketpair()

    def survivor():
        wait_for(lambda: "zombie" in Path("/proc/self/status").read_text())
        theirs.send(ping(dial()).encode())

    def child():
        background(survivor)
        libc("syscall", {"x86_64": 60, "aarch64": 93}[platform.machine()], 0)

    in_child(child)
    return receive(ours)


@switched_case("ping")
def test_nested_user_and_pid_namespaces():
    script = f"exec 3<>/dev/tcp/{FAR}/{ECHO}; printf ping >&3; head -c4 <&3"
    return output("unshare", "--user", "--pid", "--fork", "bash", "-c", script)


@switched_case(True)
def test_connect_leaves_no_descriptor_behind():
    sock, before = tcp(), set(os.listdir("/proc/self/fd"))
    sock.connect((FAR, ECHO))
    return set(os.listdir("/proc/self/fd")) == before


def registered(*epolls, events=IN_OUT | select.EPOLLET):
    sock = tcp()
    sock.setblocking(False)
    for epoll in epolls:
        epoll.register(sock, events)
    return sock


def events_of(epoll, seconds=10):
    return [events for _, events in epoll.poll(seconds)]


def life_cycle(sock, *epolls):
    """Connect, wait to write, change the registration, wait to read, and end the registration."""
    sock.connect_ex((FAR, ECHO))
    ready(sock, select.POLLOUT)
    results = [events_of(epoll) for epoll in epolls]
    for epoll in epolls:
        epoll.modify(sock, select.EPOLLIN | select.EPOLLET)
    sock.send(b"ping")
    results += [events_of(epoll) for epoll in epolls]
    for epoll in epolls:
        epoll.unregister(sock)
    return results, receive(sock)


ONE_LIFE = [[select.EPOLLOUT], [select.EPOLLIN]], "ping"


@switched_case(ONE_LIFE)
def test_epoll_before_connect():
    """Edge-triggered, as nginx does."""
    epoll = select.epoll()
    return life_cycle(registered(epoll), epoll)


@switched_case(([[select.EPOLLOUT]] * 3 + [[select.EPOLLIN]] * 3, "ping"))
def test_several_epolls():
    epolls = [select.epoll() for _ in range(3)]
    return life_cycle(registered(*epolls), *epolls)


@switched_case([ONE_LIFE] * 3)
def test_epoll_made_after_earlier_connects():
    """Each takes the descriptor number of the one before."""

    def once():
        talked(dial()).close()
        with select.epoll() as epoll, registered(epoll) as sock:
            return life_cycle(sock, epoll)

    return [once() for _ in range(3)]


@switched_case(ONE_LIFE)
def test_epoll_moved_to_another_number():
    with select.epoll() as first:
        with registered(first) as sock:
            life_cycle(sock, first)
        moved = select.epoll.fromfd(os.dup2(first.fileno(), 600))
    return life_cycle(registered(moved), moved)


@switched_case(UNSEEN(stock=[select.EPOLLOUT], bypass=[]))
def test_epoll_received_from_another_process():
    ours, theirs = socket.socketpair()
    talked(dial())
    os.waitpid(in_child(lambda: socket.send_fds(theirs, [b"x"], [libc("epoll_create", 1)])), 0)
    epoll = select.epoll.fromfd(socket.recv_fds(ours, 1, 1)[1][0])
    sock = registered(epoll)
    sock.connect_ex((FAR, ECHO))
    ready(sock, select.POLLOUT)
    return events_of(epoll, 0)


@switched_case(str(ONE_LIFE))
def test_epoll_inherited_from_the_parent():
    epoll, (ours, theirs) = select.epoll(), socket.socketpair()
    in_child(lambda: theirs.send(str(life_cycle(registered(epoll), epoll)).encode()))
    theirs.close()
    return receive(ours)


@switched_case(ONE_LIFE)
def test_epoll_with_many_other_entries():
    epoll = select.epoll()
    for _ in range(500):
        epoll.register(os.eventfd(0), select.EPOLLIN)
    return life_cycle(registered(epoll), epoll)


@case(ONE_LIFE)
def test_epoll_registration_of_a_duplicate():
    epoll = select.epoll()
    sock = registered(epoll)
    sock.dup().connect_ex((FAR, ECHO))
    return life_cycle(sock, epoll)


@case(UNSEEN(stock=[select.EPOLLIN], bypass=[]))
def test_epoll_registration_outlives_its_descriptor():
    epoll = select.epoll()
    with registered(epoll, events=select.EPOLLIN) as first:
        sock = first.dup()
    sock.connect_ex((FAR, ECHO))
    ready(sock, select.POLLOUT)
    sock.send(b"ping")
    ready(sock)
    return events_of(epoll, 0)


@switched_case(([select.EPOLLOUT], [], [select.EPOLLOUT]))
def test_epoll_oneshot():
    epoll = select.epoll()
    sock = registered(epoll, events=select.EPOLLOUT | select.EPOLLONESHOT)
    sock.connect_ex((FAR, ECHO))
    ready(sock, select.POLLOUT)
    first, second = events_of(epoll), events_of(epoll, 0)
    epoll.modify(sock, select.EPOLLOUT | select.EPOLLONESHOT)
    return first, second, events_of(epoll)


@case(([select.EPOLLOUT | select.EPOLLHUP], [], [], [select.EPOLLOUT]))
def test_epoll_oneshot_that_has_fired_stays_silent():
    """Even about an error, which an armed entry always reports."""
    epoll = select.epoll()
    sock = registered(epoll, events=select.EPOLLOUT | select.EPOLLONESHOT)
    results = [events_of(epoll)]
    for port in CLOSED, ECHO:
        connect(sock, FAR, port)
        ready(sock, select.POLLOUT)
        results.append(events_of(epoll, 0))
        connect(sock, FAR, port)
    epoll.modify(sock, select.EPOLLOUT | select.EPOLLONESHOT)
    return *results, events_of(epoll)


@switched_case((1, select.EPOLLOUT, 0xFEDCBA9876543210))
def test_epoll_keeps_all_64_bits_of_data():
    epoll, sock, layout = select.epoll(), tcp(), struct.Struct("=IQ" if platform.machine() == "x86_64" else "IQ")
    libc("epoll_ctl", epoll.fileno(), 1, sock, layout.pack(select.EPOLLOUT, 0xFEDCBA9876543210))
    sock.connect((FAR, ECHO))
    event = ctypes.create_string_buffer(layout.size)
    return libc("epoll_wait", epoll.fileno(), event, 1, 10000), *layout.unpack(event.raw)


@switched_case(([], [select.EPOLLIN]))
def test_epoll_inside_epoll():
    inner, outer = select.epoll(), select.epoll()
    outer.register(inner, select.EPOLLIN)
    sock = registered(inner, events=select.EPOLLIN)
    sock.connect_ex((FAR, ECHO))
    ready(sock, select.POLLOUT)
    before = events_of(outer, 0)
    sock.send(b"ping")
    return before, events_of(outer)


@case([select.EPOLLIN])
def test_epoll_follows_a_reconnect():
    epoll, sock = select.epoll(), dial(FAR, COUNT)
    epoll.register(sock, select.EPOLLIN)
    disconnect(sock)
    sock.connect((FAR, ECHO))
    sock.send(b"ping")
    ready(sock)
    return events_of(epoll)


@switched_case([])
def test_close_ends_the_registration():
    epoll = select.epoll()
    with registered(epoll, events=IN_OUT) as sock:
        sock.connect_ex((FAR, ECHO))
        ready(sock, select.POLLOUT)
    return eventually([], events_of, epoll, 0)


@pytest.mark.parametrize("call", ["epoll", "poll", "select"])
@case(True)
def test_another_thread_already_waits(call):
    """poll reports an unconnected socket at once, as hung up, so that thread keeps asking."""
    sock, epoll = tcp(), select.epoll()
    if call == "epoll":
        epoll.register(sock, select.EPOLLIN | select.EPOLLET)
    wait = {
        "epoll": lambda: epoll.poll(10),
        "poll": lambda: ready(sock),
        "select": lambda: select.select([sock], [], [], 10)[0],
    }[call]
    started = threading.Event()

    def watch():
        while wait():
            started.set()
            if struct.unpack("i", fcntl.ioctl(sock, termios.FIONREAD, bytes(4)))[0]:
                return True
        return False

    with ThreadPoolExecutor(1) as pool:
        woken = pool.submit(watch)
        started.wait(10)
        sock.connect((FAR, ECHO))
        sock.send(b"ping")
        return woken.result()
