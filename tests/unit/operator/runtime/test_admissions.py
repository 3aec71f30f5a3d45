import asyncio
from dataclasses import replace
from types import SimpleNamespace

from mptj_operator.runtime.kube import ApiError
from mptj_operator.runtime.passes.admissions import Admissions
from tests.unit.operator.planning.test_gang_schedulers import under_kueue
from tests.unit.operator.world import make_config


def test_a_gated_groups_workload_is_read_now_and_then_and_a_read_may_fail(monkeypatch):
    world = under_kueue()
    group, pods = world.status.placement.group, [each.pod for each in world.present()]
    waiting = {"type": "QuotaReserved", "status": "False", "message": "Pending the preemption of 1"}
    answers = [{"metadata": {"name": group}, "spec": {}, "status": {"conditions": [waiting]}}]

    async def read_group(_namespace, _scheduler, name):
        assert name == group
        if not answers:
            raise ApiError(500, "away")
        return answers.pop()

    effects = SimpleNamespace(read_group=read_group)
    admissions = Admissions(make_config(), SimpleNamespace(rivals={}), effects)

    def read_at(now, pods):
        clock = SimpleNamespace(monotonic=lambda: now)
        monkeypatch.setattr("mptj_operator.runtime.passes.admissions.time", clock)
        return asyncio.run(admissions.of(world.job, pods))

    assert read_at(0, pods) is None
    gated = [replace(pod, gated=True) for pod in pods]
    for now in (0, 1):
        said = read_at(now, gated)
        assert (said.group, said.under_way) == (group, True)
    assert read_at(1000, gated) is None
