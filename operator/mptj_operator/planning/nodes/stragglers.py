"""Finding the worker that stays slow, and whether there is another node for it."""

from mptj_api.reasons import Reason
from mptj_api.recovery import replaces_stragglers
from mptj_api.status import Member, Straggler
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.nodes.pace import WorkerPace, paces
from mptj_operator.resources import schedulers

LOOKS = 5
_PATIENCE_SECONDS = (30, 600)
_FORGET_SECONDS = 3600


def watch(draft: Draft) -> WorkerPace | None:
    """The straggler's pace, if there is one and all workers have been heard."""
    current = draft.status.current
    assert current
    if not (everyone := paces(draft)):
        return None
    watched = current.straggler
    own = next((p for p in everyone if watched and p.member.name == watched.worker), None)
    if watched and own and watched.slowdown:
        draft.update_round(straggler=None if own.keeps_up else watched)
        return None if own.keeps_up else own
    steps = [pace.progress.step for pace in everyone]
    # Workers are polled at different times. A look shares no figure with the one before.
    if watched and min(steps) <= watched.step:
        return None
    if not (watched and own and own.is_slow):
        _watch_the_slowest(draft, everyone)
        return None
    watched = watched.but(looks=watched.looks + 1, step=max(steps))
    if watched.looks >= LOOKS and draft.has_come(after(watched.since, _patience(draft, own))):
        watched = watched.but(slowdown=round(own.slowdown, 1))
    draft.update_round(straggler=watched)
    return own if watched.slowdown else None


def _watch_the_slowest(draft: Draft, everyone: list[WorkerPace]) -> None:
    slow = max((p for p in everyone if p.is_slow), key=lambda p: p.slowdown, default=None)
    step = max(pace.progress.step for pace in everyone)
    draft.update_round(straggler=None)
    if slow:
        name, node = slow.member.name, slow.member.node
        draft.update_round(straggler=Straggler(worker=name, node=node, since=draft.now, step=step))
    elif all(pace.keeps_up for pace in everyone):
        _forget_old_replacements(draft)


def _patience(draft: Draft, pace: WorkerPace) -> float:
    """Until the job has lost what a pause would cost. A passing slowness is cheaper to bear."""
    assert draft.status.current
    least, most = _PATIENCE_SECONDS
    return min(max((draft.status.current.startup_seconds or 0) / pace.lost_share, least), most)


def _forget_old_replacements(draft: Draft) -> None:
    ends = (ended.end_time for ended in draft.status.rounds if ended.reason == Reason.STRAGGLER)
    if all(draft.has_come(after(end, _FORGET_SECONDS)) for end in ends):
        draft.update(recovery=draft.status.recovery.but(stragglers_replaced=0, slow_nodes=[]))


def has_spare_node(draft: Draft, members: list[Member]) -> bool:
    """Whether a worker that is let go, with no successor at hand, would soon be back elsewhere.

    Only the scheduler knows what is free. If nothing is, the new pod gets the old one's room,
    unless another job waits for that.
    """
    status, ledger = draft.status, draft.status.recovery
    assert status.placement
    pool, used = status.placement.pool, {member.node for member in members}
    keeps_its_quota = schedulers.named(status.placement.gang_scheduler).admits
    rivals = any(rival.pool == pool and rival.uid != draft.job.uid for rival in draft.seen.rivals)
    came_back = not used.isdisjoint(ledger.slow_nodes)
    if came_back or len(members) < draft.spec.workers or (rivals and not keeps_its_quota):
        return False
    unfit = {*used, *ledger.banned_nodes, *ledger.slow_nodes, *draft.seen.bad_nodes}
    return any(
        pool in node.pools and node.ready and not (node.cordoned or node.leaving_taints)
        for name, node in draft.seen.nodes.items()
        if name not in unfit
    )


def would_replace_at_once(draft: Draft, members: list[Member]) -> bool:
    """A worker that the preflight of a round with these members finds slow."""
    allowed = replaces_stragglers(draft.spec, draft.status.recovery)
    return allowed and len(members) > 1 and has_spare_node(draft, members)
