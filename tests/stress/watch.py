"""Measuring the daemon and the port helpers: threads, descriptors, memory, counters and queued connections."""

import collections
import contextlib
import json
import os
from pathlib import Path

from harness.host import UNIT
from harness.net import FAR, new_port, visit
from harness.servers import reporting
from harness.wait import TIMEOUT, poll, wait_for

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


def sleeps(pid, name):
    """As the host's root: how often each of the daemon's threads of this name has slept."""
    counts = []
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            status = dict(line.split(":", 1) for line in (thread / "status").read_text().splitlines())
            if status["Name"].strip() == name:
                counts.append(int(status["voluntary_ctxt_switches"]))
    return counts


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


def await_bus(host):
    host.user.run("busctl", "--user", "introspect", "io.bypassd.Bypass1", "/io/bypassd/Bypass1")


def await_ports(box):
    """Until the daemon has the ports of a `publishing` container. The helper relays while a daemon is slow to come."""
    with box.serve(reporting, box.probe):
        wait_for(lambda: box.host.testbed.far(visit, box.host.address, box.probe) == f"switched {FAR}")


def publishing(host, count, network="fast"):
    """A container whose `ports` are published, each under its own number."""
    probe, *ports = (new_port() for _ in range(count + 1))
    box = host.container(*(f"-p{port}:{port}" for port in (probe, *ports)), network=network)
    box.probe, box.ports = probe, ports
    await_ports(box)
    return box


def counts(box):
    """The daemon's counters for a container, by names such as "switched_out" and "left limit"."""
    status = json.loads(box.host.user.out("bypassctl", "--json", "status"))
    [found] = (container["counts"] for container in status["containers"] if container["name"] == box.name)
    flat = collections.Counter()
    for outcome, value in found.items():
        flat.update(
            {f"{outcome} {why}": n for why, n in value.items()} if isinstance(value, dict) else {outcome: value}
        )
    return flat


def usage(host):
    # A new daemon opens its last descriptors after it is ready.
    await_bus(host)
    stored = int(host.systemctl("show", "--value", "-pNFileDescriptorStore", UNIT))
    return host.root(measure, wait_for(host.daemon_pid)) | {"stored": stored}


def growth(host, before, descriptors=0, kib=4096):
    """What stays above an earlier `usage` by more than is allowed. Empty as soon as nothing does."""
    allowed = {"descriptors": descriptors, "KiB": kib}

    def excess():
        return {
            name: (before[name], now) for name, now in usage(host).items() if now > before[name] + allowed.get(name, 0)
        }

    return poll(excess, lambda found: not found, seconds=TIMEOUT)


def log(host, since):
    host.root.run("journalctl", "--sync")
    return host.journal(since)
