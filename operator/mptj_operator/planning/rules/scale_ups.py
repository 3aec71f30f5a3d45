"""A scale-up that finds no room must leave the job able to train at its old size.

An admitted gang has one size. It trains on while it asks for the further workers, and gives up
its admission only when there is room for them.
"""

from mptj_api.spec import AnyJobSpec
from mptj_api.status.conditions import ConditionReason, ConditionType
from mptj_api.status.memory import Size
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.gang import pins
from mptj_operator.planning.nodes import pools
from mptj_operator.planning.pods import pending_reasons, replicas
from mptj_operator.planning.pods.pending_reasons import PlacementPods
from mptj_operator.resources import pods, schedulers
from mptj_operator.resources.affinity import node_label
from mptj_operator.state.actions import AskForMore, Why


def remember(draft: Draft) -> None:
    """Record the size that the job last had room for, and withdraw an outdated request."""
    status, spec, current = draft.status, draft.spec, draft.status.current
    size, placement, wanted = status.size, status.placement, draft.asked_workers
    if size and wanted not in (size.granted, size.refused):
        size = size.but(granted=None, refused=None)
    if current and current.target_workers == spec.workers and status.workers >= spec.least_workers:
        size = Size(
            workers=spec.workers,
            least=spec.least_workers,
            group=draft.placement.group if draft.scheduler.admits else None,
            granted=size and size.granted,
            refused=size and size.refused,
        )
    draft.update(size=size)
    if placement and placement.asking:
        # The request could take some of the room that the job needs to be admitted again.
        is_evicted = draft.admission and not draft.admission.reserved
        if is_evicted or placement.asking != _name_of_request(draft):
            draft.update_placement(asking=None)


def _name_of_request(draft: Draft) -> str:
    """Where Kueue chooses the nodes, other bans take another request: a Workload can't change."""
    name, banned = f"{draft.placement.group}-to-{draft.asked_workers}", draft.status.ruled_out_nodes
    if banned and pins.is_pinned(draft):
        return f"{name}-{node_label(' '.join(sorted(banned)))[:5]}"
    return name


def is_withheld(draft: Draft) -> bool:
    """Whether the user has asked for more workers than the job is trying to get now."""
    return draft.asked_workers > draft.spec.workers


def ask(draft: Draft) -> None:
    """Ask the gang scheduler for the further workers of a withheld scale-up, during a round."""
    size, placement, wanted = draft.status.size, draft.placement, draft.asked_workers
    assert size
    assert placement.gang_scheduler
    if size.refused:
        draft.set_condition(ConditionType.FULL_SIZE, False, *_refusal(size))
        return
    name, said = _name_of_request(draft), draft.seen.admission
    answer = said if said and said.group == name else None
    if (answer and answer.reserved and not answer.checking) or _is_outdated(draft):
        draft.update(size=size.but(granted=wanted))
        draft.go_on()
        return
    if answer and answer.stop:  # As when an admission check rejects the request.
        draft.update_placement(asking=None)
        message = f"The request for {wanted} workers was rejected. {answer.stop.message}"
        draft.event("RequestRejected", message, warning=True)
        _refuse(draft, size, wanted)
        return
    draft.update_placement(spec_digest=pods.spec_digest(draft.spec))  # No edit changed the pods.
    if placement.asking != name:
        draft.update_placement(asking=name)
        draft.go_on()
    message = f"Training on {size.workers} workers until the queue has room for {wanted}."
    if answer:
        says = f" It says: {answer.message}" if answer.message else ""
        draft.set_condition(ConditionType.FULL_SIZE, False, ConditionReason.QUEUED, message + says)
        return
    refusal = draft.seen.refusal
    if refusal and refusal.group == name:
        says = f"The API server refuses Workload {name}, which asks for it: {refusal.message}"
        draft.set_condition(
            ConditionType.FULL_SIZE, False, ConditionReason.REQUEST_REFUSED, f"{message} {says}"
        )
        if not replicas.may_ask_again(draft, refusal):
            return
    else:
        draft.set_condition(ConditionType.FULL_SIZE, False, ConditionReason.QUEUED, message)
    pod = next(filter(None, draft.wanted_pods().values()), None)
    more, selector = wanted - size.workers, dict(pod.node_selector if pod else {})
    affinity = None
    if pins.is_pinned(draft) and (pool := draft.config.pool(placement.pool)):
        affinity = replicas.sample_pod(draft, pool)["spec"].get("affinity", {})
    draft.actions.append(
        AskForMore(placement.gang_scheduler, placement.group, name, more, selector, affinity)
    )


def _is_outdated(draft: Draft) -> bool:
    """Whether the user's edits would put the larger job in another queue, pool or kind of pod.

    Room beside this group would then prove nothing. A change to the chart alone is no reason to
    risk the job's admission.
    """
    if draft.placement.spec_digest == pods.spec_digest(draft.spec):
        return False
    pool = pools.if_still_requested(draft, draft.placement.pool)
    return pool is None or not replicas.is_as_asked(draft, pool)


def noting_the_rest(draft: Draft, why: Why) -> Why:
    """Add a note on a withheld scale-up to the message that says why the job waits."""
    size = draft.status.size
    if not (size and is_withheld(draft)):
        return why
    later = f"It asks for the rest of {draft.asked_workers} workers once it trains again."
    return why._replace(
        message=f"{why.message} {_refusal(size).message if size.refused else later}"
    )


def _before_scale_up(draft: Draft) -> Size | None:
    size = draft.status.size
    return size if size and draft.spec.workers > size.workers else None


def spec_to_start_with(draft: Draft) -> AnyJobSpec:
    """Return the spec with the old least size, which holds until a scale-up has found room."""
    spec, size = draft.spec, _before_scale_up(draft)
    return spec.but(min_workers=min(spec.least_workers, size.least)) if size else spec


def tries_a_larger_gang(draft: Draft) -> bool:
    is_gang = schedulers.for_job(draft.spec, draft.config).admits
    return is_gang and _before_scale_up(draft) is not None


def time_the_larger_gang(draft: Draft, wanted: PlacementPods, timeout: float) -> None:
    """Go back to the old size if the larger gang has no room in time.

    The room that was granted may have gone since, or have been quota without nodes.
    """
    placement, size, admission = draft.placement, draft.status.size, draft.admission
    assert size
    if wanted.missing or any(pod.gated for pod in wanted.coming):
        is_short = not (admission and admission.under_way)
    else:
        is_short = any(map(pending_reasons.lacks_room, wanted.coming))
    since = (placement.short_since or draft.now) if is_short else None
    draft.update_placement(short_since=since)
    if since and draft.is_due(after(since, timeout + pending_reasons.time_for_victims(draft))):
        draft.update(placement=None)
        _refuse(draft, size, draft.spec.workers)


def _refuse(draft: Draft, size: Size, workers: int) -> None:
    size = size.but(granted=None, refused=workers)
    draft.update(size=size)
    draft.event(*_refusal(size), warning=True)
    draft.go_on()


def _refusal(size: Size) -> Why:
    return Why(
        ConditionReason.SCALE_UP_REFUSED,
        f"There was no room for {size.refused} workers, so the job goes on with "
        f"{size.workers}. To wait for all {size.refused}, set spec.suspend to true and back.",
    )
