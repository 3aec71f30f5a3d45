"""Carrying the members' reports into status."""

from mptj_api.protocol.figures import Progress
from mptj_api.protocol.up import Report
from mptj_api.spec import Mode
from mptj_api.status import JobProgress, JobStatus
from mptj_api.status.conditions import ConditionReason, ConditionType
from mptj_api.status.public import Totals
from mptj_api.usage import Usage
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.round import cost, snapshots
from mptj_operator.planning.round.members import MemberState

WARNINGS_A_ROUND = 10
OUTAGES_TOLD_A_ROUND = 5
LAYER_MOVES_TOLD_A_ROUND = 20


def record(draft: Draft, states: list[MemberState]) -> None:
    reports = [state.report for state in states if state.report]
    _record_start(draft, reports)
    _record_steps(draft, reports)
    cost.count_kept(draft)
    draft.update(activity=states[0].report.activity.value if states[0].report else None)
    _record_checkpoint(draft, reports)
    snapshots.record(draft, reports)
    _record_warnings(draft, reports)
    _record_reach(draft, states)
    _record_storage(draft, states)


def without_progress(status: JobStatus) -> JobStatus:
    """Return the status without the fields that change at every step, whose writes can wait."""
    current = status.current
    watched = current.straggler if current else None
    found = watched if watched and watched.slowdown else None
    return status.but(
        progress=status.progress and JobProgress(),
        activity=None,
        bf16_layers=None,
        last_snapshot=None,
        usage=Usage(gpus=dict.fromkeys(status.usage.gpus, 0)),
        totals=Totals(rounds=status.totals.rounds),
        clocks=status.clocks.but(kept_seconds=0),
        current=current and current.but(step=None, step_seconds=None, straggler=found),
    )


def set_precision(draft: Draft, mode: Mode) -> None:
    asked = draft.spec.precision.mode
    if mode != draft.status.precision and mode != asked:
        diverged = draft.status.recovery.remedies.precision
        why = "it diverged" if diverged else f"the GPUs of pool {draft.status.pool} lack it"
        draft.event("PrecisionFallback", f"Using {mode} in place of {asked}: {why}.", warning=True)
    draft.update(precision=mode)


def _record_start(draft: Draft, reports: list[Report]) -> None:
    current = draft.round
    if not current.setup and (setup := next((r.setup for r in reports if r.setup), None)):
        draft.update_round(setup=setup)
        draft.update(layout=setup.layout)
        set_precision(draft, setup.precision)
        snapshots.record_resumption(draft, setup)
    costs = [report.startup_seconds for report in reports if report.startup_seconds is not None]
    if costs and current.startup_seconds is None:
        # Bounded by our own clock, since a timer is set from it.
        elapsed = max((draft.now - current.start_time).total_seconds(), 0)
        draft.update_round(startup_seconds=round(min(max(costs), elapsed), 3))


def _record_steps(draft: Draft, reports: list[Report]) -> None:
    current = draft.round
    logged = [report.progress for report in reports if report.progress]
    if latest := max(logged, key=lambda progress: progress.step, default=None):
        _tell_of_moved_layers(draft, latest)
        draft.status = draft.status.with_progress(latest)
        draft.update_round(step_seconds=latest.step_seconds)
    steps = [step for step in (current.step, *(r.step for r in reports)) if step is not None]
    draft.update_round(step=max(steps, default=None))


def _tell_of_moved_layers(draft: Draft, latest: Progress) -> None:
    told = draft.round.layer_moves_told
    if told >= LAYER_MOVES_TOLD_A_ROUND or not (latest.layers and latest.layers.bf16_layer_count):
        return
    known = draft.status.bf16_layers or ()
    now = draft.status.with_progress(latest).bf16_layers or ()
    if fresh := [name for name in now if name not in known]:
        count = latest.layers.bf16_layer_count
        message = f"Moved from FP8 to BF16, which makes {count} in all: {', '.join(fresh)}."
        draft.event("LayersMoved", message)
        draft.update_round(layer_moves_told=told + 1)


def _record_checkpoint(draft: Draft, reports: list[Report]) -> None:
    current = draft.round
    # A report keeps the previous round's checkpoint, which this round may have found damaged.
    reached = (r.checkpoint for r in reports if r.checkpoint and r.checkpoint.step <= _step_of(r))
    saved = max(reached, key=lambda checkpoint: checkpoint.step, default=None)
    if saved and (current.checkpoint_step is None or saved.step > current.checkpoint_step):
        draft.status = draft.status.with_checkpoint(saved)
        draft.update_round(checkpoint_step=saved.step)


def _step_of(report: Report) -> int:
    return report.step or (report.setup.resumed_from_step if report.setup else 0)


def _record_warnings(draft: Draft, reports: list[Report]) -> None:
    told = draft.round.warnings
    said = (
        text for report in reports for text in (*(report.earlier_warnings or ()), report.warning)
    )
    heard = dict.fromkeys(draft.clean(text) for text in said if text)
    fresh = [warning for warning in heard if warning not in told][: WARNINGS_A_ROUND - len(told)]
    for warning in fresh:
        draft.event("TrainerWarning", warning, warning=True)
    if fresh:
        draft.update_round(warnings=[*told, *fresh])


def _record_reach(draft: Draft, states: list[MemberState]) -> None:
    live = [state for state in states if not state.over]
    patience = draft.config.timing.unreachable
    failing = [
        (state.member.name, state.contact.error, after(state.contact.failing_since, patience))
        for state in live
        if state.contact and state.contact.failing_since
    ]
    if silent := [(name, error) for name, error, deadline in failing if draft.is_due(deadline)]:
        message = (
            f"{len(silent)} of {len(states)} workers don't answer the operator, such as "
            f"{silent[0][0]} ({silent[0][1]}). Training may well go on, unseen. Let the operator "
            "reach the workers' port mptj-agent; the chart's networkPolicy.enabled does."
        )
        draft.explain(ConditionType.REACHABLE, ConditionReason.UNREACHABLE, message)
    elif (
        not failing
        and all(state.contact for state in live)
        and draft.condition(ConditionType.REACHABLE)
    ):
        draft.set_condition(ConditionType.REACHABLE, True, ConditionReason.ANSWERING)


def _record_storage(draft: Draft, states: list[MemberState]) -> None:
    """Record a storage outage by its first error, or record its end.

    A round that is ending keeps the error, which then explains its lost steps.
    """
    current = draft.round
    waits = (state.report.storage for state in states if state.report and not state.over)
    if wait := next(filter(None, waits), None):
        if not current.storage_outage:
            message = draft.clean(f"Waiting for storage: {wait.message}")
            draft.set_condition(
                ConditionType.STORAGE_AVAILABLE, False, ConditionReason.STORAGE_UNAVAILABLE, message
            )
            draft.update_round(outages=current.outages + 1, storage_outage=message)
            if current.outages < OUTAGES_TOLD_A_ROUND:
                draft.event("StorageUnavailable", message, warning=True)
    elif current.outages and all(state.report and not state.over for state in states):
        draft.set_condition(ConditionType.STORAGE_AVAILABLE, True, ConditionReason.ANSWERING)
        draft.update_round(storage_outage=None)
        if current.storage_outage and current.outages <= OUTAGES_TOLD_A_ROUND:
            draft.event("StorageAvailable", "Storage is back.")
