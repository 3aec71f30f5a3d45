"""What the operator asks of a scheduler."""

from typing import NamedTuple

from mptj_api.spec import AnyJobSpec
from mptj_api.status import JobStatus, Placement
from mptj_operator.config import Config, Json, Pool
from mptj_operator.state.actions import ApplyPodGroup, AskForMore, PatchPod
from mptj_operator.state.job import Job
from mptj_operator.state.observation import Admission
from mptj_operator.state.pod import Explanation, Pod

DEACTIVATED = "Deactivated"
"""The reason of a group that a person has stopped, and may start again."""


class GroupResource(NamedTuple):
    """The kind of object by which a gang scheduler knows a group of pods."""

    api_group: str
    plural: str
    version: str | None = None
    """None for whichever the API server prefers."""


def queue_of(spec: AnyJobSpec, config: Config) -> str:
    return spec.scheduling.queue or config.default_queue


class Scheduler:
    """Kubernetes' own, which places pods one by one. A gang scheduler overrides what differs."""

    name: str | None = None
    """As in the chart's `gangScheduler`."""
    group_resource: GroupResource | None = None
    elastic = True
    """Whether a round may have fewer workers than the job has pods."""
    admits = False
    """Whether it gates a group's pods until it has chosen quota and a kind of node for them."""

    def takes(self, spec: AnyJobSpec, config: Config) -> bool:
        """Whether it schedules this job, given that the chart selects it."""
        return True

    def pod_marks(self, spec: AnyJobSpec, config: Config, placement: Placement) -> Json:
        """What hands a pod to it, to merge over the pod."""
        return {}

    def lone_pod_marks(self, spec: AnyJobSpec, config: Config, placement: Placement) -> Json:
        """The same for a pod that queues beside an admitted group, to join it later."""
        raise NotImplementedError

    def join(self, pod: Pod, size: int) -> PatchPod:
        """What puts such a pod in its group."""
        raise NotImplementedError

    def lone_group_selector(self, pod_uid: str) -> str:
        """By which labels to find the object that it made for such a pod."""
        raise NotImplementedError

    def pod_group(
        self, job: Job, config: Config, placement: Placement, least: int, pod: Json | None = None
    ) -> ApplyPodGroup | None:
        """An object that must exist before the pods do. `pod` is one of those."""
        return None

    def fixed_settings(
        self, spec: AnyJobSpec, status: JobStatus, config: Config, pool: Pool
    ) -> list[object]:
        """Further settings in which the pods of one group must not differ."""
        return []

    def group_survives_without(self, pod: Pod | None) -> bool:
        """Whether the group lives on when this pod is retired from it."""
        return True

    def holds_a_place(self, pod: Pod) -> bool:
        """Whether a retired pod still counts toward the group's size."""
        return False

    def disown(self, pod: Pod) -> PatchPod | None:
        """What lets a deleted pod vanish without its consent."""
        return None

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

    def deactivation(self, conditions: Json) -> Explanation | None:
        """What they say, if it has stopped the group and will not queue it again."""
        return None

    def queue_of_lone_pod(self, metadata: Json) -> str | None:
        """The queue, which may be empty, of a pod that it manages outside any group."""
        return None

    def admission(self, group: Json) -> Admission | None:
        """What its object for the group says."""
        return None

    def request_for_more(self, group: Json, ask: AskForMore) -> Json:
        """An object like the group's, that queues for further workers and has no pods."""
        raise NotImplementedError

    def why_gated(self, pod: Pod, queue: str) -> Explanation:
        return Explanation(
            "Queued", "The pods have scheduling gates. Ask the owner of the gates to lift them."
        )

    def why_none_placed(self, pod: Pod, queue: str) -> Explanation | None:
        """None where the pod's own condition tells."""
        return None
