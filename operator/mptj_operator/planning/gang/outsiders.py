"""A successor for a group of fixed size queues alone, and joins once the straggler has left."""

from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.gang import queueing
from mptj_operator.planning.round import progress
from mptj_operator.resources import schedulers
from mptj_operator.state.observation import Admission
from mptj_operator.state.pod import Pod

JOIN_SECONDS = 300
"""Kueue evicts a group that stays short of a pod."""


def _pod(draft: Draft) -> Pod | None:
    serial = draft.status.outsider
    return None if serial is None else draft.wanted_pods()[serial]


def admission(draft: Draft) -> Admission | None:
    """Its own, while it waits for that."""
    pod, said = _pod(draft), draft.seen.admission
    return said if pod and pod.gated and said and said.group == pod.name else None


def is_misadmitted(draft: Draft) -> bool:
    """Kueue tests a selector only by a flavor's own labels, so it may choose one with others."""
    pod = _pod(draft)
    if not pod or pod.gated or pod.gang_scheduler:
        return False
    return all(each.node_selector != pod.node_selector for each in queueing.group_pods(draft))


def take_in(draft: Draft) -> None:
    """Its own admission is given up only once the scheduler counts it in the group's."""
    placement, current = draft.status.placement, draft.status.current
    if not (placement and schedulers.named(placement.gang_scheduler).admits):
        return
    if not (pod := _pod(draft)):
        return
    if pod.gang_scheduler:
        if draft.admission and pod.uid in draft.admission.pods:
            draft.update_placement(outsider=None)
    elif current and not current.cause and any(m.uid == pod.uid for m in current.members):
        held = queueing.predecessors(draft)
        queueing.remove_stuck(draft, held)
        if not held:
            _join(draft, pod)


def _join(draft: Draft, pod: Pod) -> None:
    placement, current = draft.status.placement, draft.status.current
    assert placement
    assert current
    since = current.joining_since or draft.now
    draft.update_round(joining_since=since)
    draft.wake_at(deadline := after(since, JOIN_SECONDS))
    if draft.has_come(deadline) and not progress.storage_away(draft):
        message = f"{pod.name} could not join its group, and is replaced. See the operator's log."
        draft.event("Straggler", message, warning=True)
        draft.retire(pod.serial)
    else:
        scheduler = schedulers.named(placement.gang_scheduler)
        draft.actions.append(scheduler.join(pod, len(current.members)))


def drop_unless_of_use(draft: Draft) -> None:
    """Between rounds. The group may have to be admitted again, and need the room that it holds."""
    serial, pod = draft.status.outsider, _pod(draft)
    if serial is None or (pod and pod.gang_scheduler):
        return
    up = sum(bool(each and each.up) for each in draft.wanted_pods().values())
    if up < draft.spec.workers or is_misadmitted(draft):
        draft.retire(serial)
