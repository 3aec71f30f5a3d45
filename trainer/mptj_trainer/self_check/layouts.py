"""When the real model is checked: before the first step at each layout, and not at a recovery."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mptj_api.protocol.figures import Setup
from mptj_trainer.output.checkpoints.checkpoint import RunState
from mptj_trainer.self_check.real_model import KERNELS, SelfCheck
from mptj_trainer.step.buckets import Buckets
from mptj_trainer.step.feed import Feed
from mptj_trainer.step.first_passes import FirstPasses


@dataclass(frozen=True)
class LayoutCheck:
    check: SelfCheck
    setup: Setup
    feed: Feed
    buckets: Buckets
    first_passes: FirstPasses
    rows_of: Callable[[int], NDArray[np.int64]]
    is_exempt: bool
    """A run that an earlier release began is never checked."""

    def checked(self, state: RunState) -> RunState:
        """Run the check if it is due, and only then return a state that records this layout."""
        has_steps_left = state.step < self.setup.total_steps
        if self.is_exempt or not has_steps_left or state.checked_layout == self._layout:
            return state
        batch = self.feed.first_pass(self.rows_of(state.step + 1), self.buckets)
        self.check.run(batch, self.feed.objective, self.setup)
        self.first_passes.forget()
        return state.but(checked_layout=self._layout)

    @property
    def _layout(self) -> str:
        """All that a round may choose anew, and that could change a loss."""
        sharded = self.check.sharded
        ranks, kernels = sharded.mesh.layout, filter(KERNELS.__contains__, self.setup.optimisations)
        widths = {"context": ranks.context, "expert": ranks.expert}
        wide = (f"{axis}={width}" for axis, width in widths.items() if width > 1)
        tiled = ["tiled"] if self.setup.tiled_mlps else []
        return " ".join([f"{ranks.replicas}x{ranks.shards}", sharded.mode, *kernels, *wide, *tiled])
