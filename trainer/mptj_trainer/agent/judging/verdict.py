"""Whether a round is over on this worker, and with which ending."""

from collections.abc import Callable

from mptj_api.protocol.up import Ending
from mptj_api.reasons import Reason
from mptj_api.recovery.causes import blame, hung_rank
from mptj_trainer.agent.judging.evidence import Evidence
from mptj_trainer.agent.judging.watchdog import Stall
from mptj_trainer.ranks.channel import LAUNCHER, without_secrets
from mptj_trainer.ranks.cuda_errors import CODE_MAY_CAUSE
from mptj_trainer.ranks.faults import RankDiedError, ending_for

Explainer = Callable[[Ending, Evidence], Ending]
"""Amends an ending with what is known of the program that the ranks ran."""

REAP_SECONDS = 60
"""How long ranks may take to die of SIGKILL."""
_ECHO_SECONDS = 0.2
"""After an echo: how long the real cause may take to show, if it is on this worker."""
_EXIT_SECONDS = 5.0
"""After a rank has exited with no ending: how long torchrun may take to say how."""
_CLEAN = (Reason.COMPLETED, Reason.STOPPED)
# Python's dump of the threads' stacks can itself crash, in the middle of an abort.
_SIGNALS_OF_AN_ABORT = ("SIGABRT", "SIGSEGV")


def verdict(evidence: Evidence, now: float, explain: Explainer) -> Ending | None:
    """Return the round's ending, or None while the round should go on."""
    if not (ending := _first_ending(evidence, now)):
        return None
    if ending.signal in _SIGNALS_OF_AN_ABORT and evidence.uncaught_exception:
        death = RankDiedError(f"{ending.message} {evidence.uncaught_exception}", ending.signal)
        ending = ending_for(death, ending.round).but(time=ending.time)
    return explain(_with_position(ending, evidence), evidence)


def after_reaping(
    ending: Ending, now: float, *, ranks_survived: bool, failing_peers: list[int]
) -> Ending:
    """Amend a verdict with what the agent found once it had killed the ranks."""
    if ranks_survived and ending.reason is not Reason.COMPLETED:
        message = f"Ranks were still there {REAP_SECONDS} s after SIGKILL, as when a GPU hangs."
        return Ending(round=ending.round, reason=Reason.GPU_FAULT, message=message, time=now)
    return ending.but(unreachable=ending.unreachable or failing_peers) if ending.echo else ending


def after_agent_error(error: Exception, round_number: int) -> Ending:
    """Return the ending of a round that the agent itself failed to run."""
    ending = ending_for(error, round_number)
    message = without_secrets(f"The agent could not run the round: {type(error).__name__}: {error}")
    return ending if ending.own_disk else ending.but(reason=Reason.CRASHED, message=message)


def explain_for_script(ending: Ending, evidence: Evidence) -> Ending:
    """Blame none of our optimisations for a script's ending, and no node if its code may be why."""
    if ending.reason is Reason.STOPPED and not evidence.has_begun and evidence.roster.size > 1:
        ending = ending.but(reason=Reason.ABORTED, echo=True)  # Or peers would wait for its ranks.
    if evidence.device == "cpu" or CODE_MAY_CAUSE.search(ending.message):
        reason = Reason.CRASHED if ending.reason is Reason.GPU_FAULT else ending.reason
        ending = ending.but(reason=reason, bad_peer_access=None, old_driver=None)
    return ending.but(possible_culprits=[])


