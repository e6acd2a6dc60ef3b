"""What the daemon and the port helpers use, read from the host's /proc and cgroups."""

import time

from results import Table
from rig import Failure, root, user

UNIT = "bypassd.service"
HELPER = "/usr/libexec/bypassd/helpers/rootlessport"


def unit_property(name: str) -> str:
    return user.run("systemctl", "--user", "show", "--value", f"--property={name}", UNIT)


class Daemon:
    """A daemon that has just started, so that no earlier load is in its figures."""

    def __init__(self) -> None:
        user.run("systemctl", "--user", "restart", UNIT)
        self.pid = unit_property("MainPID")

    def read(self, script: str) -> list[float]:
        if unit_property("MainPID") != self.pid:
            raise Failure(f"the daemon ended under load: {user.run('journalctl', '--user', '-n20', '-u', UNIT)}")
        return [float(word) for word in root.sh(script).split()]

    def memory(self) -> float:
        """Resident MiB."""
        return sum(self.read(f"awk '/^Rss:/ {{ print $2 }}' /proc/{self.pid}/smaps_rollup")) / 1024

    def helper_memory(self) -> float:
        """Proportional MiB of all port helpers, which share their program's pages."""
        rollups = f"find /proc/[0-9]*/exe -lname {HELPER} -printf '%h/smaps_rollup\\n' 2>/dev/null"
        return sum(self.read(f"{rollups} | xargs -r awk '/^Pss:/ {{ print $2 }}'")) / 1024

    def descriptors(self) -> float:
        """Summed over threads, since each container's thread has a table of its own."""
        return sum(self.read(f"find /proc/{self.pid}/task/*/fd -type l 2>/dev/null | wc -l"))

    def idle_cpu(self, seconds: float) -> float:
        """Milliseconds of processor time for each second, once the last load has had time to drain."""
        # The kernel announces changes to a new interface for some 15 s, and the daemon reads each.
        time.sleep(2 * seconds)
        script = f"awk '/^usage_usec/ {{ print $2 }}' /sys/fs/cgroup{unit_property('ControlGroup')}/cpu.stat"
        before, start = sum(self.read(script)), time.monotonic()
        time.sleep(seconds)
        return (sum(self.read(script)) - before) / 1000 / (time.monotonic() - start)

    def record(self, table: Table, column: str) -> None:
        table.add("daemon, MiB", column, self.memory())
        table.add("daemon, descriptors", column, self.descriptors())
        table.add("port helpers, MiB", column, self.helper_memory())
