"""bypassd's performance goals, and whether the measured figures meet them."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import cluster
import inspection
import outages
import policy
import scale
import start
import workloads as loads
from contenders import BYPASSD, DIRECT, HOST, PAIR, PASTA, SOCKMAP, STOCK
from markdown import Grid, failed
from paths import ENCRYPTED, WIREGUARD
from results import Summary, Table, number, ratio
from speed import ACROSS, DATAGRAMS, ENCRYPTION, IN, LOCAL, OUT
from usage import DESCRIPTORS, IDLE_CPU, MEMORY

GOALS = "Goals"
TESTS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}
HOST_SPEED = loads.UPLOAD, loads.DOWNLOAD, loads.ROUND_TRIPS
SAME_SPEED = 0.95
# Resident memory moves by a few pages either way with no growth at all.
NO_GROWTH = 1.05
# The least that a table shows as more than none.
NO_CPU = 0.01


@dataclass(frozen=True)
class Goal:
    title: str
    figure: str
    column: str
    # With one, the goal is for the ratio to it.
    baseline: str | None
    test: str
    bound: float

    def line(self, tables: dict[str, Table]) -> list[str]:
        table = tables.get(self.title, Table(self.title, []))
        samples = table.samples(self.figure, self.column)
        figure, verdict = failed(samples), "**missed**" if None in samples else "not measured"
        if summary := Summary.of(table.ratios(self.figure, self.column, self.baseline) if self.baseline else samples):
            figure, verdict = summary.text(ratio if self.baseline else number), self.verdict(summary)
        which = " / ".join(filter(None, [self.column, self.baseline]))
        return [self.title, f"{self.figure}: {which}", f"{self.test} {self.bound:,}", figure, verdict]

    def verdict(self, summary: Summary) -> str:
        if TESTS[self.test](summary.median, self.bound):
            return "met"
        return "**missed**" + (
            ", within the spread" if abs(summary.median - self.bound) < (summary.spread or 0) else ""
        )


def speed_goals() -> Iterator[Goal]:
    like_the_host = dict.fromkeys([*HOST_SPEED, loads.REDIS, loads.KEEP_ALIVE], SAME_SPEED)

    def rates(one: float, four: float) -> dict[str, float]:
        return {loads.ONE_CLIENT: one, loads.FOUR_CLIENTS: four}

    for comparison, column, baseline, bounds in [
        (OUT, BYPASSD, HOST, {**like_the_host, loads.FILES: SAME_SPEED, **rates(0.65, 0.5), loads.NO_KEEP_ALIVE: 0.55}),
        (IN, BYPASSD, HOST, {**like_the_host, **rates(0.55, 0.65)}),
        (IN, DIRECT, HOST, rates(0.9, 0.9)),
        (LOCAL, BYPASSD, STOCK, rates(0.85, 0.65)),
        (LOCAL, PAIR, STOCK, dict(zip(HOST_SPEED, (1.25, 1.25, 1.2), strict=True))),
        (LOCAL, SOCKMAP, STOCK, dict(zip(HOST_SPEED, (1.8, 1.8, 1.5), strict=True))),
        (policy.SPEED, policy.POLICY, HOST, dict.fromkeys([loads.CURL, loads.ROUND_TRIPS], SAME_SPEED)),
        (policy.SPEED, policy.POLICY, BYPASSD, rates(0.9, 0.9)),
        (inspection.SPEED, inspection.INSPECT, inspection.MITMPROXY, {loads.CURL: 5.0, inspection.HANDSHAKES: 5.0}),
        (
            ENCRYPTION,
            ENCRYPTED,
            WIREGUARD,
            {loads.UPLOAD: 2.0, loads.DOWNLOAD: 2.0, **dict.fromkeys(loads.DATAGRAM_LOADS, 1.0)},
        ),
        (DATAGRAMS, BYPASSD, PASTA, dict.fromkeys(loads.DATAGRAM_LOADS, 1.0)),
        (ACROSS, BYPASSD, HOST, {**dict.fromkeys(HOST_SPEED, SAME_SPEED), loads.ROUND_TRIPS: 0.9, **rates(0.38, 0.38)}),
    ]:
        for figure, bound in bounds.items():
            yield Goal(comparison.title, figure, column.name, baseline.name, "≥", bound)


def cluster_goals() -> Iterator[Goal]:
    for figure in cluster.NEW_PORT, cluster.NEW_CONTAINER:
        yield Goal(cluster.DELAY, figure, cluster.ELSEWHERE, None, "≤", 200)
    for figure in loads.ONE_CLIENT, loads.FOUR_CLIENTS:
        yield Goal(cluster.CATALOG, figure, "10,000", cluster.NO_ENTRIES, "≥", SAME_SPEED)


def scale_goals() -> Iterator[Goal]:
    for path in scale.PATHS:
        held, churned = scale.HELD.format(path), scale.CHURNED.format(path)
        yield Goal(held, scale.WORKING, "10,000", None, "≥", 10_000)
        yield from (Goal(held, figure, "10,000", "1,000", "≤", 10) for figure in (scale.TIME_TO_OPEN, MEMORY))
        yield Goal(held, scale.OVER_HOST, "10,000", "1,000", "≤", 1)
        yield from (Goal(churned, figure, "1,000,000", "100,000", "≤", NO_GROWTH) for figure in (MEMORY, DESCRIPTORS))
    yield Goal(scale.CONTAINERS, scale.WORKING, "100", None, "≥", 100)
    yield Goal(scale.CONTAINERS, scale.TIME_TO_START.format(BYPASSD.name), "100", "10", "≤", 10)
    yield Goal(scale.CONTAINERS, scale.OVER_STOCK, "100", "10", "≤", 1)
    yield Goal(scale.CONTAINERS, scale.CPU_TO_START, "100", "10", "≤", 10)
    yield Goal(scale.CONTAINERS, MEMORY, "100", "10", "≤", 10)
    yield Goal(scale.CONTAINERS, scale.MEMORY_FOR_EACH, "100", None, "<", 1)
    yield Goal(scale.CONTAINERS, IDLE_CPU, "100", None, "<", NO_CPU)
    yield Goal(scale.NO_CONTAINERS, MEMORY, "before", None, "<", 15)
    yield Goal(scale.NO_CONTAINERS, IDLE_CPU, "before", None, "<", NO_CPU)
    yield Goal(policy.SIZE, policy.GROWTH, f"{policy.RULES:,} rules", None, "<", 32)
    yield Goal(inspection.USAGE, inspection.MEMORY_FOR_EACH, "5,000 connections", None, "<", 64)
    for figure in start.PORTS:
        yield Goal(start.START, figure, BYPASSD.name, STOCK.name, "≤", 1.15)
        yield Goal(start.ADDED, figure, "by installing", None, "≤", 10)


def outage_goals() -> Iterator[Goal]:
    for title, lost in (outages.KILLS, 1), (outages.RESTARTS, 0):
        for path in scale.PATHS:
            yield Goal(title, outages.BROKEN, path, None, "≤", 0)
            yield Goal(title, outages.MOST_LOST, path, None, "≤", lost)
            yield Goal(title, outages.PAUSE, path, None, "<", 1000)


def goals(tables: dict[str, Table]) -> Grid:
    """Only the goals of the parts that ran."""
    every = [*speed_goals(), *cluster_goals(), *scale_goals(), *outage_goals()]
    lines = [goal.line(tables) for goal in every if goal.title in tables]
    return [[GOALS, "Figure", "Goal", "Measured", "Verdict"], *lines]


def without_repeated_figures(grid: Grid) -> Grid:
    """For the manual, whose other tables have each measured figure already, except the ratios to a second baseline."""
    lines = [[*grid[0][:3], grid[0][4]]]
    for title, figure, bound, measured, verdict in grid[1:]:
        lines.append([title, figure, bound, f"{verdict}: {measured}" if title == LOCAL.title and measured else verdict])
    return lines
