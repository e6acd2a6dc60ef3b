"""Puts measured figures into the manual's tables and chart. What the runs did not measure stays as it is."""

import sys
from collections.abc import Collection
from pathlib import Path

from chart import chart
from conclusions import BEHIND, NONE, PAPER, all_grids, or_none
from goals import GOALS, without_repeated_figures
from hosts import CHECKOUT, say
from markdown import Grid, grids_in, replace_grids
from results import Table

DOCS = CHECKOUT / "docs"
# A table goes to the page that has one with the same first cell. The chart shows the first page's.
PAGES = "performance.md", "benchmark-results.md"
CHART = "performance.svg"


def merge_rows(old: Grid, fresh: Grid, measured: Collection[str]) -> Grid:
    """For a table with rows from several parts, named in their first cell: replaces only the measured parts' rows."""
    replaced = {NONE, *measured, *(row[0] for row in fresh[1:])}
    rows = [row for row in old[1:] if row[0] not in replaced] + [row for row in fresh[1:] if row[0] != NONE]
    order = [row[0] for row in old[1:] + rows]
    return or_none([fresh[0], *sorted(rows, key=lambda row: order.index(row[0]))])


def check_complete(old: Grid, fresh: Grid) -> None:
    """A run with fewer workloads or contenders, or at another scale, must not take figures out of the manual."""
    missing = [f'row "{row[0]}"' for row in old[1:] if all(row[0] != each[0] for each in fresh)]
    missing += [f'column "{column}"' for column in old[0] if column not in fresh[0]]
    if missing:
        sys.exit(
            f'Error: the manual is unchanged, since the runs lack the {missing[0]} of its table "{old[0][0]}". '
            "Measure that too, or delete it from the page"
        )


def update(tables: dict[str, Table], docs: Path = DOCS) -> None:
    fresh = {grid[0][0]: grid for grid in all_grids(tables)}
    if GOALS in fresh:
        fresh[GOALS] = without_repeated_figures(fresh[GOALS])

    def updated(old: Grid) -> Grid:
        name = old[0][0]
        if name not in fresh:
            return old
        if name in (GOALS, PAPER, BEHIND):
            return merge_rows(old, fresh[name], tables)
        check_complete(old, fresh[name])
        return fresh[name]

    pages = {name: replace_grids((docs / name).read_text(), updated) for name in PAGES}
    for name, text in {**pages, CHART: chart(grids_in(pages[PAGES[0]]))}.items():
        if text and text != (docs / name).read_text():
            (docs / name).write_text(text)
            say(f"Updated {docs / name}")
