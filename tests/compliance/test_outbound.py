"""Outbound connections: `connect` from a container to another machine behaves as on a stock bridge."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import random
import select
import signal
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from socket import SOL_SOCKET

import pytest

from compliance.calls import (
    CLOSE,
    FLAG_PAIRS,
    SYN_SENT,
    TCP_FASTOPEN_CONNECT,
    abort,
    catch,
    connect,
    creation_flags,
    disconnect,
    finish_connect,
    flags_of,
    interrupt,
    libc,
    past_the_trap,
    pending_error,
    sockaddr,
    start_connect,
    state,
    storm,
    timeval,
    when_asleep,
)
from compliance.cases import case, check_path, on_bypass, switched_case
from compliance.differences import ABORT, HIDDEN, RECYCLED, OneOf
from compliance.peers import arrivals, counting_server, full_backlog, reporting_close, resetting
from harness.commands import output
from harness.net import (
    CLOSED,
    COUNT,
    ECHO,
    FAR,
    FAR6,
    HOST,
    answer_all,
    attempt,
    dial,
    listener,
    mask_own_address,
    own_addresses,
    ping,
    ready,
    receive,
    switched,
    tcp,
    visit,
)
from harness.place import on_far, on_host
from harness.servers import answering
from harness.wait import wait_for

CORE = True


@switched_case(("ping", "ECONNREFUSED"))
def test_blocking():
    return ping(dial()), attempt(dial, FAR, CLOSED)


@switched_case([("EINPROGRESS", "ok"), ("EINPROGRESS", "ECONNREFUSED")])
def test_nonblocking():
    return [(first, finish_connect(sock)) for sock, first in map(start_connect, [ECHO, CLOSED])]


@switched_case(["ping", "ping", "ping"])
def test_every_family():
    return [ping(check_path(dial(address))) for address in (FAR, FAR6, f"::ffff:{FAR}")]


@switched_case(("EINPROGRESS", "EALREADY", "ENOTCONN", "EAGAIN", "ok", 0, "EISCONN", "ping"))
def test_connect_again():
    with on_far.serve(full_backlog) as server:
        sock, first = start_connect(server.first)
        waiting = connect(sock, FAR, server.first), attempt(sock.getpeername), attempt(sock.send, b"x")
        server.send("open")
        return (
            first,
            *waiting,
            finish_connect(sock),
            connect(sock, FAR, server.first),
            connect(sock, FAR, server.first),
            ping(sock),
        )


@switched_case(["EISCONN", "EISCONN", "ping"])
def test_connect_elsewhere_while_connected():
    sock = dial()
    return [connect(sock, FAR, COUNT), connect(sock, "127.0.0.1", CLOSED), ping(sock)]


@switched_case((0, "ENOTCONN", 0, "6 16367aac"))
def test_reuse_after_disconnect():
    sock = dial()
    results = disconnect(sock), attempt(sock.getpeername), connect(sock, FAR, COUNT)
    check_path(sock).sendall(b"second")
    sock.shutdown(socket.SHUT_WR)
    return *results, receive(sock)


@switched_case(("ECONNREFUSED", "ECONNREFUSED", 0, "ping"))
def test_reuse_after_a_refused_blocking_connect():
    sock = tcp()
    return connect(sock, FAR, CLOSED), connect(sock, FAR, CLOSED), connect(sock, FAR, ECHO), ping(check_path(sock))


@switched_case(("ECONNREFUSED", "EINPROGRESS", "ok", "ping"))
def test_second_connect_reports_the_refusal():
    sock, _ = start_connect(CLOSED)
    ready(sock, select.POLLOUT)
    return connect(sock, FAR, ECHO), connect(sock, FAR, ECHO), finish_connect(sock), ping(check_path(sock))


@switched_case(("ECONNREFUSED", "ECONNABORTED", "EINPROGRESS", "ok", "ping"))
def test_reuse_after_the_refusal_was_read():
    sock, _ = start_connect(CLOSED)
    refusal = finish_connect(sock)
    return refusal, connect(sock, FAR, ECHO), connect(sock, FAR, ECHO), finish_connect(sock), ping(check_path(sock))


@switched_case(("ECONNREFUSED", 0, "pong", False))
def test_refused_socket_then_reaches_the_containers_loopback():
    answer_all(listener(8050, "127.0.0.1"))
    sock = tcp()
    return connect(sock, FAR, CLOSED), connect(sock, "127.0.0.1", 8050), ping(sock), switched(sock)


@switched_case(RECYCLED(stock=("ECONNRESET", True), bypass=("ok", False)))
def test_leftovers_of_a_connection():
    """The error and the port that a disconnect leaves behind outlast a second one."""
    sock = dial()
    disconnect(sock)
    disconnect(sock)
    return pending_error(sock), sock.getsockname()[1] > 0


@switched_case(RECYCLED(stock=("ok", "ok", "EISCONN"), bypass=("ok", "ok", 0)))
def test_bind_after_a_connection():
    """A port that the kernel chose is given up when the connection ends, but a finished socket stays connected."""
    refused, finished = tcp(), dial()
    refused.bind(("0.0.0.0", 0))
    connect(refused, FAR, CLOSED)
    finished.shutdown(socket.SHUT_WR)
    wait_for(lambda: state(finished) == CLOSE)
    return *(attempt(sock.bind, ("0.0.0.0", 0)) for sock in (refused, finished)), connect(finished, FAR, ECHO)


@switched_case(RECYCLED(stock="as on the loopback", bypass=("ok", "ECONNREFUSED")))
def test_closed_socket_changes_its_role():
    """New kernels refuse both changes and old ones allow them, so the container's loopback sets the standard."""

    def changes(address):
        former_client, former_server = tcp(), listener(0)
        connect(former_client, address, CLOSED)
        disconnect(former_server)
        return attempt(former_client.listen), attempt(former_server.connect, (address, CLOSED))

    far = changes(FAR)
    return "as on the loopback" if not on_bypass() and far == changes("127.0.0.1") else far


