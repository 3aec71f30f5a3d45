"""`output.keepBest`: which step has the lowest evaluation loss.

The history decides, and is rewound on a resume. So that no round resumes after the best step
without its checkpoint, no later step gets a snapshot until that checkpoint is committed.
"""

import math
from collections.abc import Collection, Mapping


class Best:
    """The best step so far, the same on all ranks. Of equal losses, the first counts."""

    def __init__(self, *, is_kept: bool) -> None:
        self.is_kept = is_kept
        """Without `keepBest`, no step is ever the best."""
        self.step: int | None = None
        self._loss = math.inf
        self._gone: tuple[float, int] | None = None
        """The lowest loss of a step whose weights no longer exist, and that step."""

    def recall(self, losses: Mapping[int, float | None], at_hand: Collection[int]) -> None:
        """Consider the history's losses, of those steps whose weights are still `at_hand`."""
        self._gone = min(
            ((loss, s) for s, loss in losses.items() if loss is not None and s not in at_hand),
            default=None,
        )
        for step, loss in losses.items():
            if step in at_hand:
                self.consider(step, loss)

    def consider(self, step: int, loss: float | None) -> None:
        if self.is_kept and loss is not None and loss < self._loss:
            self.step, self._loss = step, loss

    def warning(self) -> str | None:
        if self._gone is None or self._gone[0] >= self._loss:
            return None
        loss, step = self._gone
        return (
            f"Step {step} has the lowest evaluation loss so far, {loss:.4f}, and no checkpoint: "
            "output.keepBest was not set then, or checkpoints were damaged or deleted. The best "
            "of the other steps is kept."
        )
