"""The comparison as one SVG picture: a band for each path, a column for each workload, a bar for each contender."""

from collections.abc import Iterator, Sequence
from html import escape

from contenders import OURS, ROOTLESS_PEERS
from markdown import Grid
from paths import PUBLISHED
from results import Summary, ratio
from workloads import DOWNLOAD, KEEP_ALIVE, ONE_CLIENT, REDIS, ROUND_TRIPS, UPLOAD

FIGURES = {
    UPLOAD: "Upload",
    DOWNLOAD: "Download",
    ROUND_TRIPS: "Round trips",
    REDIS: "Redis",
    KEEP_ALIVE: "nginx, keep-alive",
    ONE_CLIENT: "New connections",
}
LABELS = {
    "stock": "rootless bridge",
    "rootful": "rootful bridge",
    "vxlan": "rootful VXLAN",
    "direct": "bypassd, direct",
    "published": "bypassd, to a port",
    "pair": "bypassd, pair",
    "sockmap": "bypassd, sockmap",
}
BASELINE = "host"
MARGIN, NAMES, COLUMN, LINE = 16, 134, 120, 18
WIDTH = 2 * MARGIN + NAMES + COLUMN * len(FIGURES)
# The rest of a column holds the number.
LONGEST_BAR = COLUMN - 42
# The picture has a background of its own, since a page's theme need not be the one that the browser reports.
STYLE = """
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --track: #eff2f5;
  --ours: #0969da; --peer: #8c959f; --root: #d4a72c }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #e6edf3; --faint: #9198a1; --track: #212830;
    --ours: #4493f8; --peer: #6e7681; --root: #bb8009 }
}
text { font: 12px system-ui, sans-serif; fill: var(--faint) }
.title { font-size: 14px } .title, text.ours { font-weight: 600; fill: var(--ink) }
.paper { fill: var(--paper) } .track { fill: var(--track) } line { stroke: var(--ink) }
rect.ours { fill: var(--ours) } rect.peer { fill: var(--peer) } rect.root { fill: var(--root) }
"""
KINDS = {"ours": "bypassd", "peer": "other rootless networks", "root": "networks that need root"}


def kind(contender: str) -> str:
    return "ours" if contender in (*OURS, PUBLISHED.name) else "peer" if contender in ROOTLESS_PEERS else "root"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(words)}</text>'


def box(x: float, y: float, width: float, style: str) -> str:
    """A rectangle on the line of text at `y`."""
    return f'<rect x="{x:.0f}" y="{y - 10:.0f}" width="{width:.1f}" height="12" rx="2" class="{style}"/>'


def bar(x: float, y: float, summary: Summary, unit: float, style: str) -> Iterator[str]:
    spread = summary.spread or 0
    low, high = max(0, summary.median - spread) * unit, (summary.median + spread) * unit
    yield box(x, y, unit, "track")
    yield box(x, y, summary.median * unit, style)
    yield f'<line x1="{x + low:.1f}" x2="{x + high:.1f}" y1="{y - 4}" y2="{y - 4}"/>'
    yield text(x + max(high, unit) + 4, y, ratio(summary.median), style)


def band(grid: Grid, top: float) -> Iterator[str]:
    (title, _, *columns), *rows = grid
    contenders = [column.removesuffix(f" / {BASELINE}") for column in columns]
    written = {(row[0], each): cell for row in rows for each, cell in zip(contenders, row[2:], strict=True)}
    contenders.sort(key=lambda contender: list(KINDS).index(kind(contender)))
    cells = {(f, each): Summary.parse(written.get((f, each), "")) for f in FIGURES for each in contenders}
    unit = LONGEST_BAR / max([1.0, *(cell.median + (cell.spread or 0) for cell in cells.values() if cell)])
    lines = {contender: top + LINE * (index + 2) for index, contender in enumerate(contenders)}
    yield text(MARGIN, top, title, "title")
    for contender, y in lines.items():
        yield text(MARGIN, y, LABELS.get(contender, contender), kind(contender))
    for index, (figure, heading) in enumerate(FIGURES.items()):
        x = MARGIN + NAMES + COLUMN * index
        yield text(x, top + LINE, heading)
        for contender, y in lines.items():
            if summary := cells[figure, contender]:
                yield from bar(x, y, summary, unit, kind(contender))
            else:
                yield text(x, y, "failed" if written.get((figure, contender)) else "not measured")


def legend(y: float) -> Iterator[str]:
    x = MARGIN
    for style, words in {**KINDS, "track": "the host's network = 1"}.items():
        yield box(x, y, 12, style)
        yield text(x + 17, y, words)
        x += 40 + 6 * len(words)
    yield text(x, y, "Longer is faster. Lines show the spread.")


def chart(grids: Sequence[Grid]) -> str | None:
    """Draws the grids that compare with the host's network. None if there is no such grid."""
    shown = [grid for grid in grids if grid[0][1] == BASELINE and any(row[0] in FIGURES for row in grid)]
    if not shown:
        return None
    top = MARGIN + 10
    parts = list(legend(top))
    for grid in shown:
        top += 2 * LINE
        parts += band(grid, top)
        top += LINE * (len(grid[0]) - 1)
    size = f'width="{WIDTH}" height="{top + MARGIN}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {top + MARGIN}" role="img">',
            "<title>The speed of bypassd and its peers, as a ratio to the host's network</title>",
            f'<style>{STYLE}</style><rect {size} rx="6" class="paper"/>',
            *parts,
            "</svg>\n",
        ]
    )
