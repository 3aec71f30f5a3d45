"""Keeping as many pods as the spec asks for. Members of a live round are never touched here."""

from datetime import datetime

from mptj_api.protocol.up import Ending
from mptj_api.reasons import Reason
from mptj_api.recovery.causes import NODE_FAULTS, Outcome, is_shared
from mptj_api.status.conditions import ConditionReason
from mptj_operator.config import Json, Pool
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.gang import queueing
from mptj_operator.planning.nodes import bans, memory, pools
from mptj_operator.planning.nodes.pools import Option
from mptj_operator.planning.pods.pending_reasons import PlacementPods, obstacle
from mptj_operator.planning.round import decisions, members
from mptj_operator.resources import pods
from mptj_operator.resources.affinity import NODE_LABEL, node_label
from mptj_operator.state.actions import CreatePod, LabelNode
from mptj_operator.state.observation import Refusal
from mptj_operator.state.pod import Pod

REFUSAL_RETRY_SECONDS = 5
OUTDATED = "The pods' settings have changed, so all are replaced when this round ends."
_MOST_STUCK_STARTS = 3
"""After so many stuck starts with no round between, the nodes are not the likely cause."""


def spares(draft: Draft) -> dict[int, Pod | None]:
    """Return the wanted pods that are in no round, by serial."""
    current = draft.status.current
    members = {member.name for member in current.members} if current else set()
    return {
        n: pod for n, pod in draft.wanted_pods().items() if draft.job.pod_name(n) not in members
    }


def held_back(draft: Draft) -> bool:
    """Whether a back-off, or a rest between tries for room, is still running."""
    return bool(draft.status.not_before) and not draft.is_due(draft.status.not_before)


def clear_away(draft: Draft) -> None:
    """Retire spare pods that will never train, and judge those that died trying to start."""
    banned = draft.status.recovery.banned_nodes
    never_started = []
    for pod in filter(None, spares(draft).values()):
        replace_at = _replacement_time(draft, pod)
        is_misplaced = pod.node in banned or memory.ask_for_less(draft, pod)
        # A pod with a roster was in a round, and its failure was counted with that round.
        if pod.dead and not (pod.roster or pod.deleting or pod.gone):
            never_started.append(pod)
        elif pod.dead or pod.deleting or is_misplaced or draft.is_due(replace_at):
            draft.retire(pod.serial)
    if never_started:
        _judge_pods_that_never_started(draft, never_started)


def _replacement_time(draft: Draft, pod: Pod) -> datetime | None:
    """Return when to give up on a pod whose node is not ready, or is about to go.

    When all nodes seem lost, as after an outage of the control plane, Kubernetes taints none and
    goes on placing pods there. A new pod gets some time, or replacing it would never end.
    """
    node = draft.seen.nodes.get(pod.node)
    if node and node.leaving_taint_for(pod):
        return draft.now
    if node is None or node.ready:
        return None
    if pod.roster:
        return draft.now
    return after(pod.placed_at or pod.created, draft.config.timing.placement)


def _outcome(draft: Draft, pod: Pod) -> Outcome:
    why = members.disruption(draft.seen, pod) or members.death(draft.seen, pod)
    reason, message = why or (Reason.CRASHED, "")
    if reason in (Reason.OUT_OF_MEMORY, Reason.STOPPED):
        # Before any round, a kill for memory or a clean exit counts as a crash.
        reason = Reason.CRASHED
    ending = Ending(round=0, reason=reason, message=message, time=draft.now.timestamp())
    return Outcome(ending, pod.name, pod.node)


def _judge_pods_that_never_started(draft: Draft, dead: list[Pod]) -> None:
    status = draft.status
    if status.current:
        # A spare must not spend the failures of a round that is doing well. One that crashed
        # keeps its place, and holds no GPU, until the round is over.
        counted = (Reason.CRASHED, Reason.EVICTED_FOR_USAGE)
        dead = [pod for pod in dead if _outcome(draft, pod).ending.reason not in counted]
        if not dead:
            return
    outcomes = [_outcome(draft, pod) for pod in dead]
    decision = decisions.decide(draft, outcomes)
    told = None
    if all(pod.serial < status.counted_serial for pod in dead):
        draft.update(recovery=status.recovery.but(faulty_nodes=decision.ledger.faulty_nodes))
    elif status.current and decision.verdict == "fail":
        return
    else:
        told = decision.cause.worker
        _tell_of_failure(draft, decision.cause, decision.response)
        draft.update(counted_serial=status.next_serial)
        decisions.carry_out(draft, decision)
    early = (each for each, pod in zip(outcomes, dead, strict=True) if members.early_fault(pod))
    faults = [each for each in early if each.ending.reason in NODE_FAULTS]
    for fault in (each for each in faults if each.worker != told):
        _tell_of_failure(draft, fault, "The job leaves that node.")
    found = {each.node: each.ending.reason.value for each in faults}
    for node in sorted({*decision.ledger.faulty_nodes} - {*status.recovery.faulty_nodes}):
        bans.impose(draft, [node], found.get(node, bans.NO_GPU_OFFERED))
    draft.retire(*(pod.serial for pod in dead))


def _tell_of_failure(draft: Draft, cause: Outcome, response: str) -> None:
    text = f"A worker did not start. {decisions.describe_cause(cause)} {response}"
    draft.event("WorkerFailed", text, warning=True)


