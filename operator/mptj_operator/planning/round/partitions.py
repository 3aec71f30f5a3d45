"""Workers that can't reach each other: choosing the few to do without."""

from collections import defaultdict

from mptj_api.reasons import Reason
from mptj_api.recovery.causes import Outcome, is_shared
from mptj_operator.planning.draft import Draft
from mptj_operator.planning.nodes import bans
from mptj_operator.planning.round.members import MemberState


def cut_off(draft: Draft, states: list[MemberState]) -> list[Outcome]:
    """Return an outcome for one end of each broken link, or none if that would be most nodes.

    A member whose pod or node has gone explains its own links.
    """
    present = {place for place, state in enumerate(states) if not state.fate}
    links: dict[int, set[int]] = defaultdict(set)
    for place in present:
        ending = states[place].ending
        for peer in present.intersection(ending.unreachable if ending else ()) - {place}:
            links[place].add(peer)
            links[peer].add(place)
    ledger, outcomes = draft.status.recovery, []
    signs = {
        place: (
            states[place].ending is None,  # The operator can't hear it either.
            states[place].member.node in ledger.avoided_nodes,
            states[place].member.node in ledger.broken_link_nodes,
            place,
        )
        for place in links
    }
    while any(links.values()):
        place = max(links, key=lambda place: (len(links[place]), signs[place]))
        peers = sorted(links.pop(place))
        outcomes.append(_outcome(draft, states[place], [states[peer] for peer in peers]))
        for peer in peers:
            links[peer].remove(place)
    nodes = {state.member.node for state in states}
    return [] if is_shared({each.node for each in outcomes}, nodes) else outcomes


def _outcome(draft: Draft, state: MemberState, peers: list[MemberState]) -> Outcome:
    first, more = peers[0].member, f" and {len(peers) - 1} more" * (len(peers) > 1)
    message = f"No traffic passes between it and {first.name} on {first.node}{more}."
    return Outcome(draft.ending(Reason.UNREACHABLE, message), state.member.name, state.member.node)


def ban_repeaters(draft: Draft, cut: list[Outcome], states: list[MemberState]) -> None:
    """Ban the nodes that are cut off a second time, unless a worker stays there.

    The first time, the fault may be the pod's alone.
    """
    leaving = {outcome.worker for outcome in cut}
    in_use = {state.member.node for state in states if state.member.name not in leaving}
    again = {outcome.node for outcome in cut}.intersection(draft.status.recovery.avoided_nodes)
    bans.impose(draft, again - in_use, Reason.UNREACHABLE.value)
