"""Between rounds, under a scheduler that admits whole groups: keeping the job's place with it."""

from mptj_api.status import Phase
from mptj_operator.planning.draft import Draft, after
from mptj_operator.resources import schedulers
from mptj_operator.resources.schedulers.base import DEACTIVATED, queue_of
from mptj_operator.state.actions import DeletePod
from mptj_operator.state.pod import Explanation, Pod


def group_pods(draft: Draft) -> list[Pod]:
    """Less a successor that queues alone."""
    placement = draft.status.placement
    own = (placement.gang_scheduler, placement.group) if placement else None
    return [pod for pod in draft.seen.pods.values() if (pod.gang_scheduler, pod.group) == own]


def is_broken(draft: Draft) -> bool:
    """Whether the scheduler will take no more pods into the group."""
    assert draft.status.placement
    scheduler = schedulers.named(draft.status.placement.gang_scheduler)
    over = draft.admission is not None and draft.admission.over
    return over or not all(map(scheduler.group_survives_without, group_pods(draft)))


def is_held(draft: Draft) -> bool:
    """Whether the group is deactivated, and still has a pod to keep it in being."""
    placement = draft.status.placement
    is_stopped = placement is not None and placement.deactivated is not None
    return is_stopped and not all(pod.gone for pod in group_pods(draft))


def join_default_queue(draft: Draft) -> bool:
    """If the scheduler has put the pods in a queue one by one, begin again there as a gang."""
    queue = next((pod.queued_alone for pod in group_pods(draft) if pod.queued_alone), None)
    can = schedulers.named(draft.config.gang_scheduler).admits
    if not (queue and can) or queue_of(draft.spec, draft.config):
        return False
    draft.update(queue=queue, placement=None)
    draft.event("Queued", f"The job names no queue, and joins the namespace's: {queue}.")
    draft.go_on()
    return True


def heed_deactivation(draft: Draft) -> None:
    """Wait if a user deactivated the group and it can go on. Otherwise fail the job."""
    placement = draft.status.placement
    if not placement:
        return
    stop = _deactivation(draft, placement.deactivated)
    if stop and (stop.reason != DEACTIVATED or is_broken(draft)):
        cure = f"To queue it again, run `mptj retry {draft.job.key.name}`."
        draft.finish(
            Phase.FAILED, stop.reason, f"The queue stopped the job: {stop.message}. {cure}"
        )
    else:
        draft.update_placement(deactivated=draft.clean(stop.message) if stop else None)


def _deactivation(draft: Draft, known: str | None) -> Explanation | None:
    """The stopped pods tell of it first, and the group once their replacements wait."""
    if draft.admission:
        return draft.admission.stop
    group = group_pods(draft)
    if told := next(filter(None, (pod.deactivation for pod in group)), None):
        return told
    admitted = any(not (pod.gated or pod.dead or pod.deleting) for pod in group)
    return None if known is None or admitted else Explanation(DEACTIVATED, known)


def hold(draft: Draft) -> None:
    placement, clocks = draft.status.placement, draft.status.clocks
    assert placement
    draft.update(
        phase=Phase.SUSPENDED,
        clocks=clocks.but(suspended_since=clocks.suspended_since or draft.now),
    )
    message = (
        f"The queue stopped the job: {placement.deactivated}. It goes on when spec.active of "
        f"Workload {placement.group} is true again."
    )
    if draft.set_condition("Running", False, DEACTIVATED, message):
        draft.event(DEACTIVATED, message, warning=True)


def predecessors(draft: Draft) -> list[Pod]:
    """Retired pods that still count in the group. A replacement would be deleted as excess."""
    placement = draft.status.placement
    assert placement
    scheduler = schedulers.named(placement.gang_scheduler)
    retired = (pod for pod in group_pods(draft) if pod.serial not in placement.serials)
    return [pod for pod in retired if scheduler.holds_a_place(pod)]


def remove_stuck(draft: Draft, held: list[Pod]) -> None:
    """No kubelet will end a pod on a lost node. The output's fence makes its removal safe."""
    for pod in (pod for pod in held if pod.deleting):
        node = draft.seen.nodes.get(pod.node)
        overdue = pod.grace_ends and after(pod.grace_ends, draft.config.timing.ending)
        draft.wake_at(overdue)
        if draft.has_come(overdue) or not (node and node.ready):
            freeing = schedulers.named(pod.gang_scheduler).disown(pod)
            draft.actions.append(freeing or DeletePod(pod, force=True))
