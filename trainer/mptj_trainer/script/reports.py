"""From a script's calls of `mptj.report` to progress. Pure: the caller tells the time."""

import math
from typing import Annotated

from pydantic import BaseModel, Field

from mptj_api.protocol.figures import Progress
from mptj_api.wire import finite

_EVERY_SECONDS = 1.0
_Count = Annotated[int, Field(ge=0, lt=2**31)]


class Figures(BaseModel):
    step: _Count
    loss: float | None = None
    tokens: int | None = Field(default=None, ge=0, lt=2**48)
    loss_scale: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    total_steps: _Count | None = None


class Reports:
    def __init__(self, kept_seconds: float) -> None:
        """`kept_seconds` are those of the job's earlier rounds."""
        self.latest = Figures(step=0)
        self._progress = Progress(step=0, total_steps=0, kept_seconds=kept_seconds, of_script=True)
        self._stepped_at: float | None = None
        self._steps = self._tokens = 0
        self._seconds = 0.0
        self._told_at, self._has_news = -math.inf, False

    def add(self, figures: Figures, now: float) -> None:
        """Steps that were not reported, those of earlier rounds too, count as like this one."""
        steps = max(figures.step - self.latest.step, 0)
        self.latest = self.latest.model_copy(update=figures.model_dump(exclude_none=True))
        tokens, seconds = steps * (self.latest.tokens or 0), 0.0
        if steps and self._stepped_at is not None:
            seconds = now - self._stepped_at
            self._steps, self._tokens = self._steps + steps, self._tokens + tokens
            self._seconds += seconds
        self._stepped_at = now if steps else self._stepped_at
        before = self._progress
        self._has_news = True
        self._progress = before.but(
            step=self.latest.step,
            total_steps=self.latest.total_steps or 0,
            loss=finite(self.latest.loss),
            loss_scale=self.latest.loss_scale or 1,
            tokens=min(before.tokens + tokens, 2**63 - 1),
            kept_seconds=before.kept_seconds + seconds,
        )

    def take(self, now: float, *, last: bool = False) -> Progress | None:
        """What is new, if it is time to tell."""
        if not self._has_news or not (last or now - self._told_at >= _EVERY_SECONDS):
            return None
        if self._seconds:
            self._progress = self._progress.but(
                step_seconds=self._seconds / self._steps,
                tokens_per_second=min(self._tokens / self._seconds, 1e15),
            )
        self._steps, self._tokens, self._seconds = 0, 0, 0.0
        self._told_at, self._has_news = now, False
        return self._progress
