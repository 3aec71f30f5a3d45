"""Reading a history, which its lead may still be adding to. Needs no torch."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from mptj_api.wire import by_path
from mptj_trainer.output.sinks.history_files import FILE, is_own_part, part_names, whole_lines
from mptj_trainer.stores.folders import Folder

_OF_TRAINING = ("loss", "grad_norm", "learning_rate", "tokens_per_second", "mfu")
"""In a line that only evaluates, such as step 0's, these are placeholders."""


@dataclass(frozen=True)
class LoggedStep:
    step: int
    time: float | None
    """The first release recorded none."""
    numbers: dict[str, float]
    """The finite ones, under names such as `loss` and `eval_losses/web`."""
    nulls: frozenset[str] = frozenset()
    """The names of those that were not finite, or not measured."""


def _parse(line: bytes) -> LoggedStep | None:
    try:
        fields: Any = json.loads(line)
        step = int(fields.pop("step"))
        is_trained = fields.get("loss") is not None or fields.get("tokens_per_second")
        named = {
            path.replace(".", "/", 1): value
            for path, value in by_path(fields).items()
            if path != "version" and (is_trained or path not in _OF_TRAINING)
        }
        numbers = {
            k: x for k, x in named.items() if isinstance(x, int | float) and math.isfinite(x)
        }
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        return None  # Torn by a crash.
    nulls = frozenset(name for name, value in named.items() if value is None)
    return LoggedStep(step, numbers.pop("time", None), numbers, nulls)


class HistoryReader:
    """Gives each step once, in order. It knows nothing of a rewind, so it serves one round."""

    def __init__(self, output: Folder, first_step: int = 0) -> None:
        self._output, self._next_step = output, first_step
        self._name, self._offset = FILE, 0
        self._is_own = cache(partial(is_own_part, output))

    def read(self) -> list[LoggedStep]:
        """The steps that have come since the last call."""
        steps = []
        for logged in map(_parse, self._lines()):
            if logged and logged.step >= self._next_step:
                steps.append(logged)
                self._next_step = logged.step + 1
        return steps

    def _lines(self) -> Iterator[bytes]:
        try:
            # Listed first: every file but the last is then known to be complete.
            names = [FILE, *filter(self._is_own, part_names(self._output))]
            for name in names[names.index(self._name) if self._name in names else 0 :]:
                yield from self._rest_of(name)
        except FileNotFoundError:
            if self._name != FILE:  # The parts have just been joined.
                yield from self._rest_of(FILE)

    def _rest_of(self, name: str) -> Iterator[bytes]:
        if name != self._name:
            self._name, self._offset = name, 0
        for line in whole_lines(self._output, name, self._offset):
            self._offset += len(line)
            yield line
