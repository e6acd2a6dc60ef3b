"""What the daemon and the port helpers hold, and what waits for them."""

import contextlib
import os
from pathlib import Path

from harness.host import UNIT
from harness.wait import poll, wait_for

RUNTIME = Path("/run/user/1000/bypassd")
HELPER = "/usr/libexec/bypassd/helpers/rootlessport"
LIMIT_REACHED = "a limit was reached"


def helpers():
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "exe").startswith(HELPER):
                yield process


def measure(pid):
    """As the host's root. Each of the daemon's threads has a descriptor table of its own."""
    threads, others = list(Path(f"/proc/{pid}/task").iterdir()), list(helpers())
    used = {"threads": len(threads), "helpers": len(others), "descriptors": 0, "KiB": 0}
    for task in *threads, *others:
        with contextlib.suppress(OSError):
            used["descriptors"] += len(os.listdir(task / "fd"))
    for process in Path(f"/proc/{pid}"), *others:
        with contextlib.suppress(OSError):
            rows = (line.split() for line in (process / "status").read_text().splitlines())
            used["KiB"] += sum(int(row[1]) for row in rows if row[0] in ("RssAnon:", "RssShmem:"))
    return used | {"records": len(list(RUNTIME.glob("namespaces/*")))}


def sockets(host, *query):
    return host.root.out("ss", "--no-header", "--numeric", *query).splitlines()


def dialing(host, port):
    return len(sockets(host, "--tcp", "state", "syn-sent", f"dport = {port}"))


def queued(host, name):
    """The connections that wait on one of the daemon's own sockets."""
    [line] = sockets(host, "--unix", "--listening", f"src = {RUNTIME / name}")
    return int(line.split()[2])


def backlog(host, port):
    """The clients of a published port that nobody has accepted."""
    lines = sockets(host, "--tcp", "--listening", f"sport = {port}")
    assert lines, f"nothing listens on {port}"
    return sum(int(line.split()[1]) for line in lines)


def usage(host):
    stored = int(host.systemctl("show", "--value", "-pNFileDescriptorStore", UNIT))
    return host.root(measure, wait_for(host.daemon_pid)) | {"stored": stored}


def growth(host, before, descriptors=0, kib=4096):
    """What stays above an earlier `usage` by more than is allowed. Empty as soon as nothing does."""
    allowed = {"descriptors": descriptors, "KiB": kib}

    def excess():
        return {
            name: (before[name], now) for name, now in usage(host).items() if now > before[name] + allowed.get(name, 0)
        }

    return poll(excess, lambda found: not found, seconds=20)


def log(host, since):
    host.root.run("journalctl", "--sync")
    return host.journal(since)
