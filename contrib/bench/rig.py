"""A throwaway host with this checkout installed, and the networks to compare on it."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
TESTBED = CHECKOUT / "contrib/testbed/testbed"
HOST_IP, FAR_IP = "198.18.0.1", "198.18.0.2"
LOAD = "/share/load"
RENO = "net.ipv4.tcp_congestion_control=reno"


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Place:
    """Somewhere to run commands: the words that go before one."""

    prefix: tuple[str, ...]

    def within(self, *words: str) -> "Place":
        return Place((*self.prefix, *words))

    def command(self, *words: object) -> list[str]:
        return [*self.prefix, *map(str, words)]

    def run(self, *words: object, timeout: float = 120) -> str:
        command = self.command(*words)
        shown = shlex.join(command[1:])
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            raise Failure(f"`{shown}` took over {timeout:.0f} s") from None
        if done.returncode:
            raise Failure(f"`{shown}` failed: {(done.stderr or done.stdout).strip()[-400:]}")
        return done.stdout.strip()

    def sh(self, script: str, timeout: float = 120) -> str:
        return self.run("bash", "-ec", script, timeout=timeout)


@dataclass(frozen=True)
class Network:
    name: str
    # For `podman run`.
    arguments: tuple[str, ...]


HOST = Network("host", ("--network=host",))
BYPASS = Network("bypass", ("--network=fast", f"--sysctl={RENO}"))
# pasta stalls on uploads under BBR or with a large send buffer, and a stall is no fair baseline.
STOCK = Network("stock", ("--network=stock", f"--sysctl={RENO}", "--sysctl=net.ipv4.tcp_wmem=4096 16384 524288"))

testbed = Place((str(TESTBED),))
far, root, user = testbed.within("far"), testbed.within("root", "a"), testbed.within("user", "a")


def say(text: str) -> None:
    print(f"==> {text}", file=sys.stderr, flush=True)


def podman_run(network: Network, ports: range = range(0)) -> list[str]:
    """A command that starts a container in the background, up to the program to run."""
    published = ports if network is not HOST else ()
    options = [f"--publish={port}:{port}/{protocol}" for port in published for protocol in ("tcp", "udp")]
    return ["podman", "run", "--detach", "--volume=/share:/share", *network.arguments, *options, "localhost/apps"]


@contextmanager
def container(network: Network, script: str = "exec sleep infinity", ports: range = range(0)) -> Iterator[Place]:
    name = user.run(*podman_run(network, ports), "sh", "-c", script)
    try:
        yield user.within("podman", "exec", "--interactive", name)
    finally:
        user.run("podman", "rm", "--force", "--time=0", name)


@contextmanager
def far_server(script: str, port: int) -> Iterator[None]:
    """Runs a script that serves on `port`, in a PID namespace so that all of it ends together."""
    command = far.command("unshare", "--pid", "--kill-child", "sh", "-c", script)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            user.run(LOAD, "ready", FAR_IP, port)
            yield
        finally:
            process.kill()


def boot() -> None:
    say("Booting a throwaway host")
    subprocess.run(testbed.command("up"), check=True)
    say("Installing bypassd in it")
    testbed.run("install", "a", CHECKOUT, timeout=3600)
    subprocess.run(["cc", "-O2", "-static", "-o", f"{testbed.run('share')}/load", HERE / "load.c"], check=True)
    for place in root, far:
        place.run("sysctl", RENO)
    # pasta drops what does not fit its own socket, and the sender then waits for a timeout.
    root.run("sysctl", "net.ipv4.tcp_wmem=4096 4194304 4194304")
    # Each container would take a kernel keyring, from a quota that the host shares with a user of this machine.
    root.sh(r"printf '[containers]\nkeyring = false\n' >/etc/containers/containers.conf.d/10-bench.conf")
    user.run("podman", "network", "create", "--opt=mtu=65520", "stock")
    user.run("podman", "network", "create", "--driver=bypass", "fast")


@contextmanager
def rig(name: str) -> Iterator[None]:
    """The whole life of a program that measures: it ends the process on a failure, and leaves no host behind."""
    if os.geteuid():
        sys.exit(f"Error: booting a host needs root; run `make {name}`, which uses sudo")
    os.environ["TESTBED_NAME"] = f"{name}-{os.getpid()}"
    os.umask(0o022)
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    try:
        with ExitStack() as stack:
            stack.callback(testbed.run, "down")
            boot()
            yield
    except (Failure, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
