"""Forwards calls between the agents inside a virtual machine and those outside, since Unix sockets do not cross.

contrib/testbed/vm.sh forwards one stream socket each way. A caller connects, and names an agent and a module. The
gateway on the other side passes that very connection to the agent, as the job's channel.

`gateway.py SOCKET_DIR` is the machine's gateway, until its input ends. The one outside is a job on far.
"""

import contextlib
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path

# In the directory of the agents' sockets: a subdirectory with a socket for each gateway.
GATEWAYS = ".gateways"
# A name in place of an agent's, to ask for the gateway itself.
ITSELF = "."
REQUEST_SIZE, ACCEPTED = 256, b"+"
# The shared directory cannot hold sockets, so the machine mounts a tmpfs for them. Containers see nothing of /run.
MOUNT_SOCKET_DIR = f"""
    umount --quiet --lazy "$0" || true
    mount -t tmpfs -o mode=777 agents "$0"
    install -D /dev/null "$0/{GATEWAYS}/outside"
    mount --bind /run/gateway/outside "$0/{GATEWAYS}/outside"
"""


def send_to_agent(socket_path, module, channel):
    """Give the channel to an agent on this side. With no module, only check that the agent is there."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.connect(str(socket_path))
        if module:
            socket.send_fds(sock, [module.encode()], [channel.fileno()])


def call_through(gateway, name, module=""):
    """A channel to an agent on the other side, or None if there is no such agent."""
    channel = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(OSError):
        channel.connect(str(gateway))
        channel.sendall(f"{name} {module}".encode().ljust(REQUEST_SIZE))
        if channel.recv(1) == ACCEPTED:
            return channel
    channel.close()
    return None


def answers(gateway):
    if channel := call_through(gateway, ITSELF):
        channel.close()
    return bool(channel)


def forward(channel, socket_dir):
    with channel, contextlib.suppress(OSError):
        name, _, module = channel.recv(REQUEST_SIZE, socket.MSG_WAITALL).decode().strip().partition(" ")
        if name != ITSELF:
            send_to_agent(socket_dir / name, module, channel)
        # An agent writes nothing until the caller has, so this byte comes first.
        channel.sendall(ACCEPTED)


def serve(path, socket_dir):
    """Yields once it listens."""
    server = socket.socket(socket.AF_UNIX)
    Path(path).unlink(missing_ok=True)
    server.bind(path)
    server.listen(128)
    yield
    while True:
        threading.Thread(target=forward, args=(server.accept()[0], Path(socket_dir)), daemon=True).start()


def main(socket_dir):
    subprocess.run(["sh", "-ec", MOUNT_SOCKET_DIR, socket_dir], check=True)
    threading.Thread(target=list, args=(serve("/run/gateway/inbound", socket_dir),), daemon=True).start()
    select.select([0], [], [])


if __name__ == "__main__":
    main(sys.argv[1])