@switched_case(("EINVAL", "EINVAL", "EINVAL", "ping"))
def test_connected_socket_cannot_bind_listen_or_accept():
    sock = dial()
    return attempt(sock.bind, ("0.0.0.0", 8052)), attempt(sock.listen), attempt(sock.accept), ping(sock)


@case(("EISCONN", "pong"))
def test_listener_cannot_connect():
    answer_all(server := listener(8053))
    return connect(server, FAR, ECHO), visit("127.0.0.1", 8053)


@switched_case(("EINPROGRESS", "EALREADY", 0, "ping"))
def test_send_timeout_limits_connect():
    with on_far.serve(full_backlog) as server:
        sock = tcp()
        sock.setsockopt(SOL_SOCKET, socket.SO_SNDTIMEO, timeval(0.05))
        timeouts = connect(sock, FAR, server.first), connect(sock, FAR, server.first)
        server.send("open")
        sock.setsockopt(SOL_SOCKET, socket.SO_SNDTIMEO, timeval(0))
        return *timeouts, connect(sock, FAR, server.first), ping(sock)


@switched_case("ECONNRESET")
def test_shutdown_ends_a_blocking_connect():
    with on_far.serve(full_backlog) as server:
        sock = tcp()
        task = threading.get_native_id()
        when_asleep(
            sock, lambda: sock.shutdown(socket.SHUT_RDWR), also=lambda: state(sock) == SYN_SENT and past_the_trap(task)
        )
        return connect(sock, FAR, server.first)


@switched_case(FLAG_PAIRS)
def test_cloexec_and_nonblock_are_kept():
    socks = [libc("socket", socket.AF_INET, socket.SOCK_STREAM | flags, 0) for flags in creation_flags()]
    for sock in socks:
        connect(sock, FAR, ECHO)
    return [flags_of(sock) for sock in socks]


@case((True, "ping"))
def test_signal_driven_io():
    caught, sock = catch(signal.SIGIO, restart=True), tcp()
    fcntl.fcntl(sock, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sock, fcntl.F_SETFL, os.O_ASYNC)
    sock.connect((FAR, ECHO))
    with contextlib.suppress(BlockingIOError):
        os.read(caught, 4096)
    sock.sendall(b"ping")
    return ready(caught), receive(sock)


@pytest.mark.parametrize("address", ["0.0.0.0", "own"])
@switched_case(("container", True, "ping"))
def test_bind_before_connect(address):
    sock, port = tcp(), 8060 + len(address)
    sock.bind((own_addresses()[0] if address == "own" else address, port))
    sock.connect((FAR, ECHO))
    name = sock.getsockname()
    return mask_own_address(name[0]), name[1] == port, ping(sock)


