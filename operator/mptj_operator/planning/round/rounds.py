"""The life of a round: it is begun, followed, asked to end, and closed once."""

import math
from datetime import datetime

from mptj_api.protocol.up import Activity
from mptj_api.reasons import Reason
from mptj_api.recovery.causes import Outcome, first_cause
from mptj_api.recovery.policy import reconsider
from mptj_api.status import Phase
from mptj_api.status.conditions import ConditionReason, ConditionType
from mptj_api.status.memory import CurrentRound, Member, Search
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.nodes import stragglers, topology
from mptj_operator.planning.nodes.pools import Option
from mptj_operator.planning.round import (
    decisions,
    members,
    partitions,
    progress,
    snapshots,
    wrong_results,
)
from mptj_operator.planning.round.members import MemberState
from mptj_operator.resources import pods
from mptj_operator.state.actions import Why
from mptj_operator.state.pod import Pod

_ORDERLY = (Reason.COMPLETED, Reason.STOPPED)
_HAND_OVERS = (Reason.SCALED, Reason.STRAGGLER)
_VANISHED_SECONDS = 10
"""Time for peers to finish, after a pod was deleted whose last report we never saw."""


def begin(draft: Draft, option: Option, workers: list[Pod]) -> None:
    status, pool = draft.status, option.pool
    # Newcomers go last in their rack, so the others keep their order and the lead is a warm worker.
    workers = sorted(workers, key=lambda pod: pod.roster.rank if pod.roster else math.inf)
    # A scale-up may have found room for a size that a width in the spec does not divide.
    workers = workers[: len(workers) - len(workers) % draft.spec.worker_multiple]
    racks = topology.by_rack(draft, workers)
    chosen = [_member(draft, pod, number) for number, rack in enumerate(racks) for pod in rack]
    current = CurrentRound(
        members=chosen,
        lead_address=workers[0].address,
        start_time=draft.now,
        target_workers=draft.spec.workers,
        snapshots=draft.spec.recovery.snapshots,
        preflight=draft.spec.recovery.preflight,
        replaces_stragglers=stragglers.would_replace_at_once(draft, chosen, option.least),
        known_checkpoint=status.known_checkpoint(),
        known_snapshot=status.last_snapshot.saved if status.last_snapshot else None,
        holders=snapshots.holders(draft, chosen),
        kept_seconds=status.clocks.kept_seconds,
    )
    draft.update(
        phase=Phase.RUNNING,
        round=status.round + 1,
        current=current,
        workers=len(workers),
        layout=None,
        image=pods.image_for(draft.spec, status, draft.config, pool),
        pinned_images=pods.pin(status, draft.config, pool),
        search=Search(),
        not_before=None,
        clocks=status.clocks.but(training_since=status.clocks.training_since or draft.now),
    )
    draft.update_placement(short_since=None)
    progress.set_precision(draft, status.recovery.remedies.precision or option.mode)
    _reconsider_remedies(draft, pool.name, [pod.node for pod in workers])
    draft.event("RoundStarted", _headline(draft))


def _member(draft: Draft, pod: Pod, rack: int) -> Member:
    node = draft.seen.nodes.get(pod.node)
    boot_id = node.boot_id if node else None
    return Member(
        name=pod.name,
        uid=pod.uid,
        node=pod.node,
        address=pod.address,
        boot_id=boot_id,
        rack=rack or None,
    )


def _reconsider_remedies(draft: Draft, pool: str, nodes: list[str]) -> None:
    before = draft.status.recovery
    ledger = reconsider(before, pool, nodes)
    draft.update(recovery=ledger)
    if ledger.remedies != before.remedies:
        message = "Trying without some of the remedies for earlier faults: the workers differ now."
        draft.event("RemediesLifted", message)
    if ledger.omissions.left_out:
        why = Why(ConditionReason.OPTIMISATION_FAILED, ledger.omissions.describe())
        draft.set_condition(ConditionType.OPTIMISED, False, *why)
    else:
        draft.drop_conditions(ConditionType.OPTIMISED)


def ask_to_stop(
    draft: Draft, reason: Reason, message: str, worker: str = "", node: str = ""
) -> None:
    """End the round at a checkpoint, unless it is ending already."""
    if not draft.round.cause:
        cause = Outcome(draft.ending(reason, message), worker, node)
        draft.update_round(
            cause=cause, ending_since=draft.now, stop=True, hand_over=reason in _HAND_OVERS
        )
        draft.wake_at(after(draft.now, draft.spec.recovery.grace_period_seconds))


def follow(draft: Draft) -> None:
    """Take in the members' reports, and close the round once it is over for all of them."""
    current = draft.round
    silent = members.called_silent(draft.seen)
    states = [members.state_of(draft.seen, member, silent) for member in current.members]
    progress.record(draft, states)
    wrong_results.record(draft, [state.report for state in states if state.report])
    outcomes = [current.cause] if current.cause else []
    outcomes += [outcome for state in states for outcome in state.outcomes]
    outcomes = wrong_results.among(draft, outcomes)
    if not outcomes and (late := _yet_to_begin(current, states)):
        outcomes = _time_the_start(draft, late)
    if not outcomes:
        return
    waiting = [state for state in states if not state.over]
    # An operator that has just started asks everyone once before it gives up on anyone.
    all_asked = all(state.contact for state in waiting)
    if waiting and not (draft.is_due(_give_up_time(draft)) and all_asked):
        _wind_down(draft, states, first_cause(outcomes))
        draft.wake_at(_give_up_time(draft))
        return
    cut = partitions.cut_off(draft, states)
    unfit = {outcome.worker for outcome in cut}
    outcomes += cut
    outcomes += [_unaccounted(draft, s, states) for s in waiting if s.member.name not in unfit]
    # Only a worker that said its ranks are gone can be trusted with another round.
    unfit |= {s.member.name for s in states if s.fate or not s.ending}
    # A successor with no node yet rules out slow nodes, so a plain new pod is easier to place.
    if (serial := draft.status.successor) is not None:
        successor = draft.wanted_pods().get(serial)
        unfit |= set() if successor and successor.node else {draft.job.pod_name(serial)}
    partitions.ban_repeaters(draft, cut, states)
    decisions.close_round(draft, outcomes)
    if not draft.status.phase.finished:
        draft.retire(*(n for n in draft.wanted_pods() if draft.job.pod_name(n) in unfit))


