"""A plan in the making, which the planner's rules work on."""

from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, Literal

from mptj_api import secrets
from mptj_api.protocol.bounds import tidy_message
from mptj_api.spec import AnyJobSpec
from mptj_api.status import Condition, JobStatus, Phase
from mptj_operator.resources.schedulers.base import queue_of
from mptj_operator.state.actions import Action, JobEvent, Plan
from mptj_operator.state.observation import Admission, Observation
from mptj_operator.state.pod import Explanation, Pod


def after(moment: datetime, seconds: float) -> datetime:
    return moment + timedelta(seconds=seconds)


def with_condition(status: JobStatus, condition: Condition) -> JobStatus:
    """Set a condition. Its transition time moves only when its status does."""
    conditions = {old.type: old for old in status.conditions}
    old = conditions.get(condition.type)
    since = old if old and old.status == condition.status else condition
    moment = since.last_transition_time.replace(microsecond=0)
    conditions[condition.type] = condition.but(last_transition_time=moment)
    return status.but(conditions=list(conditions.values()))


def _spec_in_force(seen: Observation) -> AnyJobSpec:
    """With the queue that was chosen for the job, and less a scale-up that has no room in it."""
    spec, status = seen.job.spec, seen.job.status
    if status.queue and not queue_of(spec, seen.config):
        spec = spec.but(scheduling=spec.scheduling.but(queue=status.queue))
    if not (size := status.size) or spec.workers <= size.workers:
        return spec
    is_admitted = status.placement is not None and status.placement.group == size.group
    if size.refused == spec.workers or (is_admitted and size.granted != spec.workers):
        least = spec.min_workers and min(spec.min_workers, size.workers)
        return spec.but(workers=size.workers, min_workers=least)
    return spec


class Draft:
    """One pass over one job. Rules read `seen`, and add to the plan through these methods."""

    def __init__(self, seen: Observation) -> None:
        self.seen = seen
        self.now = seen.now
        self.config = seen.config
        self.spec = _spec_in_force(seen)
        self.job = replace(seen.job, spec=self.spec)
        self.status = seen.job.status
        self.actions: list[Action] = []
        self._events: list[JobEvent] = []
        self._wake_at: datetime | None = None

    def plan(self) -> Plan:
        return Plan(self.status, tuple(self.actions), tuple(self._events), self._wake_at)

    @property
    def admission(self) -> Admission | None:
        said, placement = self.seen.admission, self.status.placement
        return said if said and placement and said.group == placement.group else None

    def update(self, **changes: Any) -> None:
        self.status = self.status.but(**changes)

    def update_round(self, **changes: Any) -> None:
        assert self.status.current
        self.update(current=self.status.current.but(**changes))

    def update_placement(self, **changes: Any) -> None:
        assert self.status.placement
        self.update(placement=self.status.placement.but(**changes))

    def has_come(self, moment: datetime | None) -> bool:
        return moment is not None and self.now >= moment

    def wake_at(self, moment: datetime | None) -> None:
        """Look at the job again then, though nothing changes. A moment that has come is ignored."""
        if moment and moment > self.now:
            self._wake_at = min(moment, self._wake_at or moment)

    def go_on(self) -> None:
        """Look at the job again at once, with the status of this pass."""
        self.wake_at(after(self.now, 0.01))

    def clean(self, text: str) -> str:
        """Text from a pod or the API server, made fit for status, Events and logs."""
        environment = {each.name: each.value for each in self.spec.env if each.value}
        return tidy_message(secrets.hide(text, environment))

    def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        self._events.append(JobEvent(reason, self.clean(message), warning))

    def condition(self, kind: str) -> Condition | None:
        return next((c for c in self.status.conditions if c.type == kind), None)

    def set_condition(self, kind: str, holds: bool, reason: str, message: str = "") -> bool:
        """Returns whether the reason is a new one."""
        old = self.condition(kind)
        state: Literal["True", "False"] = "True" if holds else "False"
        said = (state, reason, message, self.job.generation)
        if old and (old.status, old.reason, old.message, old.observed_generation) == said:
            return False
        new = Condition(
            type=kind,
            status=state,
            reason=reason,
            message=self.clean(message),
            last_transition_time=self.now,
            observed_generation=self.job.generation,
        )
        self.status = with_condition(self.status, new)
        return old is None or old.reason != reason

    def drop_conditions(self, *kinds: str) -> None:
        self.update(conditions=[c for c in self.status.conditions if c.type not in kinds])

    def wait(self, why: Explanation, *, warning: bool = False) -> None:
        """Say why no round is running."""
        fresh = self.status.phase in (Phase.PENDING, Phase.SUSPENDED)
        self.update(phase=Phase.PENDING if fresh else Phase.RECOVERING)
        if self.set_condition("Running", False, *why) and warning:
            self.event(*why, warning=True)

    def finish(self, phase: Phase, reason: str, message: str) -> None:
        self.update(phase=phase, completion_time=self.now, placement=None, not_before=None)
        self.set_condition("Running", False, phase.value)
        self.set_condition(phase.value, True, reason, message)
        self.event(phase.value, message, warning=phase is Phase.FAILED)

    def wanted_pods(self) -> dict[int, Pod | None]:
        """The placement's pods by serial, with None for those that are yet to be made."""
        serials = self.status.placement.serials if self.status.placement else ()
        return {serial: self.seen.pods.get(self.job.pod_name(serial)) for serial in serials}

    def retire(self, *serials: int) -> None:
        """Stop wanting these pods, for good. They are deleted at the end of the pass."""
        if serials and (placement := self.status.placement):
            self.update_placement(
                serials=sorted(set(placement.serials) - set(serials)),
                outsider=None if placement.outsider in serials else placement.outsider,
            )
