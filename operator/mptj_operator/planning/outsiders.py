"""A successor for a group of fixed size queues alone, and joins once the straggler has left."""

from mptj_operator.planning import queueing
from mptj_operator.planning.draft import Draft, after
from mptj_operator.resources import schedulers
from mptj_operator.state.observation import Admission
from mptj_operator.state.pod import Pod

JOIN_SECONDS = 300
"""Beyond the straggler's grace period. Kueue evicts a group that stays short of a pod."""


def _pod(draft: Draft) -> Pod | None:
    serial = draft.status.outsider
    return None if serial is None else draft.wanted_pods()[serial]


def admission(draft: Draft) -> Admission | None:
    """Its own, while it waits for that."""
    pod, said = _pod(draft), draft.seen.admission
    return said if pod and pod.gated and said and said.group == pod.name else None


def take_in(draft: Draft) -> None:
    """Its own admission is given up only once the scheduler counts it in the group's."""
    placement, current = draft.status.placement, draft.status.current
    if not (placement and schedulers.named(placement.gang_scheduler).admits):
        return
    for serial, each in draft.wanted_pods().items():
        if each and not each.gang_scheduler:  # An older operator may have erased the field.
            draft.update_placement(outsider=serial)
    if not (pod := _pod(draft)):
        return
    if pod.gang_scheduler:
        if draft.admission and pod.uid in draft.admission.pods:
            draft.update_placement(outsider=None)
    elif current and not current.cause and any(m.uid == pod.uid for m in current.members):
        held = queueing.predecessors(draft)
        queueing.remove_stuck(draft, held)
        patience = draft.spec.recovery.grace_period_seconds + JOIN_SECONDS
        draft.wake_at(deadline := after(current.start_time, patience))
        if draft.has_come(deadline):
            message = (
                f"{pod.name} could not join its group, and is replaced. See the operator's log."
            )
            draft.event("Straggler", message, warning=True)
            draft.retire(pod.serial)
        elif not held:
            scheduler = schedulers.named(placement.gang_scheduler)
            draft.actions.append(scheduler.join(pod, len(current.members)))


def drop_unless_all_are_up(draft: Draft) -> None:
    """Between rounds. The group may have to be admitted again, and need the room that it holds."""
    serial, pod = draft.status.outsider, _pod(draft)
    if serial is None or (pod and pod.gang_scheduler):
        return
    if sum(bool(each and each.up) for each in draft.wanted_pods().values()) < draft.spec.workers:
        draft.retire(serial)
