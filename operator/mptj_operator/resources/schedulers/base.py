"""What the operator asks of a scheduler."""

from typing import NamedTuple

from mptj_api.spec import AnyJobSpec
from mptj_api.status.conditions import ConditionReason
from mptj_api.status.memory import Placement
from mptj_operator.config import Config, Json, Pool
from mptj_operator.state.actions import ApplyPodGroup, AskForMore, PatchPod, Why
from mptj_operator.state.job import Job
from mptj_operator.state.observation import Admission
from mptj_operator.state.pod import Explanation, Pod

DEACTIVATED = ConditionReason.DEACTIVATED
"""The reason of a group that a person has stopped, and may start again."""


class GroupResource(NamedTuple):
    """The kind of object by which a gang scheduler knows a group of pods."""

    api_group: str
    plural: str
    version: str | None = None
    """None stands for whichever the API server prefers."""


def queue_of(spec: AnyJobSpec, config: Config) -> str:
    return spec.scheduling.queue or config.default_queue


class Scheduler:
    """Kubernetes' scheduler, which places pods one by one. A gang scheduler overrides parts."""

    name: str | None = None
    """The name in the chart's `gangScheduler`."""
    group_resource: GroupResource | None = None
    admits = False
    """Whether the scheduler gates a group's pods until it has chosen their quota and flavor. Such a
    group has one size, so every round has all of its pods."""

    def takes(self, spec: AnyJobSpec, config: Config) -> bool:
        """Whether this scheduler takes the job, given that the chart selects it."""
        return True

    def pod_marks(self, spec: AnyJobSpec, config: Config, placement: Placement) -> Json:
        """Return the labels and fields that hand a pod to this scheduler."""
        return {}

    def pod_group(
        self, job: Job, config: Config, placement: Placement, least: int, pod: Json
    ) -> ApplyPodGroup | None:
        """Return an object that must exist before the pods do. `pod` is one of the pods."""
        return None

    def fixed_settings(self, spec: AnyJobSpec, config: Config, pool: Pool) -> list[object]:
        """Return further settings in which the pods of one group must not differ."""
        return []

    def group_survives_without(self, pod: Pod) -> bool:
        """Whether the group lives on when this pod is retired from it."""
        return True

    def holds_a_place(self, pod: Pod) -> bool:
        """Whether a retired pod still counts toward the group's size."""
        return False

    def disown(self, pod: Pod) -> PatchPod | None:
        """Return a patch that lets a deleted pod vanish without the scheduler's consent."""
        return None

    def release(self, pod: Pod) -> PatchPod | None:
        """Return a patch that frees the quota of a finished job's pod."""
        return None

    def group_of(self, metadata: Json) -> str | None:
        """Return the group that a pod's marks put it in."""
        return None

    def awaits_replacement(self, metadata: Json) -> bool:
        """Whether the pod is yet to be released."""
        return True

    def preemption(self, conditions: Json) -> Explanation | None:
        """Return the scheduler's preemption in a pod's conditions, as `PreemptionByScheduler`."""
        return None

    def deactivation(self, conditions: Json) -> Explanation | None:
        """Return why the scheduler has stopped a pod's group, if it will not requeue the group."""
        return None

    def queue_of_lone_pod(self, metadata: Json) -> str | None:
        """Return the queue, which may be empty, of a pod that is managed outside any group."""
        return None

    def admission(self, group: Json) -> Admission | None:
        """Return what the scheduler's object for a group says."""
        return None

    def request_for_more(self, group: Json, ask: AskForMore) -> Json:
        """Return an object like the group's that queues for further workers, and has no pods."""
        raise NotImplementedError

    def why_gated(self, pod: Pod, queue: str) -> Why:
        return Why(
            ConditionReason.QUEUED,
            "The pods have scheduling gates. Ask the owner of the gates to lift them.",
        )

    def why_none_placed(self, pod: Pod, queue: str) -> Why | None:
        """Return why no pod has a node. None if the pod's own condition tells that."""
        return None
