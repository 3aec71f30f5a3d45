"""What the benchmarks share: a result beside its peer, the table of results, and the machine."""

import os
import platform
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

COLUMNS = ("What", "Ours", "Beside", "Theirs", "Ratio", "Target", "Result")


@dataclass(frozen=True)
class Target:
    """Bounds on the ratio of our figure to the peer's or, with `of_ours`, on our figure itself."""

    at_least: float | None = None
    at_most: float | None = None
    of_ours: bool = False

    def met_by(self, value: float) -> bool:
        high_enough = self.at_least is None or value >= self.at_least
        return high_enough and (self.at_most is None or value <= self.at_most)

    def describe(self, unit: str) -> str:
        suffix = f" {unit}" if self.of_ours else "x"
        bounds = (("at least", self.at_least), ("at most", self.at_most))
        return ", ".join(
            f"{word} {bound:,g}{suffix}" for word, bound in bounds if bound is not None
        )


@dataclass(frozen=True)
class Result:
    """Our figure and the peer's, in the same unit. Without a target it is only shown."""

    what: str
    ours: float
    beside: str
    theirs: float
    unit: str
    target: Target | None = None
    margin: float | None = None
    """Half the width of the ratio's 95% confidence interval."""

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs if self.theirs else float("inf")

    def cells(self) -> tuple[str, ...]:
        target, verdict = "", ""
        if self.target is not None:
            met = self.target.met_by(self.ours if self.target.of_ours else self.ratio)
            target, verdict = self.target.describe(self.unit), "met" if met else "missed"
        ours, theirs = (f"{figure(value)} {self.unit}" for value in (self.ours, self.theirs))
        ratio = f"{self.ratio:.3f}x" if self.theirs else ""
        if self.margin is not None:
            ratio += f" ± {self.margin:.3f}"
        return self.what, ours, self.beside, theirs, ratio, target, verdict


@dataclass(frozen=True)
class Failure:
    """A row that could not be measured."""

    what: str
    reason: str

    def cells(self) -> tuple[str, ...]:
        return self.what, "", "", "", "", "", f"failed: {self.reason}"


Row = Result | Failure


def measure_all(benchmarks: Mapping[str, Callable[[], Iterable[Row]]]) -> list[Row]:
    """Run each benchmark. One that raises keeps the rows it has yielded, and adds a failure."""
    rows: list[Row] = []
    for name, benchmark in benchmarks.items():
        began = time.monotonic()
        try:
            for row in benchmark():
                rows.append(row)
        except Exception as error:
            traceback.print_exc()
            rows.append(Failure(name, f"{type(error).__name__}: {error}"))
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
    return rows


def publish(rows: Sequence[Row], hardware: str) -> int:
    """Print the table, and return the exit status: 1 if a row failed. A miss is no failure."""
    print(f"{table(rows)}\n\nMeasured on {hardware}.", flush=True)
    return int(any(isinstance(row, Failure) for row in rows))


def publish_within(
    seconds: float, benchmarks: Mapping[str, Callable[[], Iterable[Row]]], hardware: str
) -> int:
    """Measure and publish. If a row is stuck when time is up, publish the others and exit."""
    rows: dict[str, list[Row]] = {name: [Failure(name, "not done in time")] for name in benchmarks}

    def report() -> int:
        return publish([row for group in rows.values() for row in group], hardware)

    watchdog = threading.Timer(seconds, lambda: os._exit(report()))
    watchdog.start()
    try:
        for name, benchmark in benchmarks.items():
            rows[name] = measure_all({name: benchmark})
    finally:
        watchdog.cancel()
    return report()


def table(rows: Iterable[Row]) -> str:
    lines = [COLUMNS, ("---",) * len(COLUMNS), *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def machine(*packages: str) -> str:
    """The processor, memory and system, and the versions of those `packages` that are installed."""
    memory_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    parts = [
        f"{_processor()} with {os.cpu_count()} cores and {memory_gib:.0f} GiB",
        platform.system(),
        f"Python {platform.python_version()}",
    ]
    for name in packages:
        parts += [f"{name} {found.version}" for found in metadata.distributions(name=name)][:1]
    return ", ".join(parts)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")
