"""Socket calls as C makes them, and signals at chosen moments. Python would hide EINTR and check arguments itself."""

import ctypes
import os
import select
import signal
import socket
import struct
import threading
from pathlib import Path

from harness.net import FAR, background, name_of, ready, tcp
from harness.wait import wait_for

LIBC = ctypes.CDLL(None, use_errno=True)
ESTABLISHED, SYN_SENT, CLOSE, CLOSE_WAIT, LISTEN = 1, 2, 7, 8, 10
TCP_FASTOPEN_CONNECT = 30
FLAG_PAIRS = [(False, False), (False, True), (True, False), (True, True)]


def libc(name, *args):
    result = getattr(LIBC, name)(*(arg.fileno() if isinstance(arg, socket.socket) else arg for arg in args))
    return name_of(ctypes.get_errno()) if result == -1 else result


def sockaddr(address, port):
    if ":" in address:
        packed = socket.inet_pton(socket.AF_INET6, address)
        return struct.pack("=H", socket.AF_INET6) + struct.pack("!H4x16s4x", port, packed)
    return struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", port, socket.inet_aton(address))


def connect(sock, address, port):
    packed = sockaddr(address, port)
    return libc("connect", sock, packed, len(packed))


def disconnect(sock):
    return libc("connect", sock, bytes(16), 16)


def start_connect(port, address=FAR):
    sock = tcp(address)
    sock.setblocking(False)
    return sock, connect(sock, address, port)


def pending_error(sock):
    return name_of(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


def finish_connect(sock):
    return pending_error(sock) if ready(sock, select.POLLOUT) else "not writable"


def state(sock):
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]


def abort(sock):
    """Close with a reset."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def timeval(seconds):
    return struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))


def creation_flags():
    """What gives FLAG_PAIRS."""
    return [socket.SOCK_CLOEXEC * cloexec | socket.SOCK_NONBLOCK * nonblock for cloexec, nonblock in FLAG_PAIRS]


def flags_of(fd):
    return not os.get_inheritable(fd), not os.get_blocking(fd)


def in_child(function, *args):
    """Fork, and give the pid."""
    if pid := os.fork():
        return pid
    try:
        function(*args)
        os._exit(0)
    finally:
        os._exit(1)


def asleep_on(task, first_argument):
    """Whether a thread or process sleeps in a system call that has this first argument."""
    words = Path(f"/proc/{task}/syscall").read_text().split()
    return len(words) > 3 and int(words[1], 16) == first_argument


def past_the_trap(task):
    """Whether a thread sleeps, and not for the daemon's answer."""
    where = Path(f"/proc/{task}/wchan").read_text()
    return where != "0" and "seccomp" not in where


def when_asleep(sock, action, also=lambda: True):
    """Run `action` in another thread, once this one sleeps in a call on the socket."""
    task, fd = threading.get_native_id(), sock.fileno()

    def wait_and_act():
        wait_for(lambda: also() and asleep_on(task, fd))
        action()

    return background(wait_and_act)


def catch(number, restart):
    """Install a handler, and give a descriptor that gets a byte each time the signal comes."""
    reader, writer = os.pipe2(os.O_NONBLOCK)
    signal.signal(number, lambda *_: None)
    signal.siginterrupt(number, not restart)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader


def interrupt(sock, restart, then=lambda: None, also=lambda: True):
    """Signal this thread once it sleeps in a call on the socket, and run `then` after the handler."""
    caught, target = catch(signal.SIGUSR1, restart), threading.get_ident()

    def act():
        signal.pthread_kill(target, signal.SIGUSR1)
        assert ready(caught)
        then()

    when_asleep(sock, act, also)


def storm(restart=True, every=0.0003):
    """Signal this process without end. Gives a function that stops the signals, and tells whether any came."""
    caught = catch(signal.SIGALRM, restart)
    signal.setitimer(signal.ITIMER_REAL, every, every)

    def stop():
        signal.setitimer(signal.ITIMER_REAL, 0)
        return ready(caught, seconds=0)

    return stop
