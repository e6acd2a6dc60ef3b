"""Boots the testbed's throwaway hosts, installs this checkout in them, and runs commands there."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
TESTBED = CHECKOUT / "contrib/testbed/testbed"
FAR_IP = "198.18.0.2"
LOAD = "/share/load"
RENO = "net.ipv4.tcp_congestion_control=reno"
# A context that is entered here stays open until the hosts are taken down.
CLEANUP = ExitStack()


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Executor:
    """Runs commands on a machine or in a container, by putting `prefix` before them."""

    prefix: tuple[str, ...]

    def within(self, *words: str) -> "Executor":
        return Executor((*self.prefix, *words))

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


testbed = Executor((str(TESTBED),))
far = testbed.within("far")


def say(text: str) -> None:
    print(f"==> {text}", file=sys.stderr, flush=True)


def share() -> Path:
    """The directory that the testbed's machines see as /share."""
    return Path(testbed.run("share"))


@dataclass(frozen=True)
class Host:
    name: str
    ip: str

    @property
    def root(self) -> Executor:
        return testbed.within("root", self.name)

    @property
    def user(self) -> Executor:
        return testbed.within("user", self.name)


A, B, C, D = Host("a", "198.18.0.1"), Host("b", "198.18.0.3"), Host("c", "198.18.0.4"), Host("d", "198.18.0.5")
root, user = A.root, A.user


@cache
def boot(host: Host) -> None:
    say(f"Booting the throwaway host {host.name}, and installing bypassd in it")
    subprocess.run(testbed.command("up", host.name), check=True)
    testbed.run("install", host.name, CHECKOUT, timeout=3600)
    # pasta drops what does not fit its own socket, and the sender then waits for a timeout.
    host.root.run("sysctl", RENO, "net.ipv4.tcp_wmem=4096 4194304 4194304")
    # Each container would take a kernel keyring, from a quota that the host shares with a user of this machine.
    host.root.sh(r"printf '[containers]\nkeyring = false\n' >/etc/containers/containers.conf.d/10-bench.conf")


def prepare_hosts() -> None:
    boot(A)
    far.run("sysctl", RENO)
    for name in "load", "floor":
        subprocess.run(["cc", "-O2", "-static", "-pthread", "-o", share() / name, HERE / f"{name}.c"], check=True)
    for program in (HERE / "inside").glob("*.*"):
        shutil.copyfile(program, share() / program.name)


@contextmanager
def throwaway_hosts(name: str, apps: str = "tools") -> Iterator[None]:
    """Wraps a benchmark or demo: boots the first host, exits on a failure, and takes all hosts down at the end."""
    if os.geteuid():
        sys.exit(f"Error: booting a host needs root; run `make {name}`, which uses sudo")
    os.environ["TESTBED_NAME"] = f"{name}-{os.getpid()}"
    os.environ["TESTBED_APPS"] = apps
    os.umask(0o022)
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, signal.default_int_handler)
    try:
        with CLEANUP:
            CLEANUP.callback(testbed.run, "down")
            prepare_hosts()
            yield
    except (Failure, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
