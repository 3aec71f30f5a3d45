"""How each worker's own compute time compares with its peers', at their last logged steps."""

from dataclasses import dataclass

from mptj_api.protocol.figures import Progress
from mptj_api.status.memory import Member
from mptj_operator.planning.draft import Draft

_SLOW = 1.4
_STILL_SLOW = 1.2
_SLOWEST = 1000
"""A cap, since the ratio of two reported times need not be finite."""
_LEAST_SHARE = 0.1
"""The share of a step that a slow worker must cost. Ratios of short times are mostly noise."""
_STEP_TO_FORWARD = 3
"""Only the forward passes are timed, and the backward ones take twice as long."""


@dataclass(frozen=True)
class WorkerPace:
    member: Member
    progress: Progress
    slowdown: float
    """The worker's time over the median worker's, less what its extra tokens could explain."""

    @property
    def lost_share(self) -> float:
        """The share of each step that the job would save if this worker were like the median."""
        step = self.progress.step_seconds
        compute = min(_STEP_TO_FORWARD * (self.progress.compute_seconds or 0), step)
        return compute / step * (1 - 1 / self.slowdown) if step and self.slowdown > 1 else 0

    @property
    def is_slow(self) -> bool:
        return self.slowdown >= _SLOW and self.lost_share >= _LEAST_SHARE

    @property
    def keeps_up(self) -> bool:
        """Whether the worker is well short of slow. The gap keeps it from flipping at the limit."""
        return self.slowdown < _STILL_SLOW or self.lost_share < _LEAST_SHARE / 2

    def is_far_behind(self, other: "WorkerPace") -> bool:
        return self.is_slow and self.slowdown >= _SLOW * other.slowdown


def paces(draft: Draft) -> list[WorkerPace]:
    """Return each member's pace, or nothing unless all report their time and their tokens."""
    told = []
    for member in draft.round.members:
        contact = draft.seen.contacts.get(member.uid)
        report = contact.report if contact and not contact.failing_since else None
        progress = report.progress if report and report.round == draft.status.round else None
        if not (progress and progress.compute_seconds) or progress.compute_tokens is None:
            return []
        told.append((member, progress, progress.compute_seconds, progress.compute_tokens))
    # The low median: with two workers, their mean would be half made of the slow one.
    *_, usual_seconds, usual_tokens = sorted(told, key=lambda each: each[2])[(len(told) - 1) // 2]

    def slowdown(seconds: float, tokens: float) -> float:
        ratio = min(seconds / usual_seconds, _SLOWEST)
        return ratio * (usual_tokens / tokens if tokens > usual_tokens else 1)

    return [WorkerPace(member, progress, slowdown(*own)) for member, progress, *own in told]
