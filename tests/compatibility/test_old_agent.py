"""The last release's real agent hands its newest steps to today's trainer, through storage."""

import asyncio
import os
import sys

from mptj_api.protocol.down import Settings
from mptj_api.spec import JobSpec
from tests.compatibility import release
from tests.trainer import plants
from tests.trainer.agent.test_pod_agent import Pod
from tests.trainer.harness import checkpoint_steps, column, play_round, spec_fields

AGENT = """
import asyncio, pathlib, sys
from mptj_trainer.agent.pod import PodAgent, Surroundings
folder = pathlib.Path(sys.argv[1])
agent = PodAgent(Surroundings(folder, folder / "last-words", "127.0.0.1", int(sys.argv[2])))
sys.exit(asyncio.run(agent.run()))
"""


async def until_it_answers(pod):
    while True:
        try:
            return await pod.report()
        except OSError:
            assert not pod.task.done(), "the agent has exited"


def test_an_aborted_round_is_stored_when_its_pod_is_deleted_and_resumes_there(tmp_path):
    fields = spec_fields(tmp_path / "output", tmp_path / "cache", training={"steps": 10**6})
    spec = JobSpec.model_validate(fields)
    pod, settings = Pod(tmp_path, spec), Settings.of(spec)
    path = os.pathsep.join(str(release.checkout() / package) for package in release.PACKAGES)

    async def old_round():
        environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        agent = await asyncio.create_subprocess_exec(
            sys.executable, "-c", AGENT, tmp_path, str(pod.port), env=environment
        )
        pod.task = asyncio.create_task(agent.wait())
        try:
            assert (await until_it_answers(pod)).version == 1
            pod.roster(1, settings=settings)
            await pod.report(lambda report: report.snapshot)
            pod.roster(1, settings=settings, abort=True)
            aborted = await pod.report(lambda report: report.ending)
            assert (aborted.ending.reason, checkpoint_steps(spec)) == ("Aborted", [])
        finally:
            if agent.returncode is None:
                agent.terminate()
            await pod.task
        return aborted, (await pod.exit())[1]

    aborted, last = asyncio.run(old_round())
    stored = last.stored_snapshot
    assert stored.step >= aborted.snapshot.step > 0

    stop = plants.stop_after(stored.step + 1)
    (report,) = play_round(spec, stop, job="c", number=2, last_checkpoint=stored)
    assert (report.setup.resumed_from_step, report.ending.reason) == (stored.step, "Stopped")
    assert column(spec, "step") == list(range(1, report.step + 1))
