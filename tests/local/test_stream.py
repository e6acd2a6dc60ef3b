"""Data between containers of one host arrives whole and in order, over the bridge, a pair or a sockmap."""

import os
import select
import socket
import tempfile
import threading

import pytest

from compliance.calls import abort, asleep_on
from harness.net import background, ready
from harness.wait import TIMEOUT, eventually, wait_for
from local.ends import (
    MIB,
    by_tcp,
    digest,
    fill_with_noise,
    noise,
    passes,
    read_all,
    unread,
    write_noise,
)

# More than TCP's buffers and the sockmap's queue hold together.
FLOOD = 64 * MIB


@pytest.fixture(params=["up", "down"])
def ends(rig, request):
    """The writer and the reader."""
    return rig.connect()[:: 1 if request.param == "up" else -1]


def write_and_finish(sock, size, ending):
    write_noise(sock, size)
    sock.close() if ending == "close" else sock.shutdown(socket.SHUT_WR)


def exchange(sock, out, back):
    writing = background(write_noise, sock, out)
    got = read_all(sock, back)
    writing.join()
    return got


def test_random_traffic_both_ways_at_once(rig):
    client, server = rig.connect()
    waiting = server.start(exchange, 12 * MIB, 13 * MIB)
    assert client(exchange, 13 * MIB, 12 * MIB) == digest(noise(12 * MIB))
    assert waiting.result() == digest(noise(13 * MIB))


def test_order_from_the_first_byte(rig):
    """Takes in the moment at which a joined stream first leaves TCP."""
    writer, reader = rig.connect(cold=True)
    for size in range(1, 20000, 200):
        assert passes(writer, reader, size)
    assert passes(writer, reader, 8 * MIB)


@pytest.mark.parametrize("size", [5, 3 * MIB])
@pytest.mark.parametrize("ending", ["close", "shutdown"])
def test_all_data_comes_before_the_end(ends, ending, size):
    writer, reader = ends
    writing = writer.start(write_and_finish, size, ending)
    if size < 100:
        assert reader(ready, select.POLLRDHUP)
    assert (reader(read_all), writing.result()) == (digest(noise(size)), None)


def test_half_close(ends):
    first, second = ends
    first("shutdown", socket.SHUT_WR)
    assert (first("send", b"x", socket.MSG_NOSIGNAL), second("recv", 1)) == ("EPIPE", b"")
    assert passes(second, first)
    second("close")
    assert first("recv", 1) == b""


def await_reply(sock):
    sock.setblocking(True)
    sock.shutdown(socket.SHUT_WR)
    return sock.recv(100)


def reply_after_acknowledging(sock):
    got = read_all(sock)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
    return got


def test_a_blocked_read_outlasts_its_own_half_close(rig):
    client, server = rig.connect(cold=True)
    client(write_noise, 1000)
    waiting = client.start(await_reply)
    assert server(reply_after_acknowledging) == digest(noise(1000))
    server("sendall", b"done")
    assert waiting.result() == b"done"


def test_data_comes_before_a_reset(ends):
    writer, reader = ends
    writer("sendall", b"last words")
    writer(abort)
    assert reader(ready, select.POLLRDHUP)
    assert [reader("recv", 100) for _ in range(2)] == [b"last words", "ECONNRESET"]
    assert reader("send", b"x", socket.MSG_NOSIGNAL) == "EPIPE"


def test_writing_to_a_closed_end_fails(ends):
    writer, reader = ends
    reader("close")
    assert writer("recv", 1) == b""
    assert eventually("EPIPE", writer, "send", b"x", socket.MSG_NOSIGNAL) == "EPIPE"


@pytest.mark.parametrize("piece", [1000, 128 << 10])
def test_a_reader_that_stops_holds_the_writer_up(rig, piece):
    writer, reader = rig.connect()
    taken = writer(fill_with_noise, FLOOD, piece)
    assert 0 < taken < FLOOD
    assert reader(read_all, taken) == digest(noise(FLOOD)[:taken])
    assert writer(ready, select.POLLOUT)
    assert passes(writer, reader)


def write_until_blocked(sock):
    """Leaves a thread asleep in one large write, which ends the stream when it is through."""

    def write():
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)

    data = bytes(FLOOD)
    sock.setblocking(True)
    thread = background(write)
    wait_for(lambda: asleep_on(thread.native_id, sock.fileno()) and not ready(sock, select.POLLOUT, 0))


def count_all(sock):
    return sum(iter(lambda: len(sock.recv(MIB)), 0))


def test_a_blocking_writer_sleeps_until_there_is_buffer_space(rig):
    writer, reader = rig.connect()
    writer(write_until_blocked)
    assert reader(unread) < FLOOD
    assert reader(count_all) == FLOOD


def test_the_redirect_resumes_once_the_reader_has_caught_up(rig):
    writer, reader = rig.connect()
    assert passes(writer, reader, 4 * MIB)
    before = reader(by_tcp)
    assert passes(writer, reader, 1)
    assert reader(by_tcp) - before == (rig.way != "sockmap")


def test_peek_and_fionread(ends):
    writer, reader = ends
    writer("sendall", b"hello ")
    writer("sendall", b"world")
    assert eventually(11, reader, unread) == 11
    assert [reader("recv", size, socket.MSG_PEEK) for size in (3, 100)] == [b"hel", b"hello world"]
    assert (reader("recv", 4), reader(unread)) == (b"hell", 7)
    assert (reader("recv", 100), reader(unread)) == (b"o world", 0)


