"""What the daemon and the port helpers use, read from the host's /proc and cgroups."""

import time

from hosts import Failure, root, user
from results import Settings, Table

UNIT = "bypassd.service"
HELPER = "/usr/libexec/bypassd/helpers/rootlessport"
MEMORY, DESCRIPTORS = "The daemon's memory, MiB", "The daemon's descriptors"
IDLE_CPU = "The daemon's CPU time at rest, ms/s"


def unit_property(name: str) -> str:
    return user.run("systemctl", "--user", "show", "--value", f"--property={name}", UNIT)


def cgroup() -> str:
    return f"/sys/fs/cgroup{unit_property('ControlGroup')}"


def processes() -> list[str]:
    return sorted(root.run("cat", f"{cgroup()}/cgroup.procs").split())


class Daemon:
    """All processes of a daemon that has just started, so that no earlier load is in its figures."""

    def __init__(self) -> None:
        user.run("systemctl", "--user", "restart", UNIT)
        self.pids = processes()

    def read(self, script: str) -> list[float]:
        if processes() != self.pids:
            raise Failure(f"the daemon ended under load: {user.run('journalctl', '--user', '-n20', '-u', UNIT)}")
        return [float(word) for word in root.sh(script).split()]

    def memory(self) -> float:
        """Resident MiB."""
        rollups = " ".join(f"/proc/{pid}/smaps_rollup" for pid in self.pids)
        return sum(self.read(f"awk '/^Rss:/ {{ print $2 }}' {rollups}")) / 1024

    def helper_memory(self) -> float:
        """Proportional MiB of all port helpers, which share their program's pages."""
        rollups = f"find /proc/[0-9]*/exe -lname {HELPER} -printf '%h/smaps_rollup\\n' 2>/dev/null"
        return sum(self.read(f"{rollups} | xargs -r awk '/^Pss:/ {{ print $2 }}'")) / 1024

    def descriptors(self) -> float:
        """Summed over threads, since each container's thread has a table of its own."""
        tables = " ".join(f"/proc/{pid}/task/*/fd" for pid in self.pids)
        return sum(self.read(f"find {tables} -type l 2>/dev/null | wc -l"))

    def cpu(self) -> float:
        """Milliseconds of processor time so far."""
        return sum(self.read(f"awk '/^usage_usec/ {{ print $2 }}' {cgroup()}/cpu.stat")) / 1000

    def idle_cpu(self, settings: Settings) -> float:
        """Milliseconds of processor time for each second, once the last load has had time to drain."""
        # The kernel announces changes to a new interface for about 15 s, and the daemon reads each.
        time.sleep(20 * min(1, settings.scale))
        before, start = self.cpu(), time.monotonic()
        time.sleep(10 * min(1, settings.scale))
        return (self.cpu() - before) / (time.monotonic() - start)

    def record(self, table: Table, column: str) -> None:
        table.add(MEMORY, column, self.memory())
        table.add(DESCRIPTORS, column, self.descriptors())
        table.add("The port helpers' memory, MiB", column, self.helper_memory())
