"""A throwaway Podman host of the testbed, and the containers on it."""

import contextlib
import itertools
import json
import platform
import re
import time
from pathlib import Path

from harness import net
from harness.commands import sh
from harness.place import Place
from harness.scope import defer
from harness.wait import wait_for

IMAGE = "localhost/apps"
SLIM, SLIM_FILES = "localhost/slim", "bin sbin lib lib64 etc/passwd etc/group --no-recursion tmp"
UNIT = "bypassd.service"
CRASH = re.compile(r"panicked at|bypassd\.service: Main process exited.*status=(101|\d+/(SEGV|ABRT|BUS|ILL))")
NUMBERS = itertools.count(1)


def unique(kind):
    return f"{kind}-{next(NUMBERS)}"


def ready_daemon():
    shown = dict(line.split("=") for line in sh(f"systemctl --user show -pMainPID,SubState {UNIT}").split())
    with contextlib.suppress(OSError, ValueError):
        if shown["SubState"] == "running":
            return int(Path("/proc/{MainPID}/task/{MainPID}/children".format(**shown)).read_text())
    return 0


class Container(Place, contextlib.AbstractContextManager):
    """A container whose main process is an agent. `name` is its name in Podman and in DNS."""

    def __init__(self, host, name):
        super().__init__(name, host.testbed.directory)
        self.host, self.command, self.removed = host, host.testbed.place(name, host.name).command, False

    def inspect(self):
        return json.loads(self.host.podman("container", "inspect", self.name))[0]

    def exec(self, *args):
        """A place under `podman exec ARGS`, which has a seccomp listener of its own."""
        testbed = self.host.testbed
        place = testbed.place(unique(f"{self.name}-exec"), self.host.name)
        defer(testbed.launch(place, testbed.command("user", self.host.name, "podman", "exec", "-i", *args, self.name)))
        return place

    def remove(self):
        if not self.removed:
            self.removed = True
            self.host.podman("rm", "--force", "--ignore", "--depend", "--time=0", self.name)

    def __exit__(self, *_):
        self.remove()


