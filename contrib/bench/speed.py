"""Compares the contenders' speed on each path. They take turns at each load, so that noise hits all alike."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import paths
from contenders import (
    BYPASS4NETNS,
    BYPASSD,
    DIRECT,
    FLOOR,
    HOST,
    LOGGED,
    PAIR,
    PASTA,
    RELAY,
    ROOTFUL,
    SLIRP4NETNS,
    SOCKMAP,
    STOCK,
    UNCAPPED_STOCK,
    Contender,
)
from hosts import Failure, say, user
from results import Settings, Table, rotated
from workloads import CONNECTIONS, FILE_WORK, SERVICES, STREAMS, TCP, UDP, ClientServer, Workload

# A load that has failed this often in a row counts as failed in the remaining rounds too, since each stall takes long.
MAX_FAILURES = 2


@dataclass
class Participant:
    """A running contender. Its failures are recorded, and do not stop the comparison."""

    name: str
    setup: ClientServer | None = None
    # Why each service cannot be reached.
    unreachable: dict[str, str] = field(default_factory=dict)
    failures: dict[str, list[str]] = field(default_factory=dict)

    def check(self, services: Sequence[str]) -> None:
        for service in services:
            try:
                if self.setup:
                    self.setup.wait_for(service)
            except Failure as error:
                self.unreachable[service] = f"the server did not answer ({error})"

    def check_way(self, way: str) -> None:
        """Fails the contender unless a connection shows this `way`: a silent fallback would be measured in its name."""
        if not self.setup or "echo" in self.unreachable:
            return
        self.setup.client.send(
            f"exec 9<>/dev/tcp/{self.setup.ip}/{self.setup.port('echo')}; printf x >&9; read -n1 <&9", 30
        )
        taken = user.sh("bypassctl --json connections | jq -r '.. | .way? // empty'").split()
        self.setup.client.send("exec 9<&-", 30)
        if way not in taken:
            reason = f"a connection's `way` was `{', '.join(taken) or 'bridge'}`, not `{way}`"
            say(f"{self.name}: {reason}")
            self.unreachable = dict.fromkeys(SERVICES, reason)

    def measure(self, workload: Workload, seconds: float) -> list[float]:
        failures = self.failures.setdefault(workload.figures[0], [])
        if not self.setup or workload.service in self.unreachable:
            raise Failure(self.unreachable[workload.service])
        if len(failures) >= MAX_FAILURES:
            raise Failure(failures[-1])
        try:
            if not all(samples := workload.measure(self.setup, seconds)):
                raise Failure("stalled: nothing was done")
        except (Failure, ValueError) as error:
            say(f"{self.name}, {workload.figures[0]}: {error}")
            failures.append(str(error))
            raise Failure(error) from None
        failures.clear()
        return samples


@dataclass(frozen=True)
class Comparison:
    title: str
    path: paths.Path
    contenders: Sequence[Contender]
    workloads: Sequence[Workload]
    # How many of the first contenders the others are compared with.
    baselines: int = 1
    # For each of our contenders, the `way` that `bypassctl connections` must show.
    ways: Mapping[str, str] = field(default_factory=dict)
    # False if a contender is not a real network, which the chart must leave out.
    charted: bool = True
    # Seconds between two loads, where one leaves the machine slower for a while.
    pause: float = 0

    def chosen(self, settings: Settings) -> "Comparison":
        """The baselines always run, since a ratio is never taken between runs."""
        baselines, rest = self.contenders[: self.baselines], self.contenders[self.baselines :]
        rest = [each for each in rest if not settings.contenders or each.name in settings.contenders]
        workloads = [each for each in self.workloads if not settings.workloads or each.name in settings.workloads]
        return replace(self, contenders=[*baselines, *rest], workloads=workloads)

    def start(self, stack: ExitStack) -> list[Participant]:
        services = list(dict.fromkeys(["echo", *(workload.service for workload in self.workloads)]))
        participants = [Participant(contender.name) for contender in self.contenders]
        say(f"{self.title}: starting {', '.join(participant.name for participant in participants)}")
        for participant, contender in zip(participants, self.contenders, strict=True):
            try:
                participant.setup = stack.enter_context(self.path(contender, services))
            except Failure as error:
                say(f"{participant.name}: {error}")
                participant.unreachable = dict.fromkeys(services, f"did not start ({error})")
        for participant in participants:
            participant.check(services)
            if way := self.ways.get(participant.name):
                participant.check_way(way)
        return participants

    def run(self, settings: Settings) -> Table:
        names = [contender.name for contender in self.contenders]
        table = Table(self.title, names, names[: self.baselines], race=True, charted=self.charted)
        with ExitStack() as stack:
            participants = self.start(stack)
            for number in range(settings.rounds):
                say(f"{self.title}: round {number + 1} of {settings.rounds}")
                for workload in (each for each in self.workloads if number % each.every == 0):
                    for participant in rotated(participants, number):
                        time.sleep(self.pause)
                        try:
                            samples = participant.measure(workload, settings.seconds)
                        except Failure as error:
                            table.add_failure(workload.figures, participant.name, str(error))
                            continue
                        for figure, sample in zip(workload.figures, samples, strict=True):
                            table.add(figure, participant.name, sample)
        return table

    def __call__(self, settings: Settings) -> list[Table]:
        comparison = self.chosen(settings)
        return [comparison.run(settings)] if comparison.workloads else []


ALL_CONTENDERS = HOST, BYPASSD, ROOTFUL, STOCK, PASTA, SLIRP4NETNS, BYPASS4NETNS
# pasta and slirp4netns give a container no neighbours.
LOCAL_CONTENDERS = HOST, UNCAPPED_STOCK, BYPASSD, PAIR, SOCKMAP, ROOTFUL, BYPASS4NETNS

OUT = Comparison(
    "Container to another machine", paths.outbound, ALL_CONTENDERS, [*TCP, FILE_WORK], ways={"bypassd": "host"}
)
IN = Comparison(
    "Another machine to a published port",
    paths.published,
    (HOST, BYPASSD, DIRECT, *ALL_CONTENDERS[2:]),
    TCP,
    ways={"bypassd": "host", "direct": "host"},
)
LOCAL = Comparison(
    "Container to container",
    paths.neighbours,
    LOCAL_CONTENDERS,
    TCP,
    baselines=2,
    ways={"pair": "pair", "sockmap": "sockmap"},
)
ACROSS = Comparison(
    "Container to container on another host",
    paths.across,
    (HOST, paths.MESH, paths.PUBLISHED, paths.VXLAN),
    TCP,
    ways={"bypassd": "remote"},
)
ENCRYPTION = Comparison(
    "Encrypted, to a container on another host",
    paths.across,
    (paths.WIREGUARD, paths.ENCRYPTED),
    [*STREAMS, *CONNECTIONS, *UDP[1:]],
    charted=False,
)
SELF = Comparison(
    "The host itself to a published port",
    paths.loopback,
    (STOCK, RELAY, BYPASSD),
    [*STREAMS, *CONNECTIONS],
    ways={"bypassd": "host"},
)
DATAGRAMS = Comparison("Another machine to a published UDP port", paths.published, (PASTA, BYPASSD, STOCK), UDP)
MINIMAL = Comparison(
    "The least that a switch costs", paths.outbound, (HOST, FLOOR, BYPASSD), CONNECTIONS, ways=OUT.ways, charted=False
)
# The daemon goes on hearing of closed sockets for 2 s after the last logged one.
LOG = Comparison(
    "The cost of log=all", paths.outbound, (BYPASSD, LOGGED), [STREAMS[0], *CONNECTIONS], charted=False, pause=2.5
)
COMPARISONS = {
    "out": OUT,
    "in": IN,
    "local": LOCAL,
    "across": ACROSS,
    "encrypted": ENCRYPTION,
    "self": SELF,
    "udp": DATAGRAMS,
    "floor": MINIMAL,
    "log": LOG,
}
