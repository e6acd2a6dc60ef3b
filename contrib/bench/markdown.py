"""Tables as Markdown, padded so that they also read well in a terminal."""

import re
from collections.abc import Callable, Iterator

from results import Samples, Summary, Table, number, ratio

# Lines of cells. The first line is the heading, and its first cell names the grid.
Grid = list[list[str]]
TABLE = re.compile(r"(^\|.*\n){2,}", re.MULTILINE)


def failed(samples: Samples) -> str:
    return f"failed {samples.count(None)} of {len(samples)}" if None in samples else ""


def value_cell(table: Table, figure: str, column: str) -> str:
    samples = table.samples(figure, column)
    summary = Summary.of(samples)
    return summary.text(number) if summary else failed(samples)


def ratio_cell(table: Table, figure: str, column: str, baseline: str) -> str:
    summary = Summary.of(table.ratios(figure, column, baseline))
    return summary.text(ratio) if summary else ""


def comparison_grid(table: Table, baseline: str, title: str) -> Grid:
    """The baseline's own figure, and everybody else as a ratio to it."""
    others = [column for column in table.columns if column != baseline]
    grid = [[title, baseline, *(f"{column} / {baseline}" for column in others)]]
    for figure in table.rows:
        cells = [failed(table.samples(figure, each)) or ratio_cell(table, figure, each, baseline) for each in others]
        grid.append([figure, value_cell(table, figure, baseline), *cells])
    return grid


def plain_grid(table: Table) -> Grid:
    pairs = [(column, base) for base in table.baselines for column in table.columns if column != base]
    grid = [[table.title, *table.columns, *(f"{column} / {base}" for column, base in pairs)]]
    for figure in table.rows:
        values = [value_cell(table, figure, column) for column in table.columns]
        grid.append([figure, *values, *(ratio_cell(table, figure, *pair) for pair in pairs)])
    return grid


def grids(table: Table) -> Iterator[Grid]:
    if not table.race:
        yield plain_grid(table)
        return
    for index, baseline in enumerate(table.baselines):
        yield comparison_grid(table, baseline, f"{table.title}, against {baseline}" if index else table.title)


def render(grid: Grid, padded: bool = True) -> str:
    grid = [[cell.replace("|", r"\|") for cell in line] for line in grid]
    widths = [max(map(len, column)) * padded for column in zip(*grid, strict=True)]
    heading, *body = (f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in grid)
    return "".join([heading, f"|{'|'.join('-' * max(3, width + 2) for width in widths)}|\n", *body])


def parse(table: str) -> Grid:
    """The reverse of `render`."""
    heading, _, *body = table.splitlines()
    cells = (re.split(r"(?<!\\)\|", line)[1:-1] for line in [heading, *body])
    return [[cell.strip().replace(r"\|", "|") for cell in line] for line in cells]


def grids_in(page: str) -> list[Grid]:
    return [parse(table[0]) for table in TABLE.finditer(page)]


def replace_grids(page: str, change: Callable[[Grid], Grid]) -> str:
    return TABLE.sub(lambda table: render(change(parse(table[0])), padded=False), page)
