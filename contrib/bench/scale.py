"""What many connections and many containers cost, at a tenth of the load and at all of it."""

import shlex
import subprocess
import time

from results import Settings, Table
from rig import BYPASS, FAR_IP, HOST_IP, LOAD, Failure, far, far_server, podman_run, say, user
from speed import PORTS, Client, outbound, published
from usage import Daemon

PATHS = {"outbound": outbound, "to a published port": published}
FIRST_CONTAINER_PORT = 10_000


def hold(client: Client, count: int, daemon: Daemon, table: Table) -> None:
    column = f"{count:,}"
    command = client.place.command(LOAD, "hold", client.ip, client.port, count)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        seconds = process.stdout.readline() if process.stdout else ""
        if not seconds:
            raise Failure(f"could not open {column} connections")
        table.add("time to open, ms", column, float(seconds) * 1000)
        daemon.record(table, column)
        table.add("still working", column, float(process.communicate()[0] or 0))


def connections(settings: Settings) -> list[Table]:
    full = settings.scaled(10_000)
    tables = []
    for name, path in PATHS.items():
        table = Table(f"Open connections, {name}", [f"{full // 10:,}", f"{full:,}"], f"{full // 10:,}")
        for number in range(settings.rounds):
            say(f"{table.title}: round {number + 1} of {settings.rounds}")
            daemon = Daemon()
            with path(BYPASS) as client:
                for count in full // 10, full:
                    hold(client, count, daemon, table)
        tables.append(table)
    return tables


def churn(settings: Settings) -> list[Table]:
    full = settings.scaled(1_000_000)
    tables = []
    for name, path in PATHS.items():
        table = Table(f"After so many connections, {name}", [f"{full // 10:,}", f"{full:,}"], f"{full // 10:,}")
        daemon = Daemon()
        with path(BYPASS) as client:
            for column, more in zip(table.columns, (full // 10, full - full // 10), strict=True):
                say(f"{table.title}: up to {column}")
                table.add("connections/s, 4 clients", column, client.load("churn", more, 4, timeout=3600))
                daemon.record(table, column)
        tables.append(table)
    return tables


def start_containers(ports: range, far_port: int) -> float:
    """Each makes one outbound connection, and then serves a published port. Gives the seconds that it took."""
    script = f"{LOAD} ready {FAR_IP} {far_port} && exec {LOAD} serve $0"
    commands = [[*podman_run(BYPASS, range(port, port + 1)), "sh", "-c", script, str(port)] for port in ports]
    start = time.monotonic()
    user.sh("\n".join(map(shlex.join, commands)), timeout=3600)
    return time.monotonic() - start


def containers(settings: Settings) -> list[Table]:
    full, far_port = settings.scaled(100), next(PORTS)
    rest = 10 * settings.seconds
    daemon = Daemon()
    idle = Table("No containers", ["before", "after"])
    table = Table("Containers with a published port", [str(full // 10), str(full)], str(full // 10))
    daemon.record(idle, "before")
    idle.add("daemon, idle CPU ms/s", "before", daemon.idle_cpu(rest))
    empty, running, seconds = daemon.memory(), 0, 0.0
    with far_server(f"exec {LOAD} serve {far_port}", far_port):
        for count in full // 10, full:
            say(f"Starting containers, up to {count}")
            column, ports = str(count), range(FIRST_CONTAINER_PORT, FIRST_CONTAINER_PORT + count)
            seconds += start_containers(ports[running:], far_port)
            running = count
            table.add("time to start, s", column, seconds)
            answers = far.sh("\n".join(f"{LOAD} ready {HOST_IP} {port} && echo ok || true" for port in ports), 3600)
            table.add("answering", column, answers.count("ok"))
            daemon.record(table, column)
            table.add("daemon, MiB more for each", column, (daemon.memory() - empty) / count)
            table.add("daemon, idle CPU ms/s", column, daemon.idle_cpu(rest))
    say("Removing the containers")
    user.run("podman", "rm", "--all", "--force", "--time=0", timeout=3600)
    idle.add("daemon, idle CPU ms/s", "after", daemon.idle_cpu(rest))
    daemon.record(idle, "after")
    return [table, idle]
