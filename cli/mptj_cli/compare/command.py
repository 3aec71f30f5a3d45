"""The results, the settings that differ, and the plot."""

import statistics
import string
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from mptj_api.errors import BadInputError
from mptj_api.protocol.bounds import tidy_message
from mptj_cli.compare.curves import Curve, Curves
from mptj_cli.compare.runs import ComparedRun, read_run
from mptj_cli.watch.words import amount, loss
from mptj_trainer.output.sinks.settings import Setting

_MARKS = string.ascii_uppercase + string.ascii_lowercase + string.digits
_COLORS = ("cyan", "yellow", "magenta", "green", "red", "blue")
_PLACES = ("output.uri", "data.cacheUri")
"""They say where a run is, and nothing of how it trained."""
_HEADINGS = {"workers": "workers at start"}
"""A job's record is of its first round, and the job may have been resized since."""
_DATA_RULES = "data rules version"
_OF_EVALUATION = (
    *("data.eval", "data.sequenceLength", "data.chatTemplate", "data.format", "data.textField"),
    *("data.promptField", "data.responseField", "data.verdictField", "data.ignoreFields"),
    *("data.maxEvalRows", "data.packing", _DATA_RULES),
    *("model.uri", "model.preset", "model.tokenizer", "model.addTokens"),
)
_LONGEST_VALUE = 200
_NONE, _UNKNOWN = "-", "?"
_Cells = dict[str, list[str]]
"""For each heading, what to show of each run."""


def compare(uris: Sequence[str], claims: Mapping[str, Path], metric: str, console: Console) -> None:
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(partial(read_run, claims=claims), dict.fromkeys(uris)))
    logged = {name: None for run in runs for step in run.steps for name in step.numbers}
    if metric not in logged and metric != "loss":
        has = tidy_message(", ".join(logged)) or "nothing yet"
        raise BadInputError(f"--metric {metric}: no run has logged it. They have {has}.")
    curves = [
        Curve(mark, color, run.curve(metric))
        for run, mark, color in zip(runs, cycle(_MARKS), cycle(_COLORS))
    ]
    marks = [Text(curve.mark, f"bold {curve.color}") for curve in curves]
    for mark, run in zip(marks, runs, strict=True):
        console.print(Text.assemble(mark, "  ", tidy_message(run.uri)), soft_wrap=True)
    differences = _differences(runs)
    for cells in filter(None, (differences, _results(runs, list(logged)))):
        console.print()
        console.print(_table(cells, marks, console.width))
    if remarks := _remarks(runs, differences):
        console.print()
        console.print(Text("\n".join(map(tidy_message, remarks))), soft_wrap=True)
    if metric in logged:
        console.print()
        console.print(Curves(metric, curves))


def _differences(runs: list[ComparedRun]) -> _Cells:
    cells = {}
    for path in {path: None for run in runs for path in run.settings if path not in _PLACES}:
        if len({run.settings.get(path) for run in runs if run.knows(path)}) > 1:
            cells[_HEADINGS.get(path, path)] = [
                _setting(run.settings.get(path)) if run.knows(path) else _UNKNOWN for run in runs
            ]
    if len({run.data_rules for run in runs}) > 1:
        cells[_DATA_RULES] = [str(run.data_rules) for run in runs]
    if not all(run.knows("training.learningRate") for run in runs):
        rates = [max((x for _, x in run.curve("learning_rate")), default=None) for run in runs]
        if len(set(rates)) > 1:
            cells["highest logged rate"] = [_setting(rate) for rate in rates]
    return cells


def _setting(value: Setting | None) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    text = _NONE if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _results(runs: list[ComparedRun], logged: list[str]) -> _Cells:
    by_name = [name for name in logged if name.startswith("eval_losses/")]
    found = [_result(run, by_name) for run in runs]
    cells = {heading: [each[heading] or _NONE for each in found] for heading in found[0]}
    return {heading: shown for heading, shown in cells.items() if set(shown) != {_NONE}}


def _result(run: ComparedRun, by_name: list[str]) -> dict[str, str | None]:
    def last(metric: str) -> str | None:
        for logged in reversed(run.steps):
            if metric in logged.numbers or metric in logged.nulls:
                return loss(logged.numbers.get(metric))
        return None

    best, tokens = _best(run), run.curve("tokens")
    speeds = [speed for _, speed in run.curve("tokens_per_second") if speed]
    return {
        "State": "finished" if run.finished else "unfinished",
        "Step": f"{run.steps[-1].step:,}" if run.steps else None,
        "Loss": last("loss"),
        "Eval loss": last("eval_loss"),
        **{f"Eval {name.partition('/')[2]}": last(name) for name in by_name},
        "Best eval": best and loss(best[1]),
        "At step": best and f"{best[0]:,}",
        "Tokens": amount(tokens[-1][1]) if tokens else None,
        "Tokens/s": amount(statistics.median(speeds)) if speeds else None,
    }


def _best(run: ComparedRun) -> tuple[int, float] | None:
    return min(run.curve("eval_loss"), key=lambda point: point[1], default=None)


def _remarks(runs: list[ComparedRun], differences: _Cells) -> list[str]:
    remarks = [
        f"{run.uri} is from an earlier release, which recorded only some settings."
        for run in runs
        if not run.recorded
    ]
    if len(runs) > 1 and not differences:
        remarks.append("No recorded setting differs.")
    bests = sorted((best[1], best[0], run.uri) for run in runs if (best := _best(run)))
    if len(bests) > 1:
        lowest, step, uri = bests[0]
        remarks.append(f"The lowest evaluation loss is {loss(lowest)}, at step {step:,} of {uri}")
        held_out = any("data.evalFraction" in run.settings for run in runs)
        shaping = (*_OF_EVALUATION, "data.train") if held_out else _OF_EVALUATION
        reweighed = {
            p for p in differences if p.endswith(".weight") and _NONE not in differences[p]
        }
        if unlike := [p for p in differences if p.startswith(shaping) and p not in reweighed]:
            remarks.append(f"These runs may not be evaluated alike: they differ in {unlike[0]}.")
    return remarks


def _table(cells: _Cells, marks: list[Text], width: int) -> Table:
    """A row for each run, unless only a column for each would fit."""
    headings = [Text(tidy_message(heading), "bold") for heading in cells]
    rows = [[Text(), *marks]] + [
        [heading, *(Text(tidy_message(cell)) for cell in shown)]
        for heading, shown in zip(headings, cells.values(), strict=True)
    ]
    turned = [list(column) for column in zip(*rows, strict=True)]
    table = Table.grid(padding=(0, 2))
    chosen = turned if _width(turned) <= max(width, _width(rows)) else rows
    for index in range(len(chosen[0])):
        table.add_column(justify="right" if index else "left", overflow="fold")
    for row in chosen:
        table.add_row(*row)
    return table


def _width(rows: list[list[Text]]) -> int:
    return sum(max(cell.cell_len for cell in column) + 2 for column in zip(*rows, strict=True)) - 2
