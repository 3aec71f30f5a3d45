"""Deleting groups when the API server does not answer."""

import asyncio

from mptj_api.status import JobStatus
from mptj_api.status.memory import Group
from mptj_operator.runtime.passes import disposal
from mptj_operator.state.actions import DeleteGroup, Plan
from tests.unit.operator.world import KEY


class HangingEffects:
    def __init__(self):
        self.asked = []

    async def delete_group(self, namespace, group):
        self.asked.append(group.name)
        if group.name == "hangs":
            await asyncio.Event().wait()


def plan_to_delete(*names):
    groups = [Group(gang_scheduler="kueue", name=name) for name in names]
    return Plan(JobStatus(given_up=groups), tuple(DeleteGroup("kueue", name) for name in names))


def test_a_deletion_that_hangs_holds_up_no_other_and_not_the_next_pass(monkeypatch):
    monkeypatch.setattr(disposal, "TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(disposal, "REST_SECONDS", 3600)
    effects = HangingEffects()
    groups = disposal.Disposal(effects)
    assert asyncio.run(groups.carry_out(KEY, plan_to_delete("hangs", "goes"))) == [0]
    assert groups.deleted(KEY) == {"goes"}
    (delay,) = asyncio.run(groups.carry_out(KEY, plan_to_delete("hangs")))
    assert (effects.asked, groups.deleted(KEY), delay > 3000) == (["hangs", "goes"], set(), True)
    assert asyncio.run(groups.carry_out(KEY, plan_to_delete("hangs", "later"))) == [0]
    assert groups.deleted(KEY) == {"later"}
