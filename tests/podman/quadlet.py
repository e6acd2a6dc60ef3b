"""A container and its bypass network as Quadlet files."""

import shlex

from harness.host import IMAGE
from harness.net import new_port
from harness.scope import defer

DIRECTORY = "/home/dev/.config/containers/systemd"
# Else each unit waits 90 s for network-online.target, which these hosts never reach.
NO_WAIT = "[Quadlet]\nDefaultDependencies=false\n"
NETWORK = """
[Network]
NetworkName={name}
Driver=bypass
Options=exclude=192.0.2.0/24
"""
CONTAINER = """
[Container]
ContainerName={name}
Image={image}
Network={name}.network
PublishPort={port}:8000
Volume=/share:/share
Exec={command}

[Install]
WantedBy=default.target
"""


def remove(host, name):
    host.systemctl("stop", name, f"{name}-network")
    host.user.run("rm", f"{DIRECTORY}/{name}.network", f"{DIRECTORY}/{name}.container")
    host.podman("network", "rm", "--force", name)


def define(host):
    """Gives the container, which is yet to be started and whose name is its unit's too, and its published port."""
    box, port = host.planned_container(), new_port()
    for kind, text in ("network", NETWORK), ("container", CONTAINER):
        unit = text.format(name=box.name, image=IMAGE, port=port, command=shlex.join(box.command))
        host.user.write(f"{DIRECTORY}/{box.name}.{kind}", NO_WAIT + unit)
    host.systemctl("daemon-reload")
    defer(remove, host, box.name)
    return box, port
