"""Expiring a job's marks against nodes, which are milder than bans. Faults far apart are chance."""

from collections.abc import Iterable

from mptj_operator.planning.draft import Draft, after

SECONDS = 12 * 3600
_LISTS = (
    "failed_first_nodes",
    "bad_peer_access_nodes",
    "broken_link_nodes",
    "avoided_nodes",
    "slow_nodes",
)


def renew(draft: Draft, nodes: Iterable[str]) -> None:
    """Restart the term of each of these nodes that the ledger has a mark against."""
    ledger, until = draft.status.recovery, after(draft.now.replace(microsecond=0), SECONDS)
    terms = ledger.marked_until | dict.fromkeys(sorted(_marked(draft).intersection(nodes)), until)
    draft.update(recovery=ledger.but(marked_until=terms))


def keep_time(draft: Draft) -> None:
    """Give each new mark its term, and drop the marks whose term is over."""
    marked = _marked(draft)
    if not (marked or draft.status.recovery.marked_until):
        return
    renew(draft, marked - draft.status.recovery.marked_until.keys())
    ledger = draft.status.recovery
    terms = {
        node: until
        for node, until in ledger.marked_until.items()
        if node in marked and not draft.is_due(until)
    }
    lists = {name: [node for node in getattr(ledger, name) if node in terms] for name in _LISTS}
    draft.update(recovery=ledger.model_copy(update={"marked_until": terms, **lists}))


def _marked(draft: Draft) -> set[str]:
    return {node for name in _LISTS for node in getattr(draft.status.recovery, name)}
