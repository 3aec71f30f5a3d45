"""A scale-up that finds no room must leave the job able to train at its old size.

An admitted gang has one size. It trains on while it asks for the further workers, and gives up
its admission only when there is room for them.
"""

from mptj_api.spec import AnyJobSpec
from mptj_api.status import Placement, Size
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.nodes import pools
from mptj_operator.planning.pods import pending_reasons, replicas
from mptj_operator.planning.pods.pending_reasons import PlacementPods
from mptj_operator.resources import pods, schedulers
from mptj_operator.state.actions import AskForMore
from mptj_operator.state.pod import Explanation


def remember(draft: Draft) -> None:
    status, spec, current = draft.status, draft.spec, draft.status.current
    size, placement, wanted = status.size, status.placement, draft.seen.job.spec.workers
    if size and wanted not in (size.granted, size.refused):
        size = size.but(granted=None, refused=None)
    if current and current.asked_workers == spec.workers and status.workers >= spec.least_workers:
        assert placement
        size = Size(
            workers=spec.workers,
            least=spec.least_workers,
            group=placement.group if schedulers.named(placement.gang_scheduler).admits else None,
            granted=size and size.granted,
            refused=size and size.refused,
        )
    draft.update(size=size)
    if placement and placement.asking:
        # It could take some of the room that the job needs to be admitted again.
        is_evicted = draft.admission and not draft.admission.reserved
        if is_evicted or placement.asking != _name_of_request(draft):
            draft.update_placement(asking=None)


def _name_of_request(draft: Draft) -> str:
    assert draft.status.placement
    return f"{draft.status.placement.group}-to-{draft.seen.job.spec.workers}"


def is_withheld(draft: Draft) -> bool:
    return draft.seen.job.spec.workers > draft.spec.workers


def ask(draft: Draft) -> None:
    """During a round whose scale-up is withheld."""
    size, placement, wanted = draft.status.size, draft.status.placement, draft.seen.job.spec.workers
    assert size
    assert placement
    assert placement.gang_scheduler
    if size.refused:
        draft.set_condition("FullSize", False, *_refusal(size))
        return
    name, said = _name_of_request(draft), draft.seen.admission
    answer = said if said and said.group == name else None
    if (answer and answer.reserved) or _is_outdated(draft, placement):
        draft.update(size=size.but(granted=wanted))
        draft.go_on()
        return
    draft.update_placement(spec_digest=pods.spec_digest(draft.spec))  # Any edit was harmless.
    if placement.asking != name:
        draft.update_placement(asking=name)
        draft.go_on()
    message = f"Training on {size.workers} workers until the queue has room for {wanted}."
    if answer:
        says = f" It says: {answer.message}" if answer.message else ""
        draft.set_condition("FullSize", False, "Queued", message + says)
        return
    refusal = draft.seen.refusal
    if refusal and refusal.group == name:
        says = f"The API server refuses Workload {name}, which asks for it: {refusal.message}"
        draft.set_condition("FullSize", False, "RequestRefused", f"{message} {says}")
        if not replicas.may_ask_again(draft, refusal):
            return
    else:
        draft.set_condition("FullSize", False, "Queued", message)
    pod = next(filter(None, draft.wanted_pods().values()), None)
    more, selector = wanted - size.workers, dict(pod.node_selector if pod else {})
    draft.actions.append(
        AskForMore(placement.gang_scheduler, placement.group, name, more, selector)
    )


def _is_outdated(draft: Draft, placement: Placement) -> bool:
    """Room beside this group would say nothing of another queue, pool or kind of pod.

    A change to the chart alone is no reason to risk the job's admission.
    """
    if placement.spec_digest == pods.spec_digest(draft.spec):
        return False
    pool = pools.if_still_requested(draft, placement.pool)
    return pool is None or not replicas.is_as_asked(draft, placement, pool)


def noting_the_rest(draft: Draft, why: Explanation) -> Explanation:
    """Why the job waits, between rounds."""
    size = draft.status.size
    if not (size and is_withheld(draft)):
        return why
    later = f"It asks for the rest of {draft.seen.job.spec.workers} workers once it trains again."
    return why._replace(
        message=f"{why.message} {_refusal(size).message if size.refused else later}"
    )


def _before_scale_up(draft: Draft) -> Size | None:
    size = draft.status.size
    return size if size and draft.spec.workers > size.workers else None


def spec_to_start_with(draft: Draft) -> AnyJobSpec:
    """Until a scale-up has found room, the job may start as small as it could before."""
    spec, size = draft.spec, _before_scale_up(draft)
    return spec.but(min_workers=min(spec.least_workers, size.least)) if size else spec


def tries_a_larger_gang(draft: Draft) -> bool:
    elastic = schedulers.for_job(draft.spec, draft.config).elastic
    return not elastic and _before_scale_up(draft) is not None


def time_the_larger_gang(draft: Draft, wanted: PlacementPods, timeout: float) -> None:
    """The room may have gone since, or be in quota alone."""
    placement, size, admission = draft.status.placement, draft.status.size, draft.admission
    assert placement
    assert size
    if wanted.missing or any(pod.gated for pod in wanted.coming):
        is_short = not (admission and admission.under_way)
    else:
        is_short = any(map(pending_reasons.lacks_room, wanted.coming))
    since = (placement.short_since or draft.now) if is_short else None
    draft.update_placement(short_since=since)
    deadline = since and after(since, timeout)
    draft.wake_at(deadline)
    if draft.has_come(deadline):
        size = size.but(granted=None, refused=draft.spec.workers)
        draft.update(placement=None, size=size)
        draft.event(*_refusal(size), warning=True)
        draft.go_on()


def _refusal(size: Size) -> Explanation:
    return Explanation(
        "ScaleUpRefused",
        f"There was no room for {size.refused} workers, so the job goes on with "
        f"{size.workers}. To wait for all {size.refused}, set spec.suspend to true and back.",
    )
