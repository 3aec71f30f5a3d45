"""Numerics by layer, and the layers that give up FP8."""

from contextlib import AbstractContextManager, nullcontext

from mptj_api.layers import LayerFigures
from mptj_trainer.output.checkpoints.checkpoint import RunState


class LayerWatch:
    """All ranks make the same calls at the same steps."""

    def __init__(self) -> None:
        self.figures: LayerFigures | None = None
        """Of the last step that `after_step` was called for."""

    def measuring(self) -> AbstractContextManager[None]:
        """Around all passes of a step. It forgets what was measured before."""
        return nullcontext()

    def after_step(self, state: RunState, scale: float) -> RunState:
        """Once `state` counts the measured step, whose loss scale was `scale`."""
        return state
