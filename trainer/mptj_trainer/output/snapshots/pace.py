"""How soon the next snapshot may begin, from what the last ones cost. It has no clock."""

import math
from collections import deque
from statistics import median_low

BUDGET = 0.015
"""The share of training time that snapshots may take."""
_DUTY = 0.5
"""The share of the time for which one may be under way, and so use the network and host memory."""


class Pace:
    def __init__(self) -> None:
        self._costs: deque[float] = deque(maxlen=5)
        self._first: tuple[int, float] | None = None
        self._began = self._ready_at = -math.inf
        self._seconds, self._step_seconds = 0.0, math.inf

    def begin(self, now: float) -> None:
        self._began = now

    def finish(self, cost_seconds: float | None, seconds: float) -> None:
        """Record a snapshot's cost and duration. The cost is None if it had one-time waits."""
        if cost_seconds is not None:
            self._costs.append(cost_seconds)
        usual_cost, self._seconds = median_low(self._costs or [0]), seconds
        self._ready_at = self._began + max(usual_cost / BUDGET, seconds / _DUTY)

    def steps_to_wait(self, step: int, now: float, *, busy: bool) -> int:
        """0 if one may begin now. Otherwise, after how many steps it is worth asking again."""
        self._first = first = self._first or (step, now)
        if step > first[0]:
            self._step_seconds = (now - first[1]) / (step - first[0])
        ready_at = self._ready_at
        if busy and math.isfinite(self._began):
            ready_at = self._began + (now - self._began) / _DUTY
        if now >= ready_at:
            return int(busy)
        return max(math.floor((ready_at - now) / self._step_seconds), 1)

    @property
    def steps_under_way(self) -> int:
        """How many whole steps the last snapshot outlasted."""
        return math.floor(self._seconds / self._step_seconds)
