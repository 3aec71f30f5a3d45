"""Why a job's pods are not all up, and what the user can do about it."""

import re
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus

from mptj_api.status.conditions import ConditionReason
from mptj_operator.config import Pool
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.gang import flavors, queueing
from mptj_operator.planning.nodes import bans, pools
from mptj_operator.resources import network_policy, schedulers
from mptj_operator.resources.schedulers.base import queue_of
from mptj_operator.state.actions import Why
from mptj_operator.state.observation import Refusal
from mptj_operator.state.pod import Pod

_IMAGE = re.compile("Image|Registry|SignatureValidation")
_CLAIM = re.compile(
    r'persistentvolumeclaim "[^"]*" (not found|is being deleted)|unbound immediate Persistent'
)
_SCHEDULER_ASIDES = re.compile(" no new claims to deallocate| preemption:")
_DENIED_BY_POLICY = re.compile("(ValidatingAdmissionPolicy|admission webhook) .* denied")
_OF_KARPENTER = "karpenter.sh/nodepool"
_BUSY = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class PlacementPods:
    """The pods of a placement, by how far they have come."""

    up: list[Pod]
    coming: list[Pod]
    """The pods that are neither up nor dead."""
    missing: int
    """How many pods have not been created yet."""
    refusal: Refusal | None

    @classmethod
    def of(cls, draft: Draft) -> "PlacementPods":
        wanted = list(draft.wanted_pods().values())
        alive = [pod for pod in wanted if pod and not pod.dead]
        missing = sum(pod is None for pod in wanted)
        refusal, placement = draft.seen.refusal, draft.status.placement
        applies = missing and refusal and placement and refusal.group == placement.group
        return cls(
            up=[pod for pod in alive if pod.up],
            coming=[pod for pod in alive if not pod.up],
            missing=missing,
            refusal=refusal if applies else None,
        )

    @property
    def placed(self) -> int:
        return len(self.up) + sum(bool(pod.node) for pod in self.coming)

    @property
    def settled(self) -> bool:
        """Whether no more pods are about to come up."""
        stuck = all(lacks_room(pod) or obstacle(pod) for pod in self.coming)
        return stuck and (not self.missing or self.refusal is not None)


def lacks_claim(pod: Pod) -> bool:
    return bool(pod.unschedulable and _CLAIM.search(pod.unschedulable))


def lacks_room(pod: Pod) -> bool:
    return pod.unschedulable is not None or (pod.gated and pod.queued_alone is not None)


def waits_for_others(pod: Pod, wanted: PlacementPods) -> bool:
    """Whether the pod waits for a claim or a queue, so that giving up would not help.

    Pods that queue one by one are excepted once some hold GPUs.
    """
    return lacks_claim(pod) or (pod.gated and (pod.queued_alone is None or not wanted.placed))


def time_for_victims(draft: Draft) -> int:
    """Return how much longer to wait for room, while pods that the job has preempted are ending."""
    has_won = any(pod.nominated and not pod.node for pod in PlacementPods.of(draft).coming)
    return draft.spec.recovery.startup_timeout_seconds if has_won else 0


def wrong_flavor(draft: Draft, pool: Pool, wanted: PlacementPods) -> dict[str, str]:
    """Return the labels that a gang scheduler has confined the pods to, and the pool lacks."""
    pod = next((pod for pod in wanted.coming if pod.unschedulable is not None), None)
    admitted = pod and not wanted.placed and schedulers.named(pod.gang_scheduler).admits
    return flavors.wrong_labels(draft, pool, pod) if pod and admitted else {}


def starting_since(pod: Pod) -> datetime | None:
    """Return when the pod's start-up timeout began. It covers a wait for a claim, not for room."""
    return pod.created if lacks_claim(pod) else pod.placed_at


def is_invalid(refusal: Refusal) -> bool:
    """Whether the pod itself is at fault, so that asking again is no use."""
    malformed = refusal.code in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
    # Admission policies and webhooks answer with these codes too, and may change their minds.
    malformed &= not _DENIED_BY_POLICY.search(refusal.message)
    return malformed or "violates PodSecurity" in refusal.message


def explain(draft: Draft, pool: Pool, wanted: PlacementPods) -> Why:
    """Return the obstacle that most needs the user's attention."""
    if note := next(filter(None, map(obstacle, wanted.coming)), None):
        return note
    if wanted.refusal:
        return _refused(draft, wanted.refusal)
    queue = queue_of(draft.spec, draft.config) or "default"
    if pod := next((pod for pod in wanted.coming if pod.gated), None):
        return _gated(draft, pod, queue)
    if wrong := wrong_flavor(draft, pool, wanted):
        return Why(
            ConditionReason.WRONG_FLAVOR,
            f"Queue {queue} admitted the job for nodes with {_listed(wrong)}, and pool {pool.name} "
            "has none. It will queue again for another flavor. Name a pool that the queue covers.",
        )
    if pod := next((pod for pod in wanted.coming if pod.unschedulable is not None), None):
        return _unplaced(draft, pool, wanted, pod, queue)
    if unseen := _unseen(draft, pool, wanted):
        return unseen
    if wanted.missing and (held := queueing.predecessors(draft)):
        return Why(ConditionReason.STARTING, f"Replacing {held[0].name}, once it has ended.")
    return _starting(draft, pool, wanted)


def _starting(draft: Draft, pool: Pool, wanted: PlacementPods) -> Why:
    # A new pod counts as starting until its first round, or each would cost a write as it came up.
    kept = sum(pod.roster is not None for pod in wanted.up)
    new = max(draft.spec.workers - kept, 1)
    note = f"Starting {new} pod{'s' * (new > 1)} in pool {pool.name}"
    return Why(ConditionReason.STARTING, f"{note}, and keeping {kept}." if kept else f"{note}.")


