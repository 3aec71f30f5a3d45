"""Pods that don't start in time on their nodes, though others like them have started."""

from mptj_api.recovery import causes
from mptj_api.status.conditions import ConditionReason
from mptj_operator.planning.draft import Draft
from mptj_operator.planning.nodes import bans, pools
from mptj_operator.planning.pods import pending_reasons
from mptj_operator.state.pod import Pod

MOST_IN_A_ROW = 3
"""After so many stuck starts with no round between, the nodes are not the likely cause."""


def try_elsewhere(draft: Draft, option: pools.Option, stuck: list[Pod], up: list[Pod]) -> bool:
    """Move stuck pods to other nodes, if their nodes may be the cause. Returns whether it did."""
    ledger, nodes = draft.status.recovery, {pod.node for pod in stuck}
    obstacles = {why.reason for why in map(pending_reasons.obstacle, stuck) if why}
    of_the_job = obstacles - {ConditionReason.IMAGE_UNAVAILABLE} or not (up or draft.status.round)
    is_shared = causes.is_shared(nodes, {pod.node for pod in (*stuck, *up)})
    elsewhere = option.pool.autoscaled or bans.usable_nodes(draft, option.pool.name) - nodes
    if of_the_job or is_shared or not elsewhere or ledger.stuck_starts >= MOST_IN_A_ROW:
        return False
    draft.update(recovery=ledger.but(stuck_starts=ledger.stuck_starts + 1))
    bans.impose(draft, nodes, bans.STUCK_POD)
    draft.retire(*(pod.serial for pod in stuck))
    message = (
        f"{stuck[0].name} did not start on {stuck[0].node} within recovery.startupTimeoutSeconds. "
        "Trying another node."
    )
    draft.event("PodStuck", message, warning=True)
    draft.go_on()
    return True
