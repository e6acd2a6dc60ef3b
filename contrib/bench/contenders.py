"""The container networks that are compared, each tuned to perform as well as it can."""

import itertools
import json
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache

from hosts import RENO, A, B, Executor, Host, boot, root, share, user
from shell import Shell, shell

NAMES = (f"container{number}" for number in itertools.count())
NO_PORTS = range(0)
BYPASS4NETNS_CALLS = ["bind", "close", "connect", "setsockopt", "fcntl", "_exit", "exit_group", "getpeername"]
# Gives the options for `podman run` that publish these ports, for as long as the container needs them.
Publisher = Callable[[range], AbstractContextManager[list[str]]]


def publish_options(ports: range) -> list[str]:
    return [f"--publish={port}:{port}/{protocol}" for port in ports for protocol in ("tcp", "udp")]


@dataclass(frozen=True)
class Endpoint:
    """A shell in a container or on a machine, and the address at which others reach it."""

    shell: Shell
    ip: str


@dataclass(frozen=True)
class Contender:
    name: str
    network: str
    # Options for `podman network create`. None stands for a network that Podman has built in.
    creation: tuple[str, ...] | None = None
    # Options for `podman run`.
    tuning: tuple[str, ...] = (f"--sysctl={RENO}",)
    host: Host = A
    rootful: bool = False
    publisher: Publisher = lambda ports: nullcontext(publish_options(ports))
    needs: Callable[[], object] = lambda: None
    # Goes before `load` in the client's command.
    wrapper: tuple[str, ...] = ()

    @property
    def owner(self) -> Executor:
        return self.host.root if self.rootful else self.host.user

    def untuned(self) -> "Contender":
        """For timing starts, where the sysctls that keep pasta from stalling would slow one contender only."""
        return replace(self, tuning=())

    def podman_run(self, *options: str) -> list[str]:
        """A command that starts a container, up to the program to run."""
        prepare(self)
        return ["podman", "run", "--volume=/share:/share", f"--network={self.network}", *self.tuning, *options, "apps"]

    @contextmanager
    def container(self, ports: range = NO_PORTS, name: str = "") -> Iterator[Endpoint]:
        name = name or next(NAMES)
        with ExitStack() as stack:
            options = ["--interactive", "--rm", "--log-driver=none", "--tmpfs=/tmp", f"--name={name}"]
            launcher = self.owner.command(*self.podman_run(*options, *stack.enter_context(self.publisher(ports))))
            stack.callback(self.owner.run, "podman", "rm", "--force", "--ignore", "--time=0", name)
            inside = stack.enter_context(shell(launcher, self.owner.within("podman", "exec", "--interactive", name)))
            address = "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
            yield Endpoint(inside, self.owner.run("podman", "inspect", address, name) or self.host.ip)


@cache
def import_image(host: Host) -> None:
    host.root.run("podman", "import", "--quiet", "/share/apps.tar", "localhost/apps", timeout=600)


PREPARED: set[Contender] = set()


def prepare(contender: Contender) -> None:
    if contender in PREPARED:
        return
    boot(contender.host)
    if contender.rootful:
        import_image(contender.host)
    contender.needs()
    if contender.creation is not None:
        contender.owner.run("podman", "network", "create", "--ignore", *contender.creation, contender.network)
    PREPARED.add(contender)


def remove_networks() -> None:
    """A network that spans hosts keeps a daemon busy, which must not count against the next part."""
    while PREPARED:
        if (contender := PREPARED.pop()).creation is not None:
            network = contender.network
            contender.owner.sh(f"! podman network exists {network} || podman network rm --force --time=0 {network}")


@contextmanager
def bypass4netns(ports: range) -> Iterator[list[str]]:
    """Runs bypass4netns for one container, since it spins once that has gone. It publishes the ports itself."""
    name = f"bypass4netns-{next(NAMES)}"
    socket = f"/run/user/1000/{name}.sock"
    rule = {"action": "SCMP_ACT_NOTIFY", "names": BYPASS4NETNS_CALLS}
    profile = {"defaultAction": "SCMP_ACT_ALLOW", "listenerPath": socket, "syscalls": [rule]}
    (share() / f"{name}.json").write_text(json.dumps(profile))
    options = [f"--socket={socket}", "--ignore=127.0.0.0/8,10.0.0.0/8", *(f"-p={port}:{port}" for port in ports)]
    # bypass4netns logs each connection, which is not what is to be measured.
    quiet = ["--property=StandardOutput=null", "--property=StandardError=null"]
    user.run("systemd-run", "--user", "--collect", f"--unit={name}", *quiet, "bypass4netns", *options)
    try:
        user.sh(f"until [[ -S {socket} ]]; do sleep 0.02; done", timeout=20)
        yield ["--runtime=runc", f"--security-opt=seccomp=/share/{name}.json"]
    finally:
        subprocess.run(user.command("systemctl", "--user", "stop", name), stdin=subprocess.DEVNULL, capture_output=True)


def start_sockmap_helper() -> None:
    root.sh("systemctl daemon-reload; systemctl start bypassd-sockmap.socket")


# pasta stalls on uploads under BBR or with a large send buffer, and a stall is no fair baseline.
FOR_PASTA = (f"--sysctl={RENO}", "--sysctl=net.ipv4.tcp_wmem=4096 16384 524288")

HOST = Contender("host", "host", tuning=(), publisher=lambda _: nullcontext([]))
FLOOR = replace(HOST, name="floor", wrapper=("/share/floor",))
# On a host of its own: its firewall rules and connection tracking would slow the host's network, which is the baseline.
ROOTFUL = Contender("rootful", "rootful", (), host=B, rootful=True)
STOCK = Contender("stock", "stock", ("--opt=mtu=65520",), FOR_PASTA)
PASTA = Contender("pasta", "pasta", tuning=FOR_PASTA)
SLIRP4NETNS = Contender("slirp4netns", "slirp4netns:mtu=65520")
# For traffic that does not cross pasta, and so needs no limit on the send buffer.
UNCAPPED_STOCK = replace(STOCK, tuning=Contender.tuning)
BYPASS4NETNS = replace(UNCAPPED_STOCK, name="bypass4netns", publisher=bypass4netns)
BYPASSD = Contender("bypassd", "fast", ("--driver=bypass",))
# By default the clients on the host itself are handed over. This network sends them through the relay.
RELAY = Contender("relay", "relay", ("--driver=bypass", "--opt=loopback=relay"))
DIRECT = Contender("direct", "direct", ("--driver=bypass", "--opt=accept=direct"))
LOGGED = Contender("logged", "logged", ("--driver=bypass", "--opt=log=all"))
PAIR = Contender("pair", "pair", ("--driver=bypass", "--opt=local=pair"))
SOCKMAP = Contender("sockmap", "sockmap", ("--driver=bypass", "--opt=local=sockmap"), needs=start_sockmap_helper)

OURS = [contender.name for contender in (BYPASSD, DIRECT, RELAY, PAIR, SOCKMAP)]
ROOTLESS_PEERS = [contender.name for contender in (STOCK, PASTA, SLIRP4NETNS, BYPASS4NETNS)]
