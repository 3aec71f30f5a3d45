"""Reading a gang scheduler's object for a group, since the gated pods don't say why they wait."""

import logging
import time
from collections.abc import Iterable

from mptj_api.status.memory import Placement
from mptj_operator.config import Config
from mptj_operator.resources import schedulers
from mptj_operator.runtime.cache import ClusterCache
from mptj_operator.runtime.kube import ApiError
from mptj_operator.runtime.passes.effects import Effects
from mptj_operator.state.job import Job, Key
from mptj_operator.state.observation import Admission
from mptj_operator.state.pod import Pod

log = logging.getLogger(__name__)

READS_A_SECOND = 5
"""The limit over all jobs that only wait their turn."""


class Admissions:
    def __init__(self, config: Config, cache: ClusterCache, effects: Effects) -> None:
        self._config, self._cache, self._effects = config, cache, effects
        self._answers: dict[Key, tuple[str, float, Admission | None]] = {}
        """By job: the group, when to ask again, and what was said."""

    async def of(self, job: Job, pods: Iterable[Pod]) -> Admission | None:
        placement = job.status.placement
        if not (placement and (name := _in_question(placement, pods))):
            self.forget(job.key)
            return None
        group, due, admission = self._answers.get(job.key, ("", 0, None))
        if group == name and time.monotonic() < due:
            return admission
        scheduler = schedulers.named(placement.gang_scheduler)
        try:
            body = await self._effects.read_group(job.key.namespace, scheduler, name)
        except ApiError as error:
            log.warning("Can't ask why the job is queued: %s", error, extra={"job": job.key})
            body = None
        admission = scheduler.admission(body) if body else None
        is_awaited = placement.short_since or placement.asking
        # A first question may come before the group exists.
        is_urgent = is_awaited or (group != name and not admission)
        share = 0 if is_urgent else len(self._cache.rivals) / READS_A_SECOND
        due = time.monotonic() + max(self._config.timing.progress, share)
        self._answers[job.key] = name, due, admission
        return admission

    def delay(self, key: Key) -> float | None:
        """Return the seconds until the job's group is read again, if it will be."""
        answer = self._answers.get(key)
        return max(answer[1] - time.monotonic(), 0) if answer else None

    def forget(self, key: Key) -> None:
        self._answers.pop(key, None)


def _in_question(placement: Placement, pods: Iterable[Pod]) -> str | None:
    """Return the name of the group whose admission the planner needs, if any."""
    if not schedulers.named(placement.gang_scheduler).admits:
        return None
    live = [pod for pod in pods if pod.group == placement.group and not (pod.deleting or pod.gone)]
    is_held = any(pod.gated and pod.gang_scheduler for pod in live)
    return placement.group if is_held or placement.deactivated is not None else placement.asking
