"""agent.py SOCKET HOST [--until-eof]: runs functions of the test files on request, each in a process of its own.

One agent runs in each place (see place.py). SOCKET is the path of its Unix datagram socket. To start a job, a caller
sends one end of a new socket pair there, which becomes the job's channel.
"""

import contextlib
import importlib
import inspect
import os
import select
import signal
import socket
import sys
import time
import traceback
from pathlib import Path


class NoPytest:
    """Stands in for pytest, which the places lack, so that they can import test files. Its decorators do nothing."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args, **kwargs):
        return args[0] if len(args) == 1 and inspect.isfunction(args[0]) and not kwargs else self


def work(wire, channel):
    """Send back what the function returns, or each value that it yields."""
    worker, wire.CALLER = os.getpid(), channel
    try:
        function, args, kwargs = wire.receive(channel)
        result = function(*args, **kwargs)
        for value in result if inspect.isgenerator(result) else [result]:
            wire.send(channel, ("value", value))
        wire.send(channel, ("error", "the function has ended"))
    except BaseException:  # noqa: BLE001
        if os.getpid() == worker:
            wire.send(channel, ("error", traceback.format_exc()))


def supervise(wire, channel):
    """Work in a process group of its own, and end that group when the caller hangs up."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    worker = os.fork()
    if not worker:
        os.setpgid(0, 0)
        work(wire, channel)
        return
    os.setpgid(worker, worker)
    events = select.poll()
    events.register(channel, select.POLLRDHUP)
    events.register(ended := os.pidfd_open(worker), select.POLLIN)
    if channel not in dict(events.poll()):
        if status := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]):
            with contextlib.suppress(OSError):
                wire.send(channel, ("error", f"the function's process ended with status {status}"))
        events.unregister(ended)
        events.poll()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(worker, 0)
        # The caller may want the group's ports next, so it must be gone before the channel closes.
        for _ in range(5000):
            os.killpg(worker, 0)
            time.sleep(0.002)


def bind_socket(path):
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sock.bind(f"{path}.new")
    os.chmod(f"{path}.new", 0o777)
    os.rename(f"{path}.new", path)
    return sock


def main(path, host, until_eof=None):
    sys.path[0] = str(Path(__file__).parent.parent)
    sys.modules["pytest"] = NoPytest()
    os.environ["HARNESS_HOST"] = host
    wire = importlib.import_module("harness.wire")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    sock = bind_socket(path)
    while select.select([sock, 0] if until_eof else [sock], [], [])[0] == [sock]:
        module, [channel], *_ = socket.recv_fds(sock, 256, 1)
        os.set_inheritable(channel, False)
        # Importing here spares every later call the cost. The worker reports a failure.
        with contextlib.suppress(Exception):
            importlib.import_module(module.decode())
        if not os.fork():
            try:
                sock.close()
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                supervise(wire, channel)
            finally:
                os._exit(0)
        os.close(channel)


if __name__ == "__main__":
    main(*sys.argv[1:])
