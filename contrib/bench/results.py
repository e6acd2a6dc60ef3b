"""Samples, and how they are summed up and shown."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import TypeVar

T = TypeVar("T")
# None stands for a round in which the load failed or stalled.
Samples = list[float | None]


@dataclass(frozen=True)
class Settings:
    rounds: int
    seconds: float
    scale: float

    def scaled(self, full: int) -> int:
        """A load whose tenth is still a whole number."""
        return 10 * max(1, round(full * self.scale / 10))


@dataclass(frozen=True)
class Summary:
    median: float
    # Half the distance between the quartiles.
    spread: float

    @classmethod
    def of(cls, samples: Samples) -> "Summary | None":
        values = [sample for sample in samples if sample is not None]
        if not values or len(values) < len(samples):
            return None
        low, _, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
        return cls(statistics.median(values), (high - low) / 2)


def turns(contestants: Sequence[T], round_number: int) -> list[T]:
    """Each round starts with another contestant, so that none always follows the same one."""
    first = round_number % len(contestants)
    return [*contestants[first:], *contestants[:first]]


def number(value: float) -> str:
    places = 0 if abs(value) >= 100 or value == round(value) else 1 if abs(value) >= 10 else 2
    return f"{value:,.{places}f}"


def cell(samples: Samples) -> str:
    if summary := Summary.of(samples):
        return number(summary.median) + (f" ±{number(summary.spread)}" if len(samples) > 1 else "")
    return f"failed {samples.count(None)} of {len(samples)}" if samples else ""


def layout(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "   ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip() for line in lines
    )


@dataclass
class Table:
    """Figures in rows, and what is compared in columns. Ratios are to the column `baseline`, round by round."""

    title: str
    columns: list[str]
    baseline: str | None = None
    rows: dict[str, dict[str, Samples]] = field(default_factory=dict)

    def add(self, figure: str, column: str, sample: float | None) -> None:
        self.rows.setdefault(figure, {name: [] for name in self.columns})[column].append(sample)

    def series(self, figure: str) -> Iterator[tuple[str, Samples]]:
        row = self.rows[figure]
        yield from row.items()
        for column in self.columns:
            if self.baseline and column != self.baseline:
                pairs = zip(row[column], row[self.baseline], strict=True)
                ratios = [ours / base if ours is not None and base else None for ours, base in pairs]
                yield f"{column} / {self.baseline}", ratios if all(ratios) else []

    def as_json(self) -> dict[str, object]:
        def described(samples: Samples) -> dict[str, object]:
            summary = Summary.of(samples)
            return {**(asdict(summary) if summary else {"median": None, "spread": None}), "samples": samples}

        rows = {figure: {name: described(samples) for name, samples in self.series(figure)} for figure in self.rows}
        return {"title": self.title, "rows": rows}

    def __str__(self) -> str:
        heading = [self.title, *(name for name, _ in self.series(next(iter(self.rows))))]
        lines = [[f"  {figure}", *(cell(samples) for _, samples in self.series(figure))] for figure in self.rows]
        return layout([heading, *lines])
