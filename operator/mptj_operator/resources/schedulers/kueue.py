"""Kueue, which admits a group of plain pods through a Workload that it makes itself."""

from mptj_api.spec import JobSpec
from mptj_api.status import JobStatus, Placement
from mptj_operator.config import Config, Json, Pool
from mptj_operator.resources.schedulers.base import GroupResource, Scheduler, queue_of
from mptj_operator.state.actions import PatchPod
from mptj_operator.state.pod import Explanation, Pod

GROUP_NAME_LABEL = "kueue.x-k8s.io/pod-group-name"
RETRIABLE_ANNOTATION = "kueue.x-k8s.io/retriable-in-group"


class Kueue(Scheduler):
    name = "kueue"
    group_resource = GroupResource("kueue.x-k8s.io", "workloads")
    elastic = False

    def takes(self, spec: JobSpec, config: Config) -> bool:
        """Kueue knows only jobs that name a queue."""
        return bool(queue_of(spec, config))

    def pod_marks(self, spec: JobSpec, config: Config, placement: Placement) -> Json:
        labels = {
            "kueue.x-k8s.io/queue-name": queue_of(spec, config),
            GROUP_NAME_LABEL: placement.group,
        }
        annotations = {"kueue.x-k8s.io/pod-group-total-count": str(spec.workers)}
        return {"metadata": {"labels": labels, "annotations": annotations}}

    def fixed_settings(
        self, spec: JobSpec, status: JobStatus, config: Config, pool: Pool
    ) -> list[object]:
        """Kueue admits a group of one size, and takes a replacement only if it is placed alike."""
        return [
            spec.workers,
            queue_of(spec, config),
            status.recovery.avoided_nodes,
            status.recovery.faulty_nodes,
            pool.model_dump(mode="json", exclude_defaults=True),
        ]

    def group_survives_without(self, pod: Pod | None) -> bool:
        """Kueue admits a replacement only for a pod that failed; any other it deletes as excess."""
        if pod is None or pod.disruption:
            return False
        return pod.phase == "Failed" or bool(pod.exit and pod.exit.code)

    def release(self, pod: Pod) -> PatchPod | None:
        """Tell Kueue that no replacement will come."""
        patch = {"metadata": {"annotations": {RETRIABLE_ANNOTATION: "false"}}}
        return PatchPod(pod, patch) if pod.retriable else None

    def group_of(self, metadata: Json) -> str | None:
        group: str | None = metadata.get("labels", {}).get(GROUP_NAME_LABEL)
        return group

    def awaits_replacement(self, metadata: Json) -> bool:
        return bool(metadata.get("annotations", {}).get(RETRIABLE_ANNOTATION) != "false")

    def preemption(self, conditions: Json) -> Explanation | None:
        target = conditions.get("TerminationTarget", {})
        if target.get("status") != "True":
            return None
        return Explanation("PreemptionByScheduler", target.get("message", ""))

    def why_gated(self, pod: Pod, queue: str) -> Explanation:
        return Explanation(
            "Queued",
            f"Waiting for Kueue to admit the job from queue {queue}. "
            f"`kubectl describe workload {pod.group}` says what it lacks.",
        )


KUEUE = Kueue()