class Host:
    """`user` and `root` are its places. `address` and `address6` are how far reaches it. `linux` is like (6, 12)."""

    def __init__(self, testbed, name):
        self.testbed, self.name, self.since = testbed, name, time.time()
        self.address, self.address6 = net.addresses(name)
        self.user, self.root = (testbed.place(f"{name}-{who}", name) for who in ("user", "root"))
        self.agents = contextlib.ExitStack()
        defer(self.agents.close)
        self.start_agents()
        (testbed.directory / f"{name}.namespace").write_bytes(self.root(net.namespace))
        self.linux = tuple(map(int, re.findall(r"\d+", self.root(platform.release))[:2]))

    def start_agents(self):
        """Again after the user's session has ended, which takes the user's agent with it."""
        self.agents.close()
        if self.testbed.kernel:
            self.agents.callback(self.testbed.launch_gateway(self.name))
        for who, place in ("user", self.user), ("root", self.root):
            self.agents.callback(self.testbed.launch(place, self.testbed.command(who, self.name)))

    def reboot(self):
        self.check_health()
        self.agents.close()
        self.testbed.call("reboot", self.name)
        self.start_agents()

    def use_newer_podman(self):
        """Podman 5.8 in place of Debian's. Call it before `install`."""
        self.testbed.call("podman58", self.name)
        assert " 5.8." in self.podman("--version")

    def install(self):
        """`make install`, and the networks `stock` and `fast`."""
        self.testbed.call("install", self.name, self.testbed.checkout)
        self.systemctl("try-restart", UNIT)
        for name, driver in ("stock", "bridge"), ("fast", "bypass"):
            self.podman("network", "create", "--ignore", "--ipv6", "--driver", driver, name)

    def label_daemon_as_podman(self):
        """Until the scope ends. Under SELinux, only that label lets the daemon take on a container's, and so seal."""

        def relabel(model):
            self.root.run("chcon", f"--reference={model}", "/usr/libexec/bypassd/bypassd")
            self.systemctl("restart", UNIT)

        defer(relabel, "/usr/libexec/bypassd/bypass-hook")
        relabel("/usr/bin/podman")

    def tidy(self):
        """Remove what an interrupted run has left on a kept host."""
        self.podman("pod", "rm", "--all", "--force", "--time=0")
        self.podman("rm", "--all", "--force", "--time=0")
        if extra := set(self.podman("network", "ls", "--quiet").split()) - {"podman", "stock", "fast"}:
            self.podman("network", "rm", *extra)

    def podman(self, *args, **options):
        """The output of a Podman command that must succeed. If it may fail: `host.user.run(..., check=False)`."""
        return self.user.out("podman", *args, **options)

    def systemctl(self, *args, **options):
        return self.user.out("systemctl", "--user", *args, **options)

    def network(self, *args, driver="bypass"):
        """Make a network, until the test ends, and give its name."""
        name = self.podman("network", "create", "--driver", driver, *args, unique("net"))
        defer(self.user.run, "podman", "network", "rm", "--force", "--time=0", name, check=False)
        return name

    def slim_image(self):
        """Arguments in place of IMAGE, for an all but empty image that borrows the host's programs.

        For another user namespace Podman copies the whole image to change its owners, which takes IMAGE half a minute.
        """
        self.user.sh(f"podman image exists {SLIM} || tar -C / -c {SLIM_FILES} | podman import - {SLIM}")
        return ["-v/usr:/usr:ro", SLIM]

    def planned_container(self, name=None):
        """For a container that something else starts: mount /share in it, have it run `.command`, then `.wait()`."""
        box = Container(self, name or unique("box"))
        defer(box.remove)
        return box

    def container(self, *args, network="fast", name=None):
        """Start a container with more arguments for `podman run`. With `network=None` it gets no --network."""
        box = self.planned_container(name)
        joining = [f"--network={network}"] if network else []
        remapped = any(str(arg).startswith(("--userns", "--uidmap")) for arg in args)
        image = self.slim_image() if remapped else [IMAGE]
        self.podman("run", "-d", f"--name={box.name}", "-v/share:/share", *joining, *args, *image, *box.command)
        try:
            return box.wait()
        except TimeoutError as error:
            raise TimeoutError(f"{error}: {self.user.run('podman', 'logs', box.name, check=False)}") from None

    def parent_pid(self):
        """The service's main process, which is the daemon's parent."""
        return int(self.systemctl("show", "--property=MainPID", "--value", UNIT))

    def daemon_pid(self):
        """The process that does the work. 0 until it is ready, and while it is not running."""
        return self.user(ready_daemon)

    def wait_for_new_daemon(self, old_pid):
        wait_for(lambda: self.daemon_pid() not in (0, old_pid), seconds=60, what="a new daemon")

    def journal(self, since=None, everything=False):
        """What the daemon, and systemd about it, logged since a time.time(). By default, in this run."""
        matches = [] if everything else [f"_SYSTEMD_USER_UNIT={UNIT}", "+", f"USER_UNIT={UNIT}"]
        start = f"--since=@{since or self.since:.6f}"
        return self.root.out("journalctl", "--quiet", "--no-hostname", "--output=short-precise", start, *matches)

    def denials(self, since=None):
        """What SELinux has refused since a time.time(). By default, in this run."""
        return "\n".join(line for line in self.journal(since, everything=True).splitlines() if "avc:  denied" in line)

    def check_health(self):
        """Fail if one of our programs has panicked or crashed since the last check."""
        self.root.run("journalctl", "--sync")
        lines, self.since = self.journal(everything=True).splitlines(), time.time()
        crashes = ["\n".join(lines[at : at + 4]) for at, line in enumerate(lines) if CRASH.search(line)]
        assert not crashes, f"a crash on host {self.name}:\n" + "\n\n".join(crashes[:5])
