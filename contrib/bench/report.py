"""Makes one set of tables and one chart from several runs. Where two have the same cell, the later counts."""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import manual
from chart import chart
from conclusions import all_grids
from hosts import say
from markdown import grids, render
from results import Table

FORMAT = 1


def merged(tables: Iterable[Table]) -> dict[str, Table]:
    by_title: dict[str, Table] = {}
    for table in tables:
        by_title.setdefault(table.title, Table(table.title, [], race=table.race)).merge(table)
    return by_title


def write(tables: dict[str, Table], page: Path, picture: Path) -> None:
    page.write_text("\n".join(map(render, all_grids(tables))))
    say(f"The tables are in {page}")
    draw(tables, picture)


def draw(tables: dict[str, Table], picture: Path) -> None:
    if drawn := chart([next(grids(table)) for table in tables.values() if table.race and table.charted]):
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
    parser.add_argument("--update", action="store_true", help="put the figures into the manual's tables and chart")
    given = parser.parse_args()
    tables = merged(table for path in given.runs for table in read(path))
    print("\n".join(map(render, all_grids(tables))))
    try:
        if given.update:
            manual.update(tables)
        if given.chart:
            draw(tables, given.chart)
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