@switched_case((True, "ping"))
def test_port_that_the_kernel_chose_at_bind_is_kept():
    sock = tcp()
    sock.bind(("0.0.0.0", 0))
    port = sock.getsockname()[1]
    sock.connect((FAR, ECHO))
    return sock.getsockname()[1] == port, ping(sock)


@case(("EADDRINUSE", "EADDRINUSE", "ok"))
def test_bound_port_is_taken_until_close():
    def rebind():
        return attempt(tcp().bind, ("0.0.0.0", 8070))

    sock = tcp()
    sock.bind(("0.0.0.0", 8070))
    before = rebind()
    sock.connect((FAR, ECHO))
    during = rebind()
    abort(sock)
    return before, during, rebind()


@case((8071, "ping"))
def test_bound_port_may_be_in_use_on_the_host():
    with on_host.serve(answering, 8071):
        sock = tcp()
        sock.bind(("0.0.0.0", 8071))
        sock.connect((FAR, ECHO))
        return sock.getsockname()[1], ping(sock)


@case(("EINVAL", "EADDRNOTAVAIL"))
def test_source_addresses_that_lead_nowhere():
    sock = tcp()
    sock.bind(("127.0.0.1", 0))
    return connect(sock, FAR, ECHO), attempt(tcp().bind, (HOST, 0))


@switched_case(
    [("container", FAR, ECHO), ("container", FAR6, ECHO), ("::ffff:container", f"::ffff:{FAR}", ECHO)],
)
def test_names():
    socks = map(dial, [FAR, FAR6, f"::ffff:{FAR}"])
    return [(mask_own_address(sock.getsockname()[0]), *sock.getpeername()[:2]) for sock in socks]


@switched_case(("container", True))
def test_name_is_known_while_connecting():
    with on_far.serve(full_backlog) as server:
        address, port = start_connect(server.first)[0].getsockname()
        return mask_own_address(address), port > 0


@case(("ENETUNREACH", "EAFNOSUPPORT", "ENETUNREACH", "ENETUNREACH"))
def test_addresses_that_tcp_cannot_reach():
    only6 = tcp(FAR6)
    only6.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    mapped, other_family = connect(only6, f"::ffff:{FAR}", ECHO), connect(tcp(), FAR6, ECHO)
    return mapped, other_family, connect(tcp(), "224.0.0.1", ECHO), connect(tcp(), "255.255.255.255", ECHO)


@switched_case((0, True))
def test_sockaddr_is_unchanged():
    address = ctypes.create_string_buffer(sockaddr(FAR, ECHO), 16)
    return libc("connect", tcp(), address, 16), address.raw == sockaddr(FAR, ECHO)


@switched_case(("5 2cf24dba", ""))
def test_half_close():
    sock = dial(FAR, COUNT)
    sock.sendall(b"hello")
    sock.shutdown(socket.SHUT_WR)
    return receive(sock), receive(sock)


def end_with(close):
    with on_far.serve(reporting_close) as server:
        sock = dial(FAR, server.first)
        assert receive(sock) == "hello"
        close(sock)
        return server.result()


@switched_case("end of file")
def test_close_reaches_the_server():
    return end_with(socket.socket.close)


@switched_case(ABORT(stock=OneOf("end of file", "reset"), bypass="reset"))
def test_abort_reaches_the_server():
    """pasta closes its own socket, which resets only if pasta has yet to drop the greeting from it."""
    return end_with(abort)


@switched_case(("ECONNRESET", "EPIPE", "ENOTCONN"))
def test_reset_by_the_server():
    with on_far.serve(resetting) as server:
        sock = dial(FAR, server.first)
        return attempt(ping, sock), attempt(sock.send, b"x"), attempt(sock.getpeername)


@switched_case(("EINTR", "ok", "ping"))
def test_signal_interrupts_connect():
    """The connection goes on in the background."""
    with on_far.serve(full_backlog) as server:
        sock = tcp()
        interrupt(sock, restart=False, also=lambda: state(sock) == SYN_SENT)
        result = connect(sock, FAR, server.first)
        server.send("open")
        return result, finish_connect(sock), ping(sock)


