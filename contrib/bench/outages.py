"""What containers lose, and how long they wait, when the daemon is killed or restarted under load."""

import random
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from results import Settings, Table
from rig import BYPASS, HERE, Failure, say, testbed, user
from scale import PATHS
from speed import Client
from usage import UNIT, unit_property

COMMANDS = {"kills": ("kill", "--signal=KILL"), "orderly restarts": ("restart",)}


class Report(NamedTuple):
    broken: float
    made: float
    lost: float
    pause: float


@contextmanager
def witness(client: Client) -> Iterator[Callable[[], Report]]:
    """Gives a function that tells what the load has seen since its last call."""
    command = client.place.command("python3", "/share/witness.py", client.ip, client.port)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def report() -> Report:
            print(file=process.stdin, flush=True)
            if not (line := process.stdout.readline() if process.stdout else ""):
                raise Failure(f"the load on {client.ip} port {client.port} did not outlive the daemon")
            return Report(*map(float, line.split()))

        report()
        yield report


def replace_daemon(command: tuple[str, ...]) -> None:
    old, deadline = unit_property("MainPID"), time.monotonic() + 30
    user.run("systemctl", "--user", *command, UNIT)
    while unit_property("MainPID") in (old, "0"):
        if time.monotonic() > deadline:
            raise Failure("the daemon did not come back in 30 s")


def endure(name: str, count: int) -> Table:
    table, dice = Table(f"{count} {name} at random moments", list(PATHS)), random.Random(1)
    say(table.title)
    with ExitStack() as stack:
        clients = [stack.enter_context(path(BYPASS)) for path in PATHS.values()]
        witnesses = [stack.enter_context(witness(client)) for client in clients]
        rounds = []
        for _ in range(count):
            time.sleep(dice.uniform(0, 0.2))
            replace_daemon(COMMANDS[name])
            rounds.append([report() for report in witnesses])
        # Only the server behind the published port is in a container.
        said = user.sh("podman ps --quiet | xargs --max-args=1 podman logs 2>&1")
    for column, reports in zip(PATHS, zip(*rounds, strict=True), strict=True):
        table.add("established connections lost", column, sum(report.broken for report in reports))
        table.add("new connections made", column, sum(report.made for report in reports))
        table.add("new connections lost, mean for each", column, sum(report.lost for report in reports) / count)
        table.add("new connections lost, most for one", column, max(report.lost for report in reports))
        table.add("longest pause, ms", column, 1000 * max(report.pause for report in reports))
    table.add("`accept` returned 0", table.columns[-1], said.count("accept returned 0"))
    return table


def outages(settings: Settings) -> list[Table]:
    shutil.copy(HERE / "witness.py", testbed.run("share"))
    return [endure(name, settings.scaled(100)) for name in COMMANDS]
