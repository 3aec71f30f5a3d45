"""Suspect steps: telling of each, and leaving a node the second time that it is behind one."""

from collections import Counter

from mptj_api.protocol.up import Ending, Report, SuspectStep
from mptj_api.reasons import Reason
from mptj_api.recovery.causes import Outcome
from mptj_api.recovery.policy import IF_ALL_COMPUTE_WRONGLY
from mptj_api.status import Cause, Member
from mptj_operator.planning.draft import Draft
from mptj_operator.planning.nodes import bans, pools
from mptj_operator.planning.nodes.pools import Option
from mptj_operator.planning.round import progress

TOLD_A_ROUND = 10
"""As many again are told if they name a worker, so that noisy data can't hide those."""
MOST_BANNED = 3
"""With so many banned for wrong results, no more are left for steps that were healed."""
_NODES_REMEMBERED = 32


def record(draft: Draft, reports: list[Report]) -> None:
    assert draft.status.current
    last, members = draft.status.current.last_suspect_step, draft.status.current.members
    heard = dict.fromkeys(each for report in reports for each in report.suspect_steps or ())
    # Each worker's word is the same, and one worker's word twice is no second fault.
    fresh = {(s.step, s.worker): s for s in heard if last is None or s.step > last}
    for suspect in sorted(fresh.values(), key=lambda each: each.step):
        place = suspect.worker
        member = members[place] if place is not None and place < len(members) else None
        _tell(draft, suspect, member)
        if member:
            _blame(draft, suspect, member)


def _tell(draft: Draft, suspect: SuspectStep, member: Member | None) -> None:
    assert draft.status.current
    told = draft.status.current.suspect_steps_told
    if told < TOLD_A_ROUND * (2 if member else 1):
        who = f", {member.name} on {member.node}" if member else ""
        message = f"Step {suspect.step} ({suspect.verdict}{who}): {suspect.message}"
        draft.event("SuspectStep", message, warning=True)
        draft.update_round(suspect_steps_told=told + 1, last_suspect_step=suspect.step)


def _blame(draft: Draft, suspect: SuspectStep, member: Member) -> None:
    ledger, current = draft.status.recovery, draft.status.current
    assert current
    if any(each.node == member.node for each in current.wrong_workers):
        return
    first, node = ledger.wrong_results.get(member.node), draft.seen.nodes.get(member.node)
    if first is None or (node and node.is_repaired_after(first)):
        seen = sorted((ledger.wrong_results | {member.node: draft.now}).items(), key=lambda x: x[1])
        draft.update(recovery=ledger.but(wrong_results=dict(seen[-_NODES_REMEMBERED:])))
        draft.update_round(last_suspect_step=suspect.step)
        return
    if why := _reason_to_stay(draft, member):
        _warn_of_staying(draft, member, why)
        return
    ending = Ending(
        round=draft.status.round,
        reason=Reason.WRONG_RESULT,
        message=f"Step {suspect.step} is the second that this node got wrong.",
        time=draft.now.timestamp(),
    )
    cause = Cause(ending=ending, worker=member.name, node=member.node)
    wrong = [*current.wrong_workers, cause]
    draft.update_round(wrong_workers=wrong, last_suspect_step=suspect.step)


def _reason_to_stay(draft: Draft, member: Member) -> str:
    """Healed steps do the run no harm, so they must not keep it from finishing."""
    assert draft.status.current
    left = {ban.node for ban in draft.status.recovery.bans if ban.reason == Reason.WRONG_RESULT}
    left |= {each.node for each in draft.status.current.wrong_workers}
    if len(left) >= MOST_BANNED:
        return f"it has left {len(left)} nodes for that already. {IF_ALL_COMPUTE_WRONGLY}"
    able = pools.options(draft.spec, draft.config)
    if isinstance(able, list) and any(_would_do(draft, o, {*left, member.node}) for o in able):
        return ""
    return "its pools have too few other nodes. Add one, and have this one tested."


def _would_do(draft: Draft, option: Option, without: set[str]) -> bool:
    """A node is taken to hold as many workers as one does in this round or, on CPUs, all."""
    assert draft.status.current
    pool, sharing = option.pool, Counter(each.node for each in draft.status.current.members)
    each = max(sharing.values()) if pool.name == draft.status.pool else 1
    nodes = len(bans.usable_nodes(draft, pool.name) - without)
    return pool.autoscaled or nodes * (each if pool.gpu else option.least) >= option.least


def _warn_of_staying(draft: Draft, member: Member, why: str) -> None:
    assert draft.status.current
    told = draft.status.current.wrong_nodes_kept
    if member.node not in told and len(told) < TOLD_A_ROUND:
        found = f"{member.node} has computed another step wrongly."
        draft.event("WrongNodeKept", f"{found} The job stays there, since {why}", warning=True)
        draft.update_round(wrong_nodes_kept=[*told, member.node])


def among(draft: Draft, outcomes: list[Outcome]) -> list[Outcome]:
    """The round's outcomes with these faults, which explain why its workers stop."""
    assert draft.status.current
    faults = [Outcome(c.ending, c.worker, c.node) for c in draft.status.current.wrong_workers]
    if not faults or (progress.storage_away(draft) and not outcomes):
        return outcomes
    return [*faults, *(each for each in outcomes if each.ending.reason is not Reason.STOPPED)]
