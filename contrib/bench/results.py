"""The benchmark's settings and samples, and the medians and ratios that are computed from them."""

import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
# None stands for a round in which the load failed or stalled.
Samples = list[float | None]


@dataclass(frozen=True)
class Settings:
    rounds: int
    seconds: float
    scale: float
    # The names to run. Empty means all.
    contenders: Sequence[str] = ()
    workloads: Sequence[str] = ()

    def scaled(self, full: int) -> int:
        """`full` times the scale, rounded to a multiple of 10 so that a tenth of it is a whole number."""
        return 10 * max(1, round(full * self.scale / 10))


@dataclass(frozen=True)
class Summary:
    median: float
    # Half the distance between the quartiles. One sample has none.
    spread: float | None

    @classmethod
    def of(cls, samples: Samples) -> "Summary | None":
        values = [sample for sample in samples if sample is not None]
        if not values or len(values) < len(samples):
            return None
        low, _, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
        return cls(statistics.median(values), (high - low) / 2 if len(values) > 1 else None)

    @classmethod
    def parse(cls, text: str) -> "Summary | None":
        """Reads back a ratio that `text` has written. None for any other cell."""
        found = re.fullmatch(r"(\d+\.\d+)(?: ±(\d+\.\d+))?", text)
        return cls(float(found[1]), float(found[2]) if found[2] else None) if found else None

    def text(self, show: Callable[[float], str]) -> str:
        return show(self.median) + ("" if self.spread is None else f" ±{show(self.spread)}")


def rotated(contenders: Sequence[T], round_number: int) -> list[T]:
    """Each round starts with another contender, so that none always follows the same one."""
    first = round_number % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def number(value: float) -> str:
    places = 0 if abs(value) >= 100 or value == round(value) else 1 if abs(value) >= 10 else 2
    return f"{value:,.{places}f}"


def ratio(value: float) -> str:
    return f"{value:.2f}"


def layout(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "   ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )


@dataclass
class Table:
    """Figures in rows, and what is compared in columns."""

    title: str
    columns: list[str]
    # The columns that the others are divided by.
    baselines: list[str] = field(default_factory=list)
    # Whether the columns are contenders. Saved runs have the field under this name.
    race: bool = False
    # Whether the chart may show it.
    charted: bool = True
    # For each figure, a row from each run that took it, the latest last.
    rows: dict[str, list[dict[str, Samples]]] = field(default_factory=dict)
    # By figure and column, why a sample is missing.
    failures: dict[str, dict[str, str]] = field(default_factory=dict)

    def add(self, figure: str, column: str, sample: float | None) -> None:
        self.rows.setdefault(figure, [{}])[-1].setdefault(column, []).append(sample)

    def add_failure(self, figures: Sequence[str], column: str, reason: str) -> None:
        for figure in figures:
            self.add(figure, column, None)
            self.failures.setdefault(figure, {})[column] = reason

    def row(self, figure: str, *columns: str) -> dict[str, Samples]:
        """The figure's samples from the latest run that has all these columns."""
        return next((row for row in reversed(self.rows.get(figure, [])) if row.keys() >= set(columns)), {})

    def samples(self, figure: str, column: str) -> Samples:
        return self.row(figure, column).get(column, [])

    def ratios(self, figure: str, column: str, baseline: str) -> Samples:
        """The ratio of `column` to `baseline` in each round. Both come from the same run."""
        row = self.row(figure, column, baseline)
        pairs = zip(row[column], row[baseline], strict=True) if row else ()
        return [above / below if above is not None and below else None for above, below in pairs]

    def merge(self, later: "Table") -> None:
        self.columns += [column for column in later.columns if column not in self.columns]
        self.baselines = later.baselines
        self.charted &= later.charted
        for figure, rows in later.rows.items():
            self.rows.setdefault(figure, []).extend(rows)
            self.failures.setdefault(figure, {}).update(later.failures.get(figure, {}))

    def as_json(self) -> dict[str, Any]:
        """The samples, and their summaries for other tools. `from_json` ignores the summaries."""

        def summaries(figure: str) -> dict[str, object]:
            series = {column: self.samples(figure, column) for column in self.columns}
            for base in self.baselines:
                series |= {f"{each} / {base}": self.ratios(figure, each, base) for each in self.columns if each != base}
            return {name: asdict(summary) for name, samples in series.items() if (summary := Summary.of(samples))}

        return {**asdict(self), "summaries": {figure: summaries(figure) for figure in self.rows}}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Table":
        return cls(**{name: value for name, value in saved.items() if name != "summaries"})