def try_elsewhere(draft: Draft, option: Option, stuck: list[Pod], up: list[Pod]) -> bool:
    """Move stuck pods to other nodes, if their nodes may be the cause. Returns whether it did."""
    ledger, nodes = draft.status.recovery, {pod.node for pod in stuck}
    obstacles = {why.reason for why in map(obstacle, stuck) if why}
    of_the_job = obstacles - {ConditionReason.IMAGE_UNAVAILABLE} or not (up or draft.status.round)
    is_common = is_shared(nodes, {pod.node for pod in (*stuck, *up)})
    elsewhere = option.pool.autoscaled or bans.usable_nodes(draft, option.pool.name) - nodes
    if of_the_job or is_common or not elsewhere or ledger.stuck_starts >= _MOST_STUCK_STARTS:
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


def trim(draft: Draft) -> None:
    """Retire the spares beyond `spec.workers`, and the extra ones that `minWorkers` now needs."""
    most = draft.spec.workers + (draft.status.successor is not None)
    extra = [serial for serial, pod in draft.wanted_pods().items() if pod and pod.is_extra]
    _keep_at_most(draft, extra, most - draft.spec.least_workers)
    _keep_at_most(draft, list(draft.wanted_pods()), most)


def _keep_at_most(draft: Draft, serials: list[int], most: int) -> None:
    """Retire spares among these pods, the least advanced and the newest first."""
    if (excess := len(serials) - most) > 0:
        pods_by_serial = spares(draft)

        def worth(serial: int) -> tuple[bool, bool, int]:
            pod = pods_by_serial[serial]
            return bool(pod and pod.up), bool(pod and pod.node and not pod.dead), -serial

        draft.retire(*sorted(pods_by_serial.keys() & serials, key=worth)[:excess])


def want_enough(draft: Draft) -> None:
    """Add pods with fresh names to the placement, up to `spec.workers`."""
    want(draft, draft.spec.workers - len(draft.placement.serials))


def want(draft: Draft, count: int) -> range:
    """Add `count` pods to the placement, and return their serials."""
    placement = draft.placement
    fresh = range(draft.status.next_serial, draft.status.next_serial + count)
    if fresh:
        draft.update_placement(serials=[*placement.serials, *fresh])
        draft.update(next_serial=fresh.stop)
    return fresh


def may_ask_again(draft: Draft, refusal: Refusal) -> bool:
    """Whether the wait after the API server's refusal is over."""
    return draft.is_due(after(refusal.time, REFUSAL_RETRY_SECONDS))


def sample_pod(draft: Draft, pool: Pool) -> Json:
    """Return a pod as the placement would have it built now, for a rule to inspect."""
    (pod,) = pods.build(draft.job, draft.status, draft.config, pool, [0])
    return pod


def create_missing(draft: Draft, option: Option) -> None:
    """Create the wanted pods that don't exist, and the gang scheduler's group for them."""
    placement, scheduler = draft.placement, draft.scheduler
    absent = [serial for serial, pod in spares(draft).items() if pod is None]
    if (refusal := PlacementPods.of(draft).refusal) and not may_ask_again(draft, refusal):
        absent = []
    held = queueing.predecessors(draft)
    queueing.remove_stuck(draft, held)
    absent = absent[len(held) :]
    is_edited = draft.job.status.observed_generation != draft.job.generation
    if not (absent or (scheduler.name and is_edited)):
        return
    avoided = bans.heed_others(draft, option.pool.name) if absent else []
    if scheduler.admits and all(pod.gone for pod in queueing.group_pods(draft)):
        draft.update_placement(ruled_out_nodes=draft.status.ruled_out_nodes)
    serials = absent or placement.serials[:1]
    bodies = pods.build(draft.job, draft.status, draft.config, option.pool, serials, avoided)
    if group := scheduler.pod_group(draft.job, draft.config, placement, option.least, bodies[0]):
        draft.actions.append(group)
    if absent:
        bodies = _with_priorities(draft, option, bodies)
        mebibytes = memory.request_mebibytes(draft)
        draft.actions += [*_labels_for_bans(draft), *(CreatePod(b, mebibytes) for b in bodies)]


def _with_priorities(draft: Draft, option: Option, bodies: list[Json]) -> list[Json]:
    """Give new pods the extra workers' priority, once `minWorkers` pods have the job's own."""
    if not (lower := draft.spec.scheduling.extra_workers_priority_class_name):
        return bodies
    straggler = draft.round.straggler if draft.status.successor is not None else None
    staying = (p for p in draft.wanted_pods().values() if p and not p.is_extra)
    own = sum(not (straggler and pod.name == straggler.worker) for pod in staying)
    needed = max(0, max(option.least, draft.spec.least_workers) - own)
    return [*bodies[:needed], *(pods.as_extra(body, lower) for body in bodies[needed:])]


def _labels_for_bans(draft: Draft) -> list[LabelNode]:
    nodes = draft.seen.nodes
    return [
        LabelNode(name, {NODE_LABEL: node_label(name)})
        for name in (draft.status.ruled_out_nodes if draft.config.bad_nodes.label else ())
        if name in nodes and nodes[name].labels.get(NODE_LABEL) != node_label(name)
    ]


def current_option(draft: Draft) -> Option | None:
    """Return the placement's option, if a pod that is made now could join its other pods."""
    able = pools.options(draft.spec, draft.config)
    return option_among(draft, able) if isinstance(able, list) else None


def option_among(draft: Draft, able: list[Option]) -> Option | None:
    """Return the placement's option among these, unless its pods' settings have changed."""
    placement = draft.status.placement
    option = next((o for o in able if placement and o.pool.name == placement.pool), None)
    return option if option and is_as_asked(draft, option.pool) else None


def is_as_asked(draft: Draft, pool: Pool) -> bool:
    """Whether a pod made now would be like the placement's others."""
    digest = pods.pod_digest(draft.spec, draft.status, draft.config, pool)
    return digest == draft.placement.pod_digest
