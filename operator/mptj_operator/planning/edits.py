"""Changes to a live job that wait for the next round."""

from mptj_api.protocol import LiveSettings
from mptj_operator.planning import pools, queueing, replicas
from mptj_operator.planning.draft import Draft

_AT_ONCE = "To apply that now, set spec.suspend to true and back."


def remember(draft: Draft) -> None:
    """What later edits are compared with."""
    if draft.status.placement and not draft.status.placement.settings:  # An older release made it.
        draft.update_placement(settings=LiveSettings.of(draft.spec))
        queueing.adopt(draft)


def tell(draft: Draft) -> None:
    """During a round."""
    assert draft.status.current
    if not draft.status.current.cause and (waiting := _waiting(draft)):
        message = f"{waiting} {_AT_ONCE}"
        if draft.set_condition("UpToDate", False, "WaitsForNextRound", message):
            draft.event("WaitsForNextRound", message)
    else:
        draft.drop_conditions("UpToDate")


def _waiting(draft: Draft) -> str:
    placement, current, spec = draft.status.placement, draft.status.current, draft.spec
    assert placement
    assert current
    if (pool := pools.if_still_requested(draft, placement.pool)) is None:
        return f"The job leaves pool {placement.pool} when this round ends."
    if not replicas.is_as_asked(draft, placement, pool):
        return "The pods' settings have changed, so all are replaced when this round ends."
    if current.snapshots not in (None, spec.recovery.takes_snapshots):
        return "The change to recovery.snapshots applies from the next round."
    if current.preflight not in (None, spec.recovery.runs_preflight):
        return "The change to recovery.preflight applies from the next round."
    return ""