@switched_case(("EINTR", "ok", "ping"))
def test_signal_interrupts_a_connect_with_a_time_limit():
    with on_far.serve(full_backlog) as server:
        sock = tcp()
        sock.setsockopt(SOL_SOCKET, socket.SO_SNDTIMEO, timeval(600))
        interrupt(sock, restart=False, also=lambda: state(sock) == SYN_SENT)
        result = connect(sock, FAR, server.first)
        server.send("open")
        return result, finish_connect(sock), ping(sock)


@switched_case((0, "ping"))
def test_signal_restarts_connect():
    with on_far.serve(full_backlog) as server:
        sock = tcp()
        interrupt(sock, restart=True, then=lambda: server.send("open"), also=lambda: state(sock) == SYN_SENT)
        return connect(sock, FAR, server.first), ping(sock)


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "nonblocking"])
@switched_case(({(True, "pong")}, True, 300))
def test_signal_storm_connects_once(blocking):
    def once():
        with tcp() as sock:
            sock.setblocking(blocking)
            result = connect(sock, FAR, server.first)
            ready(sock, select.POLLOUT)
            return result in ([0] if blocking else [0, "EINPROGRESS"]) or result, ping(sock)

    with on_far.serve(counting_server) as server:
        stop = storm()
        return {once() for _ in range(300)}, stop(), arrivals(server)


@switched_case(({"EINPROGRESS"}, True))
def test_signal_storm_and_a_server_that_is_slow_to_answer():
    with on_far.serve(full_backlog) as server:
        stop = storm()
        return {start_connect(server.first)[1] for _ in range(1000)}, stop()


@switched_case(({b"x" * 12}, True))
def test_signal_storm_never_overruns_a_short_buffer():
    """A call that is repeated finds the length that its first run wrote."""

    def beyond_the_end():
        buffer = ctypes.create_string_buffer(b"x" * 28, 28)
        assert libc("getsockname", sock, buffer, ctypes.byref(ctypes.c_int(16))) == 0
        return buffer.raw[16:]

    sock, stop = dial(FAR6), storm()
    return {beyond_the_end() for _ in range(5000)}, stop()


@switched_case(200)
def test_threads():
    def own_echo(number):
        with dial() as sock:
            sock.sendall(b"%d" % number)
            return receive(sock) == str(number)

    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(own_echo, range(200)))


@case(("ping", "container", False, "pong"))
def test_udp_and_unix_are_untouched():
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.connect((FAR, ECHO))
    answer_all(socket.create_server("\0case", family=socket.AF_UNIX))
    unix = socket.socket(socket.AF_UNIX)
    unix.connect("\0case")
    return ping(udp), mask_own_address(udp.getsockname()[0]), switched(udp), ping(unix)


@case(("ping", "container", socket.IPPROTO_MPTCP))
def test_multipath_tcp():
    sock = socket.socket(proto=socket.IPPROTO_MPTCP)
    sock.connect((FAR, ECHO))
    return ping(sock), mask_own_address(sock.getsockname()[0]), sock.getsockopt(SOL_SOCKET, socket.SO_PROTOCOL)


@pytest.mark.parametrize("call", ["sendto", "sendmsg", "option"])
@case((4, "ping", "container"))
def test_fast_open(call):
    sock = tcp()
    if call == "sendto":
        sent = sock.sendto(b"ping", socket.MSG_FASTOPEN, (FAR, ECHO))
    elif call == "sendmsg":
        sent = sock.sendmsg([b"pi", b"ng"], [], socket.MSG_FASTOPEN, (FAR, ECHO))
    else:
        sock.setsockopt(socket.IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1)
        sock.connect((FAR, ECHO))
        sent = sock.send(b"ping")
    return sent, receive(sock), mask_own_address(sock.getsockname()[0])


@switched_case(True)
def test_bulk_upload_by_sendfile():
    # An upload of more than one window can stall pasta.
    data, sock = random.Random(1).randbytes(16 << 20 if on_bypass() else 8192), dial(FAR, COUNT)
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        sock.sendfile(file, 0)
    sock.shutdown(socket.SHUT_WR)
    return receive(sock) == f"{len(data)} {hashlib.sha256(data).hexdigest()[:8]}"


@switched_case(HIDDEN(stock=True, bypass=False))
def test_connection_shows_in_ss():
    with dial() as sock:
        return bool(output("ss", "-Htn", "state", "established", f"sport = {sock.getsockname()[1]}"))
