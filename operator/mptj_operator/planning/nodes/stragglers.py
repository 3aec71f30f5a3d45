"""Finding the worker that stays slow, and whether there is another node for it."""

from datetime import datetime

from mptj_api.reasons import Reason
from mptj_api.recovery.policy import replaces_stragglers
from mptj_api.status.memory import Member, Straggler
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.nodes import bans
from mptj_operator.planning.nodes.pace import WorkerPace, paces

LOOKS = 5
"""A look compares the workers' latest paces. So many in a row must find a worker slow."""
_PATIENCE_SECONDS = (30, 600)
_FORGET_SECONDS = 3600


def watch(draft: Draft) -> WorkerPace | None:
    """Compare the workers' paces. Returns a confirmed straggler's, if all were heard."""
    current = draft.round
    if not (everyone := paces(draft)):
        return None
    watched = current.straggler
    own = next((p for p in everyone if watched and p.member.name == watched.worker), None)
    if own and draft.status.successor is None and any(p.is_far_behind(own) for p in everyone):
        _watch_the_slowest(draft, everyone)
        return None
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
    # No timer is set: only a new look can confirm a straggler.
    if watched.looks >= LOOKS and draft.now >= after(watched.since, _patience(draft, own)):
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
    """Return how long slowness is borne: until it has cost as much as a pause would."""
    least, most = _PATIENCE_SECONDS
    return min(max((draft.round.startup_seconds or 0) / pace.lost_share, least), most)


def _remembered_until(draft: Draft) -> datetime | None:
    """Return when the last replacement of a straggler is forgotten, or None if it is already."""
    ends = [ended.end_time for ended in draft.status.rounds if ended.reason == Reason.STRAGGLER]
    until = after(ends[-1], _FORGET_SECONDS) if ends else None
    return until if until and until > draft.now else None


def _forget_old_replacements(draft: Draft) -> None:
    if not _remembered_until(draft):
        ledger = draft.status.recovery
        draft.update(
            recovery=ledger.but(stragglers_replaced=0, slow_nodes=[], successors_withdrawn=0)
        )


def no_room_until(draft: Draft, members: list[Member]) -> datetime | None:
    """Return until when the pool counts as full, because a new pod landed on a slow node."""
    came_back = any(member.node in draft.status.recovery.slow_nodes for member in members)
    return _remembered_until(draft) if came_back else None


def has_spare_node(draft: Draft, members: list[Member]) -> bool:
    """Whether a worker that is let go, with no successor at hand, would soon be back elsewhere.

    Only the scheduler knows what is free. If nothing is, the new pod gets the old one's room,
    unless another job waits for that.
    """
    pool, used = draft.placement.pool, {member.node for member in members}
    rivals = any(rival.pool == pool and rival.uid != draft.job.uid for rival in draft.seen.rivals)
    is_full = no_room_until(draft, members) or (rivals and not draft.scheduler.admits)
    if is_full or len(members) < draft.spec.workers:
        return False
    unfit = {*used, *draft.status.recovery.slow_nodes, *draft.seen.bad_nodes}
    return bool(bans.usable_nodes(draft, pool) - unfit)


def would_replace_at_once(draft: Draft, members: list[Member], least: int) -> bool:
    """Whether the operator would replace a member that the preflight finds slow.

    Any pod may take the room that the member frees, unless that room is in the job's quota.
    """
    allowed = replaces_stragglers(draft.spec, draft.status.recovery)
    can_spare_one = len(members) > (1 if draft.scheduler.admits else least)
    return allowed and can_spare_one and has_spare_node(draft, members)