def write_bytewise(sock, size):
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in noise(size):
        sock.sendall(bytes([byte]))


def test_tiny_writes_pile_up_only_in_tcp(rig):
    writer, reader = rig.connect()
    before = reader(by_tcp)
    writer(write_bytewise, 500)
    assert eventually(500, reader, unread) == 500
    assert reader(by_tcp) - before == (500 - 64 if rig.way == "sockmap" else 500)
    assert reader(read_all, 500) == digest(noise(500))


def send_file(sock, size):
    with tempfile.TemporaryFile() as file:
        file.write(noise(size))
        file.flush()
        return sock.sendfile(file, 0)


def splice_out(sock, size):
    left, (pipe_out, pipe_in) = memoryview(noise(size)), os.pipe()
    sock.setblocking(True)
    while left:
        waiting = os.write(pipe_in, left[:60000])
        left = left[waiting:]
        while waiting:
            waiting -= os.splice(pipe_out, sock.fileno(), waiting)
    return size


@pytest.mark.parametrize("write", [send_file, splice_out])
def test_writing_from_a_file_or_a_pipe(rig, write):
    writer, reader = rig.connect()
    writing = writer.start(write, 6 * MIB)
    assert (reader(read_all, 6 * MIB), writing.result()) == (digest(noise(6 * MIB)), 6 * MIB)


def splice_in(sock, size, blocking, data=b""):
    data, (pipe_out, pipe_in) = bytearray(data), os.pipe()
    sock.setblocking(blocking)
    while len(data) < size and (blocking or ready(sock)):
        data += os.read(pipe_out, os.splice(sock.fileno(), pipe_in, min(size - len(data), 65536)))
    return digest(data)


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "nonblocking"])
def test_reading_a_header_and_splicing_the_rest(rig, blocking):
    writer, reader = rig.connect(cold=True)
    assert passes(writer, reader, 100)
    for size in *range(1, 100), 6 * MIB:
        reading = reader.start(splice_in, size, blocking)
        assert (writer(write_noise, size), reading.result()) == (None, digest(noise(size)))


def test_a_late_splice_never_skips_data(rig):
    """It fails as it would for a file that cannot be spliced, until the redirected data has been read."""
    writer, reader = rig.connect()
    writer("sendall", b"first")
    if rig.way == "sockmap":
        assert reader(splice_in, 5, False) == "EINVAL"
        assert reader("recv", 100) == b"first"
    else:
        assert reader(splice_in, 5, False) == digest(b"first")
    reading = reader.start(splice_in, 2 * MIB, True)
    assert (writer(write_noise, 2 * MIB), reading.result()) == (None, digest(noise(2 * MIB)))


EPOLL = threading.local()


def watch_edges(sock):
    EPOLL.watch = select.epoll()
    EPOLL.watch.register(sock, select.EPOLLIN | select.EPOLLET)


def read_by_edges(sock, size):
    """As nginx and Tokio do: a short read means that the socket is empty."""
    data = bytearray()
    while len(data) < size and EPOLL.watch.poll(TIMEOUT):
        while len(data) < size and ready(sock, seconds=0):
            data += (piece := sock.recv(65536))
            if len(piece) < 65536:
                break
    return digest(data)


def test_edge_triggered_epoll(ends):
    writer, reader = ends
    reader(watch_edges)
    writer(write_bytewise, 200)
    assert eventually(200, reader, unread) == 200
    assert reader(read_by_edges, 200) == digest(noise(200))
    writing = writer.start(write_noise, 4 * MIB)
    assert (reader(read_by_edges, 4 * MIB), writing.result()) == (digest(noise(4 * MIB)), None)


def read_whole(sock, size):
    sock.setblocking(True)
    return digest(sock.recv(size, socket.MSG_WAITALL))


def test_waitall(rig):
    writer, reader = rig.connect(cold=True)
    for size in *range(2, 40), 3 * MIB:
        reading = reader.start(read_whole, size)
        assert (writer(write_bytewise if size < 100 else write_noise, size), reading.result()) == (
            None,
            digest(noise(size)),
        )


def test_low_water_mark(ends):
    writer, reader = ends
    reader("setsockopt", socket.SOL_SOCKET, socket.SO_RCVLOWAT, 10)
    writer("sendall", b"12345")
    assert eventually(5, reader, unread) == 5
    assert not reader(ready, select.POLLIN, 0)
    writer("sendall", b"67890")
    assert reader("recv", 100) == b"1234567890"


def read_urgent(sock):
    assert ready(sock, select.POLLPRI)
    sock.setblocking(False)
    return sock.recv(1, socket.MSG_OOB), sock.recv(100)


def test_urgent_data_early_in_a_connection(rig):
    """From then on the stream keeps to TCP, so later urgent data is right too."""
    writer, reader = rig.connect(cold=True)
    for _ in range(100):
        writer("sendall", b"ab!", socket.MSG_OOB)
        assert reader(read_urgent) == (b"!", b"ab")
        writer("sendall", b"c")
        assert reader(ready) and reader("recv", 100) == b"c"
