"""What many connections and many containers cost, at a tenth of the load and at all of it."""

import shlex
import subprocess
import time
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial

from contenders import BYPASSD, HOST, STOCK, Contender, publish_options
from hosts import FAR_IP, LOAD, A, Failure, far, say, user
from paths import ECHO, PORTS, outbound, published
from results import Settings, Table
from shell import far_shell
from usage import IDLE_CPU, Daemon
from workloads import ClientServer, serve

PATHS = {"outbound": outbound, "to a published port": published}
FIRST_CONTAINER_PORT = 10_000
HELD, CHURNED = "Open connections, {}", "After so many connections, {}"
CONTAINERS, NO_CONTAINERS = "Containers, each with a published port", "No containers"
TIME_TO_OPEN, WORKING = "Time to open, ms", "Still working"
ON_THE_HOST, OVER_HOST = "Time to open on the host's network, ms", "Time to open, bypassd / host"
TIME_TO_START, OVER_STOCK = "Time to start them on {}, s", "Time to start them, bypassd / stock"
MEMORY_FOR_EACH, CPU_TO_START = "The daemon's memory for each, MiB", "The daemon's CPU time for the starts, ms"


def growth_table(title: str, full: int) -> Table:
    return Table(title, [f"{full // 10:,}", f"{full:,}"], [f"{full // 10:,}"])


def hold(setup: ClientServer, count: int, meanwhile: Callable[[], None] = lambda: None) -> tuple[float, float]:
    """Opens `count` connections. Returns the milliseconds that took, and how many still work after `meanwhile`."""
    command = setup.client.command(LOAD, "hold", setup.ip, setup.first_port, count)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        seconds = process.stdout.readline() if process.stdout else ""
        if not seconds:
            raise Failure(f"could not open {count:,} connections")
        meanwhile()
        return float(seconds) * 1000, float(process.communicate()[0] or 0)


def connections(settings: Settings) -> list[Table]:
    full = settings.scaled(10_000)
    tables = []
    for name, path in PATHS.items():
        table = growth_table(HELD.format(name), full)
        for number in range(settings.rounds):
            say(f"{table.title}: round {number + 1} of {settings.rounds}")
            daemon = Daemon()
            # The kernel itself slows down as connections add up, and the host's network shows by how much.
            with path(BYPASSD, ECHO) as setup, path(HOST, ECHO) as on_host:
                setup.wait_for("echo")
                on_host.wait_for("echo")
                for count, column in zip((full // 10, full), table.columns, strict=True):
                    host_took, _ = hold(on_host, count)
                    took, working = hold(setup, count, partial(daemon.record, table, column))
                    for figure, value in (TIME_TO_OPEN, took), (ON_THE_HOST, host_took), (OVER_HOST, took / host_took):
                        table.add(figure, column, value)
                    table.add(WORKING, column, working)
        tables.append(table)
    return tables


def churn(settings: Settings) -> list[Table]:
    full = settings.scaled(1_000_000)
    tables = []
    for name, path in PATHS.items():
        table = growth_table(CHURNED.format(name), full)
        daemon = Daemon()
        with path(BYPASSD, ECHO) as setup:
            setup.wait_for("echo")
            for column, more in zip(table.columns, (full // 10, full - full // 10), strict=True):
                say(f"{table.title}: up to {column}")
                table.add("Connections/s, four clients", column, setup.load("churn", more, 4, timeout=3600))
                daemon.record(table, column)
        tables.append(table)
    return tables


def start_containers(contender: Contender, full: int) -> Generator[tuple[range, float], None, None]:
    """Starts a tenth of the containers, then the rest. After each step, yields their ports and the seconds so far.

    Each makes one outbound connection, and then serves a published port.
    """
    far_port, running, seconds = next(PORTS)[0], 0, 0.0
    script = f"{LOAD} ready {FAR_IP} {far_port} && exec {LOAD} serve $0"

    def command(port: int) -> str:
        options = "--detach", *publish_options(range(port, port + 1))
        return shlex.join([*contender.untuned().podman_run(*options), "sh", "-c", script, str(port)])

    with far_shell() as far_server:
        serve(far_server, far_port, ECHO)
        try:
            for count in full // 10, full:
                say(f"Starting containers on {contender.name}, up to {count}")
                ports = range(FIRST_CONTAINER_PORT, FIRST_CONTAINER_PORT + count)
                commands, start = "\n".join(map(command, ports[running:])), time.monotonic()
                user.sh(commands, timeout=3600)
                running, seconds = count, seconds + time.monotonic() - start
                yield ports, seconds
        finally:
            say("Removing the containers")
            user.run("podman", "rm", "--all", "--force", "--time=0", timeout=3600)


def containers(settings: Settings) -> list[Table]:
    full = settings.scaled(100)
    table, idle = growth_table(CONTAINERS, full), Table(NO_CONTAINERS, ["before", "after"])
    # Podman itself slows down as containers add up, and stock shows by how much.
    stock = {len(ports): seconds for ports, seconds in start_containers(STOCK, full)}
    daemon = Daemon()
    daemon.record(idle, "before")
    idle.add(IDLE_CPU, "before", daemon.idle_cpu(settings))
    empty, cpu, since = daemon.memory(), 0.0, daemon.cpu()
    with closing(start_containers(BYPASSD, full)) as steps:
        for ports, seconds in steps:
            count, column = len(ports), f"{len(ports):,}"
            cpu += daemon.cpu() - since
            table.add(TIME_TO_START.format(STOCK.name), column, stock[count])
            table.add(TIME_TO_START.format(BYPASSD.name), column, seconds)
            table.add(OVER_STOCK, column, seconds / stock[count])
            table.add(CPU_TO_START, column, cpu)
            answers = far.sh("\n".join(f"{LOAD} ready {A.ip} {port} && echo ok || true" for port in ports), 3600)
            table.add(WORKING, column, answers.count("ok"))
            daemon.record(table, column)
            table.add(MEMORY_FOR_EACH, column, (daemon.memory() - empty) / count)
            table.add(IDLE_CPU, column, daemon.idle_cpu(settings))
            since = daemon.cpu()
    idle.add(IDLE_CPU, "after", daemon.idle_cpu(settings))
    daemon.record(idle, "after")
    return [table, idle]
