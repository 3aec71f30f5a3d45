"""Acting on the recovery policy's decision, and recording how a round ended."""

from dataclasses import replace

from mptj_api import uris
from mptj_api.protocol.up import log_name
from mptj_api.reasons import Reason
from mptj_api.recovery import policy
from mptj_api.recovery.causes import Outcome
from mptj_api.recovery.policy import Decision
from mptj_api.status import EndedRound
from mptj_api.status.conditions import ConditionType
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.nodes import bans, marks

ROUNDS_KEPT = 10
_ROUTINE = (Reason.COMPLETED, Reason.SCALED, Reason.SUSPENDED, Reason.STOPPED)
_CONDITIONS_OF_A_ROUND = (
    ConditionType.FULL_SIZE,
    ConditionType.REACHABLE,
    ConditionType.STORAGE_AVAILABLE,
    ConditionType.EVEN_PACE,
    ConditionType.UP_TO_DATE,
)
_ECHOES_MAY_EXPLAIN = (Reason.CRASHED, Reason.STALLED, Reason.UNREACHABLE)


def decide(draft: Draft, outcomes: list[Outcome]) -> Decision:
    """Return the recovery policy's decision on these outcomes."""
    status = draft.status
    on_cpus = any(pool.name == status.pool and not pool.gpu for pool in draft.config.pools)
    return policy.decide(
        draft.spec,
        status.recovery,
        # The ledger, which is in status, may quote a message.
        [replace(o, ending=o.ending.but(message=draft.clean(o.ending.message))) for o in outcomes],
        checkpoint_step=status.kept_step,
        setup=status.current.setup if status.current else None,
        workers=status.workers,
        on_gpus=not on_cpus,
    )


def describe_cause(cause: Outcome) -> str:
    """Return a sentence that names the cause's reason, worker, node and message."""
    where = f" on {cause.node}" if cause.node else ""
    who = f" ({cause.worker}{where})" if cause.worker else ""
    # The message is cut so that the response still fits after it.
    message = cause.ending.message[:800].rstrip(". ")
    return f"{cause.ending.reason}{who}{f': {message}' if message else ''}."


def carry_out(draft: Draft, decision: Decision) -> None:
    """Finish the job as decided, or set its back-off and retire the pods that must leave."""
    draft.update(recovery=decision.ledger)
    cause = decision.cause
    if not cause.ending.echo and cause.ending.reason not in _ROUTINE:
        marks.renew(draft, [cause.node, *decision.leave_nodes])
    if decision.verdict == "succeed":
        draft.succeed(cause.ending.reason, decision.response)
    elif decision.verdict == "fail":
        message = f"{describe_cause(cause)} {decision.response}"
        draft.fail(cause.ending.reason, message)
    else:
        delay = decision.delay_seconds
        draft.update(not_before=after(draft.now, delay) if delay else None)
        pods = filter(None, draft.wanted_pods().values())
        spared = {m.name for m in draft.status.current.members} if draft.status.current else ()
        nodes, workers = decision.leave_nodes, decision.leave_workers
        leaving = (pod for pod in pods if pod.node in nodes or pod.name in workers)
        draft.retire(*(pod.serial for pod in leaving if pod.name not in spared))


def _log(draft: Draft, cause: Outcome, outcomes: list[Outcome]) -> str | None:
    """Return the URI of the most useful log.

    That is the blamed worker's, or else the first to fail, preferring an error to an echo.
    """
    places = {member.name: place for place, member in enumerate(draft.round.members)}
    logged = [each for each in outcomes if each.ending.logged and each.worker in places]
    if cause.ending.reason not in _ECHOES_MAY_EXPLAIN:
        logged = [each for each in logged if not each.ending.echo]
    if not logged:
        return None
    chosen = min(logged, key=lambda o: (o.worker != cause.worker, o.ending.echo, o.ending.time))
    place = places[chosen.worker]
    folder = uris.redact(draft.spec.output.uri).rstrip("/")
    return f"{folder}/{log_name(draft.job.uid, draft.status.round, place)}"


def close_round(draft: Draft, outcomes: list[Outcome]) -> None:
    """Record how the round ended, and carry out the policy's decision."""
    if any(outcome.ending.reason is Reason.DIVERGED for outcome in outcomes):
        draft.update(last_snapshot=None)
    status, current = draft.status, draft.round
    decision = decide(draft, outcomes)
    cause, reason = decision.cause, decision.cause.ending.reason
    reached = current.step or (current.setup.resumed_from_step if current.setup else None)
    status, lost = status.with_steps_lost(
        draft.spec, reason, step=current.step, step_seconds=current.step_seconds
    )
    draft.status = status
    if lost and reason is not Reason.STORAGE_UNAVAILABLE and (away := current.storage_outage):
        message = draft.clean(f"{cause.ending.message} {away}")
        cause = replace(cause, ending=cause.ending.but(message=message))
    blamed = reason is not Reason.COMPLETED
    ended = EndedRound(
        round=status.round,
        workers=len(current.members),
        pool=status.pool or "",
        layout=status.layout,
        start_time=current.start_time,
        end_time=draft.now,
        reason=reason.value,
        message=cause.ending.message,
        worker=cause.worker if blamed and cause.worker else None,
        node=cause.node if blamed and cause.node else None,
        last_step=reached,
        steps_lost=lost,
        response=decision.response,
        log=_log(draft, cause, outcomes),
    )
    draft.update(
        activity=None,
        current=None,
        workers=0,
        rounds=[*status.rounds, ended][-ROUNDS_KEPT:],
        totals=status.totals.with_round(reason.value),
    )
    draft.drop_conditions(*_CONDITIONS_OF_A_ROUND)
    if blamed:
        why = describe_cause(cause)
        text = f"Round {status.round} ended. {why} Steps lost: {lost}. {ended.response}"
        draft.event("RoundEnded", text, warning=reason not in _ROUTINE or lost > 0)
    carry_out(draft, decision)
    if decision.verdict == "retry":
        wrong = {each.node for each in outcomes if each.ending.reason is Reason.WRONG_RESULT}
        bans.impose(draft, wrong & {*decision.ledger.faulty_nodes}, Reason.WRONG_RESULT.value)
        old = {each.node for each in outcomes if each.ending.old_driver}
        bans.impose(draft, old & {*decision.ledger.faulty_nodes}, bans.OLD_DRIVER)
