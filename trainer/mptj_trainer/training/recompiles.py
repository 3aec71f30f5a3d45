"""Telling the agent of a pass that compiles in the middle of a round: it would seem a stall."""

from typing import Any

from torch import nn

from mptj_api.protocol import Activity
from mptj_trainer.ranks.channel import Channel


class Recompiles:
    def __init__(self, objective: nn.Module, channel: Channel) -> None:
        self._channel = channel
        self._stale: set[Activity] = set()
        self._compiling = False
        objective.register_forward_pre_hook(self._before_pass)

    def expect(self) -> None:
        """The blocks have changed. Training and evaluation each have graphs of their own."""
        self._stale = {Activity.TRAINING, Activity.EVALUATING}

    def _before_pass(self, objective: nn.Module, _: Any) -> None:
        activity = Activity.TRAINING if objective.training else Activity.EVALUATING
        was_compiling, self._compiling = self._compiling, activity in self._stale
        self._stale.discard(activity)
        if self._compiling or was_compiling:
            self._channel.begin(Activity.COMPILING if self._compiling else activity)
