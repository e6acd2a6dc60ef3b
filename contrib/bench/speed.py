"""The comparison: each contender's speed along one path, measured turn and turn about."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import paths
from contenders import (
    BYPASS4NETNS,
    BYPASSD,
    FLOOR,
    HOST,
    PAIR,
    PASTA,
    ROOTFUL,
    SLIRP4NETNS,
    SOCKMAP,
    STOCK,
    UNCAPPED_STOCK,
    Contender,
)
from results import Settings, Table, turns
from rig import Failure, say, user
from workloads import CONNECTIONS, FILE_WORK, SERVICES, STREAMS, TCP, UDP, Lane, Workload

# A load that has failed this often in a row counts as failed in the remaining rounds too, since each stall takes long.
CHANCES = 2


@dataclass
class Runner:
    """A contender in a race. Whatever fails in it is reported, and the race goes on."""

    name: str
    lane: Lane | None = None
    # Why each service cannot be reached.
    unreachable: dict[str, str] = field(default_factory=dict)
    failures: dict[str, list[str]] = field(default_factory=dict)

    def check(self, services: Sequence[str]) -> None:
        for service in services:
            try:
                if self.lane:
                    self.lane.wait_for(service)
            except Failure as error:
                self.unreachable[service] = f"the server did not answer ({error})"

    def check_way(self, way: str) -> None:
        """bypassd falls back where it must, and the slower way's figures must not stand under the faster one's name."""
        if not self.lane or "echo" in self.unreachable:
            return
        self.lane.client.send(
            f"exec 9<>/dev/tcp/{self.lane.ip}/{self.lane.port('echo')}; printf x >&9; read -n1 <&9", 30
        )
        taken = user.sh("bypassctl --json connections | jq -r '.. | .way? // empty'").split()
        self.lane.client.send("exec 9<&-", 30)
        if way not in taken:
            reason = f"a connection took the way `{', '.join(taken) or 'bridge'}`, not `{way}`"
            say(f"{self.name}: {reason}")
            self.unreachable = dict.fromkeys(SERVICES, reason)

    def measure(self, workload: Workload, seconds: float) -> list[float]:
        failures = self.failures.setdefault(workload.figures[0], [])
        if not self.lane or workload.service in self.unreachable:
            raise Failure(self.unreachable[workload.service])
        if len(failures) >= CHANCES:
            raise Failure(failures[-1])
        try:
            if not all(samples := workload.measure(self.lane, seconds)):
                raise Failure("stalled: nothing was done")
        except (Failure, ValueError) as error:
            say(f"{self.name}, {workload.figures[0]}: {error}")
            failures.append(str(error))
            raise Failure(error) from None
        failures.clear()
        return samples


@dataclass(frozen=True)
class Race:
    title: str
    path: paths.Path
    contenders: Sequence[Contender]
    workloads: Sequence[Workload]
    # How many of the first contenders the others are compared with.
    baselines: int = 1
    # For each of our contenders, the way that `bypassctl connections` must show.
    ways: Mapping[str, str] = field(default_factory=dict)
    # False for a race with a contender that is no network, and so has no place in the chart.
    charted: bool = True

    def chosen(self, settings: Settings) -> "Race":
        """The baselines always run, since a ratio is never taken between runs."""
        baselines, rest = self.contenders[: self.baselines], self.contenders[self.baselines :]
        rest = [each for each in rest if not settings.contenders or each.name in settings.contenders]
        workloads = [each for each in self.workloads if not settings.workloads or each.name in settings.workloads]
        return replace(self, contenders=[*baselines, *rest], workloads=workloads)

    def line_up(self, stack: ExitStack) -> list[Runner]:
        services = list(dict.fromkeys(["echo", *(workload.service for workload in self.workloads)]))
        runners = [Runner(contender.name) for contender in self.contenders]
        say(f"{self.title}: starting {', '.join(runner.name for runner in runners)}")
        for runner, contender in zip(runners, self.contenders, strict=True):
            try:
                runner.lane = stack.enter_context(self.path(contender, services))
            except Failure as error:
                say(f"{runner.name}: {error}")
                runner.unreachable = dict.fromkeys(services, f"did not start ({error})")
        for runner in runners:
            runner.check(services)
            if way := self.ways.get(runner.name):
                runner.check_way(way)
        return runners

    def run(self, settings: Settings) -> Table:
        names = [contender.name for contender in self.contenders]
        table = Table(self.title, names, names[: self.baselines], race=True, charted=self.charted)
        with ExitStack() as stack:
            runners = self.line_up(stack)
            for number in range(settings.rounds):
                say(f"{self.title}: round {number + 1} of {settings.rounds}")
                for workload in (each for each in self.workloads if number % each.every == 0):
                    for runner in turns(runners, number):
                        try:
                            samples = runner.measure(workload, settings.seconds)
                        except Failure as error:
                            table.add_failure(workload.figures, runner.name, str(error))
                            continue
                        for figure, sample in zip(workload.figures, samples, strict=True):
                            table.add(figure, runner.name, sample)
        return table

    def __call__(self, settings: Settings) -> list[Table]:
        race = self.chosen(settings)
        return [race.run(settings)] if race.workloads else []


EVERYONE = HOST, BYPASSD, ROOTFUL, STOCK, PASTA, SLIRP4NETNS, BYPASS4NETNS
# pasta and slirp4netns give a container no neighbours.
NEIGHBOURS = HOST, UNCAPPED_STOCK, BYPASSD, PAIR, SOCKMAP, ROOTFUL, BYPASS4NETNS

OUT = Race("Container to another machine", paths.outbound, EVERYONE, [*TCP, FILE_WORK], ways={"bypassd": "host"})
IN = Race("Another machine to a published port", paths.published, EVERYONE, TCP, ways={"bypassd": "host"})
LOCAL = Race(
    "Container to container",
    paths.neighbours,
    NEIGHBOURS,
    TCP,
    baselines=2,
    ways={"pair": "pair", "sockmap": "sockmap"},
)
ACROSS = Race(
    "Container to container on another host",
    paths.across,
    (HOST, paths.MESH, paths.VXLAN),
    TCP,
    ways={"bypassd": "remote"},
)
SELF = Race("The host itself to a published port", paths.loopback, (STOCK, BYPASSD), [*STREAMS, *CONNECTIONS])
DATAGRAMS = Race("Another machine to a published UDP port", paths.published, (STOCK, BYPASSD), UDP)
LEAST = Race(
    "The least that a switch costs", paths.outbound, (HOST, FLOOR, BYPASSD), CONNECTIONS, ways=OUT.ways, charted=False
)
RACES = {"out": OUT, "in": IN, "local": LOCAL, "across": ACROSS, "self": SELF, "udp": DATAGRAMS, "floor": LEAST}
