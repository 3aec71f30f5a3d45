"""Telling the user of changes to a live job that wait for the next round."""

from mptj_api.status.conditions import ConditionReason, ConditionType
from mptj_operator.planning.draft import Draft
from mptj_operator.planning.nodes import pools
from mptj_operator.planning.pods import replicas
from mptj_operator.planning.rules import upgrades


def tell(draft: Draft) -> None:
    """During a round, keep the condition `UpToDate` false while a change waits."""
    message = upgrades.notice(draft)
    if not message and (change := _waiting_change(draft)):
        message = f"{change} To apply that now, set spec.suspend to true and back."
    reason = ConditionReason.WAITS_FOR_NEXT_ROUND
    if draft.round.cause or not message:
        draft.drop_conditions(ConditionType.UP_TO_DATE)
    elif draft.set_condition(ConditionType.UP_TO_DATE, False, reason, message):
        draft.event(reason, message)


def _waiting_change(draft: Draft) -> str:
    placement, current, spec = draft.placement, draft.round, draft.spec
    if (pool := pools.if_still_requested(draft, placement.pool)) is None:
        return f"The job leaves pool {placement.pool} when this round ends."
    if not replicas.is_as_asked(draft, pool):
        return replicas.OUTDATED
    if current.snapshots != spec.recovery.snapshots:
        return "The change to recovery.snapshots applies from the next round."
    if current.preflight != spec.recovery.preflight:
        return "The change to recovery.preflight applies from the next round."
    return ""
