"""Throughput and latency of each network along one path, measured turn and turn about."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from results import Settings, Table, turns
from rig import (
    BYPASS,
    FAR_IP,
    HOST,
    HOST_IP,
    LOAD,
    STOCK,
    Failure,
    Network,
    Place,
    container,
    far,
    far_server,
    say,
    user,
)

# Each set of servers takes three ports: the echo server's, and an iperf3 for each direction.
PORTS = itertools.count(7400, 3)


def servers(port: int) -> str:
    return f"for port in {port + 1} {port + 2}; do iperf3 --server --daemon -J -p $port; done; exec {LOAD} serve {port}"


@dataclass(frozen=True)
class Client:
    """A place to run loads from, and where it finds the servers."""

    place: Place
    ip: str
    port: int

    def load(self, verb: str, *arguments: object, timeout: float = 120) -> float:
        return float(self.place.run(LOAD, verb, self.ip, self.port, *arguments, timeout=timeout))

    def iperf(self, seconds: float, *options: str, reverse: bool = False) -> Any:
        whole = max(1, round(seconds))
        aim = ["-c", self.ip, "-p", self.port + 1 + reverse, *["--reverse"] * reverse]
        report = json.loads(self.place.run("timeout", whole + 15, "iperf3", "-J", "-t", whole, *aim, *options))
        if "error" in report:
            raise Failure(f"iperf3: {report['error']}")
        return report

    def gigabits(self, seconds: float, reverse: bool = False) -> float:
        report = self.iperf(seconds, "--interval=0.1", reverse=reverse)
        moved = [interval["sum"]["bytes"] for interval in report["intervals"]]
        if moved.count(0) > len(moved) / 2:
            raise Failure("iperf3 stalled for most of its time")
        return float(report["end"]["sum_received"]["bits_per_second"]) / 1e9


Figures = dict[str, Callable[[Client, float], float]]
TCP: Figures = {
    "upload, Gbit/s": Client.gigabits,
    "download, Gbit/s": lambda client, seconds: client.gigabits(seconds, reverse=True),
    "round trips/s": lambda client, seconds: client.load("rr", seconds),
    "connections/s, 1 client": lambda client, seconds: client.load("crr", seconds, 1),
    "connections/s, 4 clients": lambda client, seconds: client.load("crr", seconds, 4),
}
FILES: Figures = {"file operations/s": lambda client, seconds: float(client.place.run(LOAD, "files", seconds))}
UDP: Figures = {
    "round trips/s": lambda client, seconds: client.load("udp", seconds, 1),
    "datagrams/s, 32 under way": lambda client, seconds: client.load("udp", seconds, 32),
}


@contextmanager
def outbound(network: Network) -> Iterator[Client]:
    port = next(PORTS)
    with far_server(servers(port), port), container(network) as box:
        yield Client(box, FAR_IP, port)


@contextmanager
def published(network: Network) -> Iterator[Client]:
    port = next(PORTS)
    with container(network, servers(port), range(port, port + 3)):
        far.run(LOAD, "ready", HOST_IP, port)
        yield Client(far, HOST_IP, port)


@contextmanager
def loopback(network: Network) -> Iterator[Client]:
    with published(network) as client:
        yield Client(user, "127.0.0.1", client.port)


def attempt(measure: Callable[[Client, float], float], client: Client, seconds: float) -> float | None:
    try:
        return measure(client, seconds) or None
    except Failure as error:
        say(str(error))
        return None


@dataclass(frozen=True)
class Race:
    """The first of `networks` is the baseline."""

    title: str
    path: Callable[[Network], AbstractContextManager[Client]]
    networks: tuple[Network, ...]
    figures: Figures

    def __call__(self, settings: Settings) -> list[Table]:
        table = Table(self.title, [network.name for network in self.networks], self.networks[0].name)
        with ExitStack() as stack:
            clients = [(network.name, stack.enter_context(self.path(network))) for network in self.networks]
            for number in range(settings.rounds):
                say(f"{self.title}: round {number + 1} of {settings.rounds}")
                for figure, measure in self.figures.items():
                    for name, client in turns(clients, number):
                        table.add(figure, name, attempt(measure, client, settings.seconds))
        return [table]


RACES = {
    "out": Race("Container to another machine", outbound, (HOST, BYPASS, STOCK), TCP | FILES),
    "in": Race("Another machine to a published port", published, (HOST, BYPASS, STOCK), TCP),
    "self": Race("The host itself to a published port", loopback, (STOCK, BYPASS), TCP),
    "udp": Race("Another machine to a published UDP port", published, (STOCK, BYPASS), UDP),
}
