"""Opens ports, and times how soon another host can use them. The hosts share a kernel, and so a clock.

endpoint.py open FIRST COUNT MARKER  listen on COUNT ports and write the time to MARKER; end when MARKER is removed
endpoint.py reach HOST PORT MARKER   wait for MARKER, and print the milliseconds from its time to the first answer
"""

import os
import resource
import selectors
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path


def open_ports(first: str, count: str, marker: str) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    began = time.monotonic()
    listeners = [socket.create_server(("", int(first) + offset)) for offset in range(int(count))]
    Path(f"{marker}.new").write_text(str(began))
    os.rename(f"{marker}.new", marker)
    with selectors.DefaultSelector() as selector:
        selector.register(listeners[0], selectors.EVENT_READ)
        while os.path.exists(marker):
            if selector.select(0.1):
                with listeners[0].accept()[0] as client:
                    client.send(b"x")


def reach(host: str, port: str, marker: str) -> None:
    while not os.path.exists(marker):
        time.sleep(0.001)
    while True:
        with suppress(OSError), socket.create_connection((host, int(port)), timeout=5) as server:
            if server.recv(1):
                break
        time.sleep(0.005)
    print(1000 * (time.monotonic() - float(Path(marker).read_text())))


if __name__ == "__main__":
    verb, *arguments = sys.argv[1:]
    (open_ports if verb == "open" else reach)(*arguments)
