"""A line plot in Braille dots that fills the room it is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from plotille import Canvas  # type: ignore[import-untyped]
from rich.align import Align
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from mptj_cli.watch.words import amount

_BLANK = "\N{BRAILLE PATTERN BLANK}"


@dataclass(frozen=True)
class Plot:
    points: Sequence[tuple[int, float]]
    """(step, value), by rising step."""
    color: str
    from_zero: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = max((options.height or 0) - 1, 2)
        if not self.points:
            yield Align.center(Text("no steps yet", "dim"), vertical="middle", height=rows)
            return
        values = [value for _, value in self.points]
        low, high = 0 if self.from_zero else min(values), max(values)
        labels = {rows - 1: amount(low), 0: amount(high)}
        margin = max(5, *map(len, labels.values()))
        columns = max(options.max_width - margin - 2, 2)
        for row, dots in enumerate(self._dots(columns, rows, low, high)):
            axis = f"{labels.get(row, ''):>{margin}} {'┤' if row in labels else '│'}"
            yield Text.assemble((axis, "dim"), (dots, self.color), no_wrap=True)
        first, last = f"step {self.points[0][0]:,}", f"{self.points[-1][0]:,}"
        steps = first + last.rjust(columns - len(first)) if len(self.points) > 1 else first
        yield Text(" " * (margin + 2) + steps, "dim", no_wrap=True)

    def _dots(self, columns: int, rows: int, low: float, high: float) -> list[str]:
        width, height = 2 * columns, 4 * rows
        first, last = self.points[0][0], self.points[-1][0]
        by_column: dict[int, list[float]] = {}
        for step, value in self.points:
            x = round((step - first) / (last - first or 1) * (width - 1))
            share = (value - low) / (high - low) if high > low else 0.5
            by_column.setdefault(x, []).append(share * (height - 1))
        # Both extremes of each column are kept: a spike must not be averaged away.
        path = [(x, y) for x, ys in by_column.items() for y in (ys[0], min(ys), max(ys), ys[-1])]
        canvas = Canvas(columns, rows, xmax=width, ymax=height)
        for start, end in pairwise(path):
            canvas.line(*start, *end)
        picture: str = canvas.plot("\n")
        return picture.replace(_BLANK, " ").split("\n")