def _first_ending(evidence: Evidence, now: float) -> Ending | None:
    clean = next((each for each in evidence.endings.values() if each.reason in _CLEAN), None)
    watchdog = evidence.watchdog
    if clean:
        if evidence.abort_asked or not evidence.connected_ranks or watchdog.stall():
            return clean
    elif evidence.vanished_at or evidence.endings or evidence.launcher_is_gone:
        return _fault(evidence, now)
    elif evidence.abort_asked:
        # A peer's watchdog may have been first, while the cause is here.
        if frozen := watchdog.frozen(watchdog.frozen_seconds / 2):
            return _stalled(evidence, now, frozen)
        return _ending(evidence, now, Reason.ABORTED).but(echo=True)
    elif evidence.stop_asked and not evidence.has_begun:
        return _ending(evidence, now, Reason.STOPPED)  # There is nothing to save yet.
    elif evidence.lost_peer:
        message = f"Work has stopped, and the worker at {evidence.lost_peer} can't be reached."
        return _ending(evidence, now, Reason.UNREACHABLE, message).but(echo=True)
    elif stall := watchdog.stall():
        return _stalled(evidence, now, stall)
    return _storage_timeout(evidence, now)


def _fault(evidence: Evidence, now: float) -> Ending | None:
    """Return the first real error on this worker, or None while one may yet show.

    A bad peer access may only echo a sibling's death, which can take seconds to show.
    """
    endings = evidence.endings.values()
    first = min(endings, key=lambda e: (e.echo, bool(e.bad_peer_access), e.time), default=None)
    if first and not (first.echo or first.bad_peer_access):
        return _death(evidence, first) if first is evidence.endings.get(LAUNCHER) else first
    if evidence.vanished_at:
        if now - evidence.vanished_at <= _EXIT_SECONDS and not evidence.launcher_is_gone:
            return None
        message = "A rank exited without reporting why."
        return _death(evidence, _ending(evidence, now, Reason.CRASHED, message))
    if first:
        may_be_dying = first.bad_peer_access and len(endings) < evidence.spec.gpus_per_worker
        patience = _EXIT_SECONDS if may_be_dying else _ECHO_SECONDS
        return first if now - first.time > patience else None
    if evidence.launcher_error:
        message = f"torchrun did not start: {evidence.launcher_error!r}"
        return _death(evidence, _ending(evidence, now, Reason.CRASHED, message))
    killed = _ending(evidence, now, Reason.CRASHED, "torchrun was killed.")
    return _death(evidence, killed.but(signal="unknown"))


def _death(evidence: Evidence, ending: Ending) -> Ending:
    """Amend the ending of a process that died without a word: date it, and look for an OOM kill."""
    began = evidence.vanished_at or ending.time
    if not evidence.oom_killed:
        return ending.but(time=began)
    message = f"{ending.message} The host ran out of memory."
    return _ending(evidence, began, Reason.OUT_OF_MEMORY, message).but(host_memory=True)


def _stalled(evidence: Evidence, now: float, stall: Stall) -> Ending:
    ending = _ending(evidence, now - stall.seconds, Reason.STALLED, stall.message)
    return ending.but(echo=not stall.frozen, stalled_early_at_step=stall.early_at_step)


def _storage_timeout(evidence: Evidence, now: float) -> Ending | None:
    wait, limit = evidence.storage_wait, evidence.spec.recovery.storage_timeout_seconds
    if wait is None or wait.seconds < limit:
        return None
    message = f"Storage was away for {limit} s (recovery.storageTimeoutSeconds). {wait.message}"
    return _ending(evidence, now - wait.seconds, Reason.STORAGE_UNAVAILABLE, message)


def _with_position(ending: Ending, evidence: Evidence) -> Ending:
    """Add the hindmost rank's position to an echo. A lone worker's stall can echo no peer."""
    positions = evidence.positions
    if not ending.echo or len(positions) != evidence.spec.gpus_per_worker:
        return ending
    ending = ending.but(position=min(positions, key=lambda position: position.counts))
    if evidence.roster.size > 1 or ending.reason is not Reason.STALLED:
        return ending
    hung = hung_rank(positions)
    return blame(ending, hung) if hung else ending.but(echo=False)


def _ending(evidence: Evidence, began: float, reason: Reason, message: str = "") -> Ending:
    number = evidence.roster.round
    return Ending(round=number, reason=reason, message=without_secrets(message), time=began)
