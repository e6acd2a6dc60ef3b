"""The tables that are derived from the measured ones: goals, failures, losses, and the bypass4netns paper's figures."""

from collections.abc import Iterator

from contenders import BYPASS4NETNS, BYPASSD, OURS, ROOTFUL, ROOTLESS_PEERS, SLIRP4NETNS, STOCK
from goals import goals
from markdown import Grid, failed, grids, ratio_cell, value_cell
from results import Summary, Table, ratio
from speed import IN, OUT
from workloads import MARIADB, REDIS, UPLOAD, less_is_better

PAPER, BEHIND, FAILURES = "The paper's figures, measured here", "Behind the best rootless peer", "Stalls and failures"
NONE = "none"


def lead_over_best_peer(table: Table, figure: str, ours: str) -> tuple[str, Summary] | None:
    """A peer that failed in some rounds still counts, with the rounds that it finished."""
    leads = {}
    for peer in ROOTLESS_PEERS:
        pair = (peer, ours) if less_is_better(figure) else (ours, peer)
        if summary := Summary.of([each for each in table.ratios(figure, *pair) if each is not None]):
            leads[peer] = summary
    return min(leads.items(), key=lambda lead: lead[1].median, default=None)


def losses(table: Table) -> Iterator[list[str]]:
    for figure in table.rows:
        for ours in OURS:
            if lead := lead_over_best_peer(table, figure, ours):
                peer, summary = lead
                if round(summary.median + (summary.spread or 0), 2) < 1:
                    yield [table.title, figure, ours, peer, summary.text(ratio)]


def failures(table: Table) -> Iterator[list[str]]:
    figures: dict[tuple[str, str], list[str]] = {}
    for figure, reasons in table.failures.items():
        for column, reason in reasons.items():
            if None in table.samples(figure, column):
                figures.setdefault((column, reason), []).append(figure)
    for (column, reason), hit in figures.items():
        yield [table.title, "all" if len(hit) == len(table.rows) else "; ".join(hit), column, reason]


def paper_figures(tables: dict[str, Table]) -> Grid:
    """The figures that the bypass4netns paper leads with."""
    contenders = [contender.name for contender in (BYPASSD, BYPASS4NETNS, ROOTFUL, STOCK, SLIRP4NETNS)]
    grid = [[PAPER, *contenders]]
    if (out := tables.get(OUT.title)) and UPLOAD in out.rows:
        grid.append([UPLOAD, *(value_cell(out, UPLOAD, each) for each in contenders)])
    for comparison, direction in (OUT, "outbound"), (IN, "published"):
        for figure in REDIS, MARIADB:
            if (table := tables.get(comparison.title)) and figure in table.rows:
                cells = [
                    failed(table.samples(figure, c)) or ratio_cell(table, figure, c, SLIRP4NETNS.name)
                    for c in contenders
                ]
                grid.append([f"{figure.split(',')[0]}, {direction}, as a ratio to slirp4netns", *cells[:-1], "1"])
    return grid


def or_none(grid: Grid) -> Grid:
    """Gives a grid without rows one that says so."""
    return grid if len(grid) > 1 else [*grid, [NONE, *[""] * (len(grid[0]) - 1)]]


def conclusions(tables: dict[str, Table]) -> list[Grid]:
    comparisons = [table for table in tables.values() if table.race]
    behind = [[BEHIND, "Figure", "Network", "Peer", "Our speed / the peer's"]]
    broken = [[FAILURES, "Figure", "Network", "What happened last"]]
    behind += [line for table in comparisons for line in losses(table)]
    broken += [line for table in comparisons for line in failures(table)]
    derived = paper_figures(tables), goals(tables)
    listed = [or_none(broken), or_none(behind)] if comparisons else []
    return [grid for grid in (*derived, *listed) if len(grid) > 1]


def all_grids(tables: dict[str, Table]) -> list[Grid]:
    return [*(grid for table in tables.values() for grid in grids(table)), *conclusions(tables)]