def describe(draft: Draft) -> None:
    """Set the phase and the `Running` condition from the state of the round."""
    current = draft.round
    if current.cause:
        message = f"Round {draft.status.round} is ending. {decisions.describe_cause(current.cause)}"
        orderly = current.abort_time is None
        draft.update(phase=Phase.RUNNING if orderly else Phase.RECOVERING)
        reason = ConditionReason.STOPPING if orderly else ConditionReason.ABORTING
        draft.set_condition(ConditionType.RUNNING, orderly, reason, message)
    else:
        has_begun = current.step is not None or draft.status.activity == Activity.RUNNING
        reason = ConditionReason.TRAINING if has_begun else ConditionReason.STARTING
        draft.set_condition(ConditionType.RUNNING, True, reason, _headline(draft))


def _headline(draft: Draft) -> str:
    status = draft.status
    workers = f"{status.workers} worker{'s' * (status.workers != 1)}"
    return f"Round {status.round}: {workers} in pool {status.pool}, in {status.precision}."


def _yet_to_begin(current: CurrentRound, states: list[MemberState]) -> list[MemberState]:
    """Return the workers that answer but have not taken up their roster. They have no watchdog."""
    if current.setup:
        return []
    return [s for s in states if s.contact and not (s.report or s.contact.failing_since)]


def _time_the_start(draft: Draft, late: list[MemberState]) -> list[Outcome]:
    """Return outcomes for the late workers, once the start-up timeout has passed."""
    timeout = draft.spec.recovery.startup_timeout_seconds
    if not draft.is_due(after(draft.round.start_time, timeout)):
        return []

    def outcome(state: MemberState) -> Outcome:
        if state.pod and state.pod.roster and state.pod.roster.round == draft.status.round:
            message = f"The worker did not begin the round in {timeout} s."
            ending = draft.ending(Reason.STALLED, message)
            return Outcome(ending, state.member.name, state.member.node)
        message = f"The operator could not write a roster in {timeout} s. See the operator's log."
        return Outcome(draft.ending(Reason.STOPPED, message))

    outcomes = list(map(outcome, late))
    if unwritten := [each.ending.message for each in outcomes if not each.worker]:
        draft.event("RosterNotWritten", unwritten[0], warning=True)
    return outcomes


def _wind_down(draft: Draft, states: list[MemberState], cause: Outcome) -> None:
    """Record why the round is ending, and ask the remaining workers to stop or to abort."""
    current = draft.round
    since = current.ending_since or draft.now
    ending = cause.ending.but(message=draft.clean(cause.ending.message))
    draft.update_round(cause=Outcome(ending, cause.worker, cause.node), ending_since=since)
    if current.abort_time:
        return
    completed = ending.reason is Reason.COMPLETED
    timeouts = draft.spec.recovery
    patience = timeouts.startup_timeout_seconds if completed else timeouts.grace_period_seconds
    saving = any(s.report and s.report.activity is Activity.SAVING for s in states if not s.over)
    if any(s.over and not s.ending for s in states) and not (saving or completed):
        patience = min(patience, _VANISHED_SECONDS)
    if any(map(_left_without_saving, states)) or ending.reason is Reason.STALLED:
        patience = 0
    if draft.is_due(after(since, patience)):
        draft.update_round(abort_time=draft.now)
    elif not (completed or current.stop):
        draft.update_round(stop=True, hand_over=not draft.spec.suspend)


def _left_without_saving(state: MemberState) -> bool:
    """Whether this member left in a way after which its peers can't finish a checkpoint."""
    if state.ending:
        return state.ending.reason not in _ORDERLY
    if not state.over or not state.fate:
        return False
    pod = state.pod
    vanished = pod is None or (pod.gone and not pod.exit)
    return state.fate.reason is Reason.NODE_LOST or not vanished


def _give_up_time(draft: Draft) -> datetime | None:
    """Return when an aborted round is closed, even if some members have given no ending."""
    aborted = draft.round.abort_time
    return aborted and after(aborted, draft.config.timing.ending)


def _unaccounted(draft: Draft, state: MemberState, everyone: list[MemberState]) -> Outcome:
    """Return the outcome of a member that never gave its ending."""

    def answers(other: MemberState) -> bool:
        return bool(other.contact and not other.contact.failing_since)

    if not answers(state) and any(map(answers, everyone)):
        ending = draft.ending(Reason.NODE_LOST, "The worker fell silent, and its peers failed.")
    else:
        ending = draft.ending(Reason.ABORTED, "The worker did not end its round.", echo=True)
    return Outcome(ending, state.member.name, state.member.node)
