"""Calls between a virtual machine's places and those outside it, which cannot reach each other's doors.

contrib/testbed/vm.sh forwards one stream socket each way. A caller connects, and names a door and a module. The gateway
on the other side hands that very connection to the agent behind the door, as the job's channel.

`gateway.py DOORS` is the machine's gateway, until its input ends. The one outside is a job on far.
"""

import contextlib
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

# Among the doors: a directory with a socket for each other side.
GATEWAYS = ".gateways"
# A name in place of a door's, to ask for the gateway itself.
ITSELF = "."
REQUEST_SIZE, OPEN = 256, b"+"
# The shared directory cannot hold sockets, so the machine gets doors of its own. Containers see nothing of /run.
OWN_DOORS = f"""
    umount --quiet --lazy "$0" || true
    mount -t tmpfs -o mode=777 doors "$0"
    install -D /dev/null "$0/{GATEWAYS}/outside"
    mount --bind /run/gateway/outside "$0/{GATEWAYS}/outside"
"""


def knock(door, module, channel):
    """Give the channel to the agent behind a door on this side. With no module, only check that the agent is there."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.connect(str(door))
        if module:
            socket.send_fds(sock, [module.encode()], [channel.fileno()])


def call_through(gateway, name, module=""):
    """A channel to the agent behind a door on the other side, or None if there is no such agent."""
    channel = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        channel.connect(str(gateway))
        channel.sendall(f"{name} {module}".encode().ljust(REQUEST_SIZE))
        if channel.recv(1) == OPEN:
            return channel
    channel.close()
    return None


def answers(gateway):
    if channel := call_through(gateway, ITSELF):
        channel.close()
    return bool(channel)


def admit(channel, doors):
    with channel, contextlib.suppress(OSError):
        name, _, module = channel.recv(REQUEST_SIZE, socket.MSG_WAITALL).decode().strip().partition(" ")
        if name != ITSELF:
            knock(doors / name, module, channel)
        # An agent writes nothing until the caller has, so this byte comes first.
        channel.sendall(OPEN)


def serve(path, doors):
    """Yields once it listens."""
    server = socket.socket(socket.AF_UNIX)
    Path(path).unlink(missing_ok=True)
    server.bind(path)
    server.listen(128)
    yield
    while True:
        threading.Thread(target=admit, args=(server.accept()[0], Path(doors)), daemon=True).start()


def main(doors):
    subprocess.run(["sh", "-ec", OWN_DOORS, doors], check=True)
    threading.Thread(target=list, args=(serve("/run/gateway/inbound", doors),), daemon=True).start()
    select.select([0], [], [])


if __name__ == "__main__":
    main(sys.argv[1])
