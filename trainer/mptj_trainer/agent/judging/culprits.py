"""Which optimisations may have caused a round to fail."""

import re

from mptj_api.protocol.down import Assignment, Optimisation, Roster
from mptj_api.protocol.figures import Setup
from mptj_api.protocol.up import Activity, Ending
from mptj_api.reasons import Reason
from mptj_trainer.ranks.channel import LAUNCHER, RankEvent
from mptj_trainer.ranks.cuda_errors import kind_of

# FlexAttention is tried before compiling, since leaving that out turns off both.
_ORDER_OF_TRIAL = (
    Optimisation.CUDNN_ATTENTION,
    Optimisation.FLEX_ATTENTION,
    Optimisation.FP8_ALL_GATHER,
    Optimisation.COMPILE,
    Optimisation.EXPANDABLE_SEGMENTS,
    Optimisation.WARM_FORK,
)
_OWN_SIGNAL = re.compile(r"killed by SIG(SEGV|BUS|ILL|FPE|ABRT)")
_RUNNING_THE_MODEL = {Activity.LOADING, Activity.COMPILING, Activity.TRAINING, Activity.EVALUATING}


class Culprits:
    def __init__(self, assignment: Assignment, roster: Roster) -> None:
        self._assignment, self._without = assignment, roster.remedies.without
        self._setup: Setup | None = None
        self._warming_up: dict[int, bool] = {}
        self._activities: dict[int, Activity] = {}

    def hear(self, event: RankEvent) -> None:
        self._setup = event.setup or self._setup
        if event.activity:
            self._activities[event.rank] = event.activity
        if event.warming_up is not None:
            self._warming_up[event.rank] = event.warming_up
        elif event.rank != LAUNCHER:
            self._warming_up.setdefault(event.rank, True)

    def name_in(self, ending: Ending) -> Ending:
        """The ending, with the optimisation that failed or else those that may have."""
        in_use = self._in_use()
        if ending.reason is Reason.DIVERGED:  # Its culprits are only guesses.
            return ending.but(
                possible_culprits=[name for name in ending.possible_culprits if name in in_use]
            )
        named = next((name for name in ending.possible_culprits if name in in_use), None)
        ending = ending.but(failed_optimisation=named, possible_culprits=[])
        stalled = ending.reason is Reason.STALLED
        crashed = ending.reason is Reason.CRASHED and not ending.echo
        from_outside = "killed" in ending.message and not _OWN_SIGNAL.search(ending.message)
        if named or from_outside or not (stalled or crashed):
            return ending
        warming_up = any(self._warming_up.values())
        no_traceback = stalled or bool(_OWN_SIGNAL.search(ending.message))
        if no_traceback:
            of_model = not _RUNNING_THE_MODEL.isdisjoint(self._activities.values())
        else:  # Before the model is set up, and once it has run, most come from storage or data.
            of_model = bool(kind_of(ending.message) or (self._setup and warming_up))
        # An exception has a traceback, which would show a fork's harm.
        of_fork = no_traceback and warming_up
        culprits = [n for n in in_use if (of_fork if n == Optimisation.WARM_FORK else of_model)]
        return ending.but(warming_up=warming_up, possible_culprits=culprits)

    def _in_use(self) -> list[str]:
        used: set[str] = {Optimisation.WARM_FORK}
        if self._setup:
            used.update(self._setup.optimisations)
        elif self._assignment.device == "cuda":
            # These are at work while the model is put together, before the rank says what it uses.
            used.update((Optimisation.EXPANDABLE_SEGMENTS, Optimisation.CUDNN_ATTENTION))
        precision = self._assignment.job_spec().precision
        if not self._setup and precision.mode == "fp8" and precision.fp8_settings.can_gather_in_fp8:
            used.add(Optimisation.FP8_ALL_GATHER)
        return [name.value for name in _ORDER_OF_TRIAL if name in used - {*self._without}]
