"""Stand-in agents meet as real ranks do: at their lead's address and port, and nowhere else."""

import pytest

from mptj_api.protocol.down import Roster, lead_port
from mptj_api.reasons import Reason
from mptj_api.spec import JobSpec
from tests.api_server.agents import Agent, Run
from tests.api_server.jobs import manifest


@pytest.fixture
def run():
    return Run(JobSpec.model_validate(manifest()["spec"]))


def join(run, lead, rank=0):
    agent = Agent(run)
    agent.take(Roster(round=1, size=2, rank=rank, lead_address=lead, lead_port=lead_port(1)), 0)
    return agent


def test_first_rounds_of_two_jobs_neither_block_nor_break_each_other(run):
    old, new = ([join(run, lead, rank) for rank in range(2)] for lead in ("old", "new"))
    run.tick(1)
    assert [agent.report.step for agent in old + new] == [1, 1, 1, 1]
    run.crash(old[0], Reason.CRASHED, 2)
    assert [agent.busy for agent in old + new] == [False, False, True, True]


def test_workers_of_two_jobs_make_no_world_together(run):
    join(run, "old", 0), join(run, "new", 1)
    run.tick(1)
    assert run.history == []