def _listed(labels: dict[str, str]) -> str:
    return ", ".join(f"{key}={value}" for key, value in sorted(labels.items()))


def _gated(draft: Draft, pod: Pod, queue: str) -> Why:
    if pod.queued_alone is not None and draft.spec.workers > 1:
        return Why(
            ConditionReason.QUEUED_ALONE,
            "Kueue queues this namespace's pods one by one, so the job may get only some of its "
            "workers. Set the chart's gangScheduler to kueue, and name a queue in "
            "spec.scheduling.queue.",
        )
    why = schedulers.for_job(draft.spec, draft.config).why_gated(pod, queue)
    said = draft.admission and draft.admission.message
    return why._replace(message=f"{why.message} It says: {said}") if said else why


def _unseen(draft: Draft, pool: Pool, wanted: PlacementPods) -> Why | None:
    """Blame the scheduler if it has said nothing of a pod. A working one answers in seconds."""
    pod = next((pod for pod in wanted.coming if pod.unseen_by), None)
    due = after(pod.ungated_at or pod.created, draft.config.timing.placement) if pod else None
    if pod is None or not draft.is_due(due):
        return None
    cure = "Check that it is installed and running."
    if template := pool.resources.gpu_claim_template:
        cure = f"Check that it runs, and that the namespace has ResourceClaimTemplate {template}."
    note = f"Scheduler {pod.unseen_by} has not looked at the pods. {cure}"
    return Why(ConditionReason.NO_SCHEDULER, note)


def obstacle(pod: Pod) -> Why | None:
    """Return what keeps one pod from starting, other than room."""
    if said := _CLAIM.search(pod.unschedulable or ""):
        what = said[0] if said[1] else "a claim is not bound"
        return Why(
            ConditionReason.CLAIM_UNAVAILABLE,
            f"The pods can't be placed: {what}. Create the claim in the job's namespace, with a "
            "ReadWriteMany class for several workers; `kubectl describe pvc` shows its state.",
        )
    if not pod.waiting or pod.waiting.reason in _BUSY:
        return None
    said_by_kubelet = f"{pod.name}: {pod.waiting.message or pod.waiting.reason}."
    if _IMAGE.search(pod.waiting.reason):
        cure = "Check spec.image or the chart's trainer.image, and the pull secrets."
        return Why(ConditionReason.IMAGE_UNAVAILABLE, f"{said_by_kubelet} {cure}")
    cure = "Create what is missing, or mend spec.env, spec.envFrom or spec.podTemplate."
    return Why(ConditionReason.CONTAINER_CONFIG, f"{said_by_kubelet} {cure}")


def _refused(draft: Draft, refusal: Refusal) -> Why:
    if "quota" not in refusal.message or refusal.message.startswith(network_policy.REFUSED):
        cure = "Create what is missing, or change the spec; the operator keeps trying."
        return Why(ConditionReason.POD_REFUSED, f"The API server says: {refusal.message}. {cure}")
    # The figures in use change with every pod in the namespace, and would cost a write each time.
    said = refusal.message.partition("forbidden: ")[2].partition(", used:")[0] or refusal.message
    return Why(
        ConditionReason.QUOTA_EXCEEDED,
        f"A ResourceQuota in {draft.job.key.namespace} refuses a pod: {said}. Wait for other jobs, "
        "lower spec.workers or spec.minWorkers, set spec.resources, or have the quota raised.",
    )


def _unplaced(draft: Draft, pool: Pool, wanted: PlacementPods, pod: Pod, queue: str) -> Why:
    if not pools.has_nodes(draft, pool):
        cure = (
            "The autoscaler should add some; if it does not, see its Events."
            if pool.autoscaled
            else "Add nodes, name another pool in spec.pools or, if an autoscaler can add them, "
            "mark the pool `autoscaled` in the chart's values."
        )
        if refusal := pools.refusal_beside_nodes(draft):
            cure += f" Another pool has nodes, but can't run the job. {refusal}"
        cure += _hints(draft, pool, pod)
        note = f"No usable node has the labels of pool {pool.name}. {cure}"
        return Why(ConditionReason.NO_NODES, note)
    queued = schedulers.named(pod.gang_scheduler).why_none_placed(pod, queue)
    if queued and not wanted.placed:
        return queued
    said = _SCHEDULER_ASIDES.split(pod.unschedulable or "")[0][:600]
    banned = ", ".join(
        f"{ban.node} ({ban.reason}) until "
        + ("that clears" if ban.reason == bans.FAILED_CONDITION else f"{ban.until:%H:%M} UTC")
        for ban in draft.status.recovery.bans[-3:]
    )
    return Why(
        ConditionReason.NO_ROOM,
        f"Pool {pool.name} has room for {wanted.placed} of {draft.spec.workers} workers. Wait, "
        f"lower spec.minWorkers, or add to spec.pools. The scheduler says: {said}"
        + (f" Staying off {banned}." if banned else "")
        + _hints(draft, pool, pod),
    )


def _hints(draft: Draft, pool: Pool, pod: Pod) -> str:
    hints, nodes = "", draft.seen.nodes
    if time_for_victims(draft):
        hints += " Other pods have been preempted, and the job waits for them to end."
    is_admitted = schedulers.named(pod.gang_scheduler).admits
    if is_admitted and (chosen := flavors.chosen_labels(draft, pool, pod)):
        hints += f" The queue admitted it for nodes with {_listed(chosen)}."
    banned = (nodes[name] for name in draft.status.recovery.banned_nodes if name in nodes)
    if not draft.config.bad_nodes.label and any(_OF_KARPENTER in node.labels for node in banned):
        hints += " Karpenter adds no node for such pods until the chart's badNodes.label is set."
    return hints
