import asyncio
from types import SimpleNamespace

from mptj_operator.runtime.kube import ApiError
from mptj_operator.runtime.passes.admissions import Admissions
from tests.unit.operator.planning.test_stragglers_under_kueue import queued_successor
from tests.unit.operator.world import make_config


def test_a_successors_own_workload_is_read_and_a_failed_read_changes_nothing(monkeypatch):
    world, successor = queued_successor()
    waiting = {"type": "QuotaReserved", "status": "False", "message": "Pending the preemption of 1"}
    answers = [{"metadata": {"name": "pod-x"}, "spec": {}, "status": {"conditions": [waiting]}}]

    async def read_lone_group(_namespace, _scheduler, uid):
        assert uid == successor.pod.uid
        if not answers:
            raise ApiError(500, "away")
        return answers.pop()

    effects = SimpleNamespace(read_lone_group=read_lone_group)
    admissions = Admissions(make_config(), SimpleNamespace(rivals={}), effects)
    for now in (0, 1000):
        clock = SimpleNamespace(monotonic=lambda now=now: now)
        monkeypatch.setattr("mptj_operator.runtime.passes.admissions.time", clock)
        said = asyncio.run(admissions.of(world.job, [each.pod for each in world.present()]))
        assert (said.group, said.under_way) == (successor.pod.name, True)
