"""What containers lose, and how long they wait, when the daemon is killed or restarted under load."""

import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from contenders import BYPASSD
from hosts import Failure, root, say, user
from paths import ECHO
from results import Settings, Table
from scale import PATHS
from shell import LOG
from usage import UNIT, unit_property
from workloads import ClientServer

KILLS, RESTARTS = "Kills at random moments", "Orderly restarts"
COUNT, BROKEN, PAUSE = "Outages", "Established connections lost", "Longest pause, ms"
MOST_LOST = "New connections lost, most for one outage"


class Report(NamedTuple):
    broken: float
    made: float
    lost: float
    pause: float


@contextmanager
def outage_client(setup: ClientServer) -> Iterator[Callable[[], Report]]:
    """Starts the load. Yields a function that reports what the load has seen since the last report."""
    setup.wait_for("echo")
    command = setup.client.command("python3", "/share/outage_client.py", setup.ip, setup.first_port)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def report() -> Report:
            print(file=process.stdin, flush=True)
            if not (line := process.stdout.readline() if process.stdout else ""):
                raise Failure(f"the load on {setup.ip} port {setup.first_port} did not outlive the daemon")
            return Report(*map(float, line.split()))

        report()
        yield report


def worker() -> str | None:
    """The process that serves containers. systemd's main process is only its parent."""
    main = unit_property("MainPID")
    return root.run("cat", f"/proc/{main}/task/{main}/children") or None


def await_worker(other_than: str | None = None) -> str:
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        # While systemd restarts the unit, it has no main process.
        with suppress(Failure):
            if (pid := worker()) and pid != other_than:
                return pid
    raise Failure("the daemon did not come back in 30 s")


OUTAGES: dict[str, Callable[[str], object]] = {
    KILLS: lambda pid: root.run("kill", "-KILL", pid),
    RESTARTS: lambda _: user.run("systemctl", "--user", "restart", UNIT),
}


def measure_outages(title: str, count: int) -> Table:
    table, rng = Table(title, list(PATHS)), random.Random(1)
    say(f"{title}: {count} of them")
    with ExitStack() as stack:
        setups = [stack.enter_context(path(BYPASSD, ECHO)) for path in PATHS.values()]
        clients = [stack.enter_context(outage_client(setup)) for setup in setups]
        rounds, pid = [], await_worker()
        for _ in range(count):
            time.sleep(rng.uniform(0, 0.2))
            OUTAGES[title](pid)
            pid = await_worker(other_than=pid)
            rounds.append([report() for report in clients])
        # Only the server behind the published port is in a container.
        server_log = setups[-1].server.run("cat", LOG)
    for column, reports in zip(PATHS, zip(*rounds, strict=True), strict=True):
        table.add(COUNT, column, count)
        table.add(BROKEN, column, sum(report.broken for report in reports))
        table.add("New connections made", column, sum(report.made for report in reports))
        table.add("New connections lost", column, sum(report.lost for report in reports))
        table.add(MOST_LOST, column, max(report.lost for report in reports))
        table.add(PAUSE, column, 1000 * max(report.pause for report in reports))
    table.add("`accept` returned 0", table.columns[-1], server_log.count("accept returned 0"))
    return table


def outages(settings: Settings) -> list[Table]:
    return [measure_outages(title, settings.scaled(100)) for title in OUTAGES]
