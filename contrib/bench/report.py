"""Makes one set of tables and one chart from several runs. Where two have the same cell, the later counts."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from chart import chart
from contenders import BYPASS4NETNS, BYPASSD, OURS, ROOTFUL, ROOTLESS_PEERS, SLIRP4NETNS, STOCK
from goals import goals
from markdown import Grid, empty_tables, failed, grids, ratio_cell, refresh, render, value_cell
from results import Summary, Table, ratio
from rig import say
from speed import IN, OUT
from workloads import MARIADB, REDIS, UPLOAD, less_is_better

FORMAT = 1


def merged(tables: Iterable[Table]) -> dict[str, Table]:
    by_title: dict[str, Table] = {}
    for table in tables:
        by_title.setdefault(table.title, Table(table.title, [], race=table.race)).merge(table)
    return by_title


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


def beside_the_paper(tables: dict[str, Table]) -> Grid:
    """The figures that the bypass4netns paper leads with."""
    contenders = [contender.name for contender in (BYPASSD, BYPASS4NETNS, ROOTFUL, STOCK, SLIRP4NETNS)]
    grid = [["The paper's figures, measured here", *contenders]]
    if (out := tables.get(OUT.title)) and UPLOAD in out.rows:
        grid.append([UPLOAD, *(value_cell(out, UPLOAD, each) for each in contenders)])
    for race, way in (OUT, "outbound"), (IN, "published"):
        for figure in REDIS, MARIADB:
            if (table := tables.get(race.title)) and figure in table.rows:
                cells = [
                    failed(table.samples(figure, c)) or ratio_cell(table, figure, c, SLIRP4NETNS.name)
                    for c in contenders
                ]
                grid.append([f"{figure.split(',')[0]}, {way}, as a ratio to slirp4netns", *cells[:-1], "1"])
    return grid


def conclusions(tables: dict[str, Table]) -> list[Grid]:
    races = [table for table in tables.values() if table.race]
    behind = [["Behind the best rootless peer", "Figure", "Network", "Peer", "Our speed / the peer's"]]
    broken = [["Stalls and failures", "Figure", "Network", "What happened last"]]
    behind += [line for table in races for line in losses(table)]
    broken += [line for table in races for line in failures(table)]
    derived = beside_the_paper(tables), goals(tables)
    of_races = [grid if len(grid) > 1 else [*grid, ["none", *[""] * (len(grid[0]) - 1)]] for grid in (broken, behind)]
    return [grid for grid in (*derived, *of_races * bool(races)) if len(grid) > 1]


def all_grids(tables: dict[str, Table]) -> list[Grid]:
    return [*(grid for table in tables.values() for grid in grids(table)), *conclusions(tables)]


def write(tables: dict[str, Table], page: Path, picture: Path) -> None:
    page.write_text("\n".join(map(render, all_grids(tables))))
    say(f"The tables are in {page}")
    draw(tables, picture)


def draw(tables: dict[str, Table], picture: Path) -> None:
    if drawn := chart(list(tables.values())):
        picture.write_text(drawn)
        say(f"The chart is in {picture}")


def read(path: Path) -> list[Table]:
    try:
        run = json.loads(path.read_text())
        if run["format"] == FORMAT:
            return [Table.from_json(table) for table in run["tables"]]
    except OSError as error:
        sys.exit(f"Error: cannot read {path}: {error.strerror}")
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    sys.exit(f"Error: {path} is not the JSON that this version of `make bench` writes; run that again")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="where to write the chart")
    parser.add_argument("--update", type=Path, metavar="PAGE", help="replace the tables of the same name in this page")
    given = parser.parse_args()
    tables = merged(table for path in given.runs for table in read(path))
    print("\n".join(map(render, all_grids(tables))))
    try:
        if given.update:
            given.update.write_text(page := refresh(given.update.read_text(), all_grids(tables)))
            for name in empty_tables(page):
                say(f'No run has figures for the table "{name}"')
        if given.chart:
            draw(tables, given.chart)
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
