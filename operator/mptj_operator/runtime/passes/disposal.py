"""Deleting gang schedulers' groups, so that a group which a policy protects holds up no job."""

import asyncio
import logging
import time
from collections.abc import Sequence

from mptj_operator.runtime import metrics
from mptj_operator.runtime.kube import ApiError
from mptj_operator.runtime.passes.effects import Effects
from mptj_operator.state.actions import DeleteGroup, Plan
from mptj_operator.state.job import Key

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 3
REST_SECONDS = 10


class Disposal:
    """Deletes groups. `carry_out` and `clear` return the delays until the job needs a pass."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._deleted: dict[Key, set[str]] = {}
        self._resting_until: dict[tuple[Key, str], float] = {}

    def deleted(self, key: Key) -> set[str]:
        """Return the groups that the last plan deleted. Older names may be in use again."""
        return self._deleted.get(key, set())

    def forget(self, key: Key) -> None:
        self._deleted.pop(key, None)

    async def carry_out(self, key: Key, plan: Plan) -> list[float]:
        self.forget(key)
        groups = [action for action in plan.actions if isinstance(action, DeleteGroup)]
        deleted = await self._delete_due(key, groups)
        if deleted & {group.name for group in plan.status.given_up or ()}:
            self._deleted[key] = deleted
            return [0]
        return self._rests(key, {group.name for group in groups} - deleted)

    async def clear(self, key: Key, groups: Sequence[DeleteGroup]) -> list[float]:
        """Delete the groups of a job that is gone."""
        deleted = await self._delete_due(key, groups)
        return self._rests(key, {group.name for group in groups} - deleted)

    def _rests(self, key: Key, names: set[str]) -> list[float]:
        now = time.monotonic()
        return [max(self._resting_until.get((key, name), now) - now, 0) for name in names]

    async def _delete_due(self, key: Key, groups: Sequence[DeleteGroup]) -> set[str]:
        """Delete the groups that have not failed lately, and return the names that are gone."""
        now = time.monotonic()
        self._resting_until = {each: end for each, end in self._resting_until.items() if end > now}
        due = [group for group in groups if (key, group.name) not in self._resting_until]
        done = await asyncio.gather(*(self._delete(key, group) for group in due))
        if not all(done):
            metrics.RECONCILE_ERRORS.inc()
        return {group.name for group, is_done in zip(due, done, strict=True) if is_done}

    async def _delete(self, key: Key, group: DeleteGroup) -> bool:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await self._effects.delete_group(key.namespace, group)
        except (ApiError, TimeoutError) as error:
            log.error("Can't delete group %s yet: %r", group.name, error, extra={"job": key})
            self._resting_until[key, group.name] = time.monotonic() + REST_SECONDS
            return False
        return True
