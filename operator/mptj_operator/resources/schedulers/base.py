"""What the operator asks of a scheduler."""

from typing import NamedTuple

from mptj_api.spec import JobSpec
from mptj_api.status import JobStatus, Placement
from mptj_operator.config import Config, Json, Pool
from mptj_operator.state.actions import ApplyPodGroup, PatchPod
from mptj_operator.state.job import Job
from mptj_operator.state.pod import Explanation, Pod


class GroupResource(NamedTuple):
    """The kind of object by which a gang scheduler knows a group of pods."""

    api_group: str
    plural: str
    version: str | None = None
    """None for whichever the API server prefers."""


def queue_of(spec: JobSpec, config: Config) -> str:
    return spec.scheduling.queue or config.default_queue


class Scheduler:
    """Kubernetes' own, which places pods one by one. A gang scheduler overrides what differs."""

    name: str | None = None
    """As in the chart's `gangScheduler`."""
    group_resource: GroupResource | None = None
    elastic = True
    """Whether a round may have fewer workers than the job has pods."""

    def takes(self, spec: JobSpec, config: Config) -> bool:
        """Whether it schedules this job, given that the chart selects it."""
        return True

    def pod_marks(self, spec: JobSpec, config: Config, placement: Placement) -> Json:
        """What hands a pod to it, to merge over the pod."""
        return {}

    def pod_group(
        self, job: Job, config: Config, placement: Placement, least: int
    ) -> ApplyPodGroup | None:
        """An object that must exist before the pods do."""
        return None

    def fixed_settings(
        self, spec: JobSpec, status: JobStatus, config: Config, pool: Pool
    ) -> list[object]:
        """Further settings in which the pods of one group must not differ."""
        return []

    def group_survives_without(self, pod: Pod | None) -> bool:
        """Whether the group lives on when this pod is retired from it."""
        return True

    def release(self, pod: Pod) -> PatchPod | None:
        """What frees the quota of a finished job's pod."""
        return None

    def group_of(self, metadata: Json) -> str | None:
        """The group that a pod's marks put it in."""
        return None

    def awaits_replacement(self, metadata: Json) -> bool:
        """Whether the pod is yet to be released."""
        return True

    def preemption(self, conditions: Json) -> Explanation | None:
        """What a pod's conditions say, if it is preempting the pod, as `PreemptionByScheduler`."""
        return None

    def why_gated(self, pod: Pod, queue: str) -> Explanation:
        return Explanation(
            "Queued", "The pods have scheduling gates. Ask the owner of the gates to lift them."
        )

    def why_none_placed(self, pod: Pod, queue: str) -> Explanation | None:
        """None where the pod's own condition tells."""
        return None
