"""outage_client.py IP PORT: the load that runs while the daemon is killed or restarted.

It keeps checked streams busy, and makes one new connection after another. For each line of input it waits until all of
these have made progress. It then prints the streams broken, the connections made and lost, and the longest pause in
seconds, each since the line before.
"""

import os
import socket
import struct
import sys
import threading
import time
from collections import Counter

STREAMS = 4
# A connection that is silent for this many seconds counts as lost.
STALL_TIMEOUT = 5


class Client:
    def __init__(self, ip: str, port: int) -> None:
        self.server, self.changed = (ip, port), threading.Condition()
        self.counts: Counter[str] = Counter()
        self.progressed: set[int] = set()
        self.pause = 0.0

    def connect(self, sock: socket.socket, blocking: bool) -> None:
        # Close with a reset, so that TIME_WAIT does not use up the ports.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.settimeout(None if blocking else STALL_TIMEOUT)
        sock.connect(self.server)
        sock.settimeout(STALL_TIMEOUT)

    def echo(self, sock: socket.socket, size: int) -> None:
        sock.sendall(data := os.urandom(size))
        with sock.makefile("rb") as reader:
            if reader.read(size) != data:
                raise OSError("the echo differs")

    def note(self, event: str, worker: int | None = None, pause: float = 0) -> None:
        with self.changed:
            self.counts[event] += 1
            self.pause = max(self.pause, pause)
            if worker is not None:
                self.progressed.add(worker)
                self.changed.notify()

    def stream(self, worker: int) -> None:
        while True:
            established = False
            try:
                with socket.socket() as sock:
                    self.connect(sock, blocking=True)
                    while True:
                        self.echo(sock, 1024)
                        established = True
                        self.note("echoed", worker)
                        time.sleep(0.005)
            except OSError:
                self.note("broken" if established else "lost")
                time.sleep(0.1)

    def reconnect(self, worker: int) -> None:
        last, blocking = time.monotonic(), False
        while True:
            try:
                with socket.socket() as sock:
                    self.connect(sock, blocking := not blocking)
                    self.echo(sock, 16)
                self.note("made", worker, time.monotonic() - last)
                last = time.monotonic()
            except OSError:
                self.note("lost")

    def report(self) -> None:
        with self.changed:
            self.progressed.clear()
            if not self.changed.wait_for(lambda: len(self.progressed) > STREAMS, 4 * STALL_TIMEOUT):
                sys.exit(f"the server at {self.server[0]} no longer answers")
            print(*(self.counts.pop(event, 0) for event in ("broken", "made", "lost")), self.pause, flush=True)
            self.pause = 0


def main(ip: str, port: str) -> None:
    client = Client(ip, int(port))
    for worker, work in enumerate([client.reconnect, *[client.stream] * STREAMS]):
        threading.Thread(target=work, args=[worker], daemon=True).start()
    for _ in sys.stdin:
        client.report()


if __name__ == "__main__":
    main(*sys.argv[1:])
