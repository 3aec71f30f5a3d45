"""Which optimisations may have caused a round to fail."""

from mptj_api.protocol.down import Optimisation
from mptj_api.protocol.up import Activity, Ending
from mptj_api.reasons import Reason
from mptj_trainer.agent.judging.evidence import Evidence
from mptj_trainer.ranks.cuda_errors import kind_of

# FlexAttention is tried before compiling, since leaving that out turns off both.
_ORDER_OF_TRIAL = (
    Optimisation.CUDNN_ATTENTION,
    Optimisation.FLEX_ATTENTION,
    Optimisation.FP8_EXPERTS,
    Optimisation.FP8_ALL_GATHER,
    Optimisation.COMPILE,
    Optimisation.EXPERT_PARALLEL,
    Optimisation.CONTEXT_PARALLEL,
    Optimisation.EXPANDABLE_SEGMENTS,
    Optimisation.WARM_FORK,
)
_OWN_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT")
"""The signals that a process brings on itself. Any other comes from outside."""
_RUNNING_THE_MODEL = {Activity.LOADING, Activity.COMPILING, Activity.TRAINING, Activity.EVALUATING}


def explain_for_trainer(ending: Ending, evidence: Evidence) -> Ending:
    """Name in an ending the optimisation that failed, or else those that may have."""
    in_use = _in_use(evidence)
    named = [name for name in ending.possible_culprits if name in in_use]
    if ending.reason is Reason.DIVERGED:  # A rank can only guess at the kernel behind that.
        return ending.but(possible_culprits=named)
    ending = ending.but(failed_optimisation=named[0] if named else None, possible_culprits=[])
    stalled = ending.reason is Reason.STALLED
    crashed = ending.reason is Reason.CRASHED and not ending.echo
    killed_from_outside = ending.signal not in (None, *_OWN_SIGNALS)
    if named or killed_from_outside or not (stalled or crashed):
        return ending
    warming_up = any(evidence.warming_up.values())
    no_traceback = stalled or ending.signal is not None
    if no_traceback:
        of_model = not _RUNNING_THE_MODEL.isdisjoint(evidence.activities.values())
    else:  # Before the model is set up, and once it has run, most errors are of storage or data.
        of_model = bool(kind_of(ending.message) or (evidence.setup and warming_up))
    # An exception has a traceback, which would show a fork's harm.
    of_fork = no_traceback and warming_up
    culprits = [n for n in in_use if (of_fork if n == Optimisation.WARM_FORK else of_model)]
    return ending.but(warming_up=warming_up, possible_culprits=culprits)


def _in_use(evidence: Evidence) -> list[str]:
    used: set[str] = {Optimisation.WARM_FORK}
    precision = evidence.spec.precision
    if evidence.setup:
        used.update(evidence.setup.optimisations)
    else:  # These are at work while the model is put together, before a rank says what it uses.
        if evidence.device == "cuda":
            used.update((Optimisation.EXPANDABLE_SEGMENTS, Optimisation.CUDNN_ATTENTION))
        if precision.mode == "fp8":
            used.add(Optimisation.FP8_EXPERTS)
        if precision.mode == "fp8" and precision.fp8_settings.can_gather_in_fp8:
            used.add(Optimisation.FP8_ALL_GATHER)
    used.difference_update(evidence.roster.remedies.without)
    return [name.value for name in _ORDER_OF_TRIAL if name in used]
