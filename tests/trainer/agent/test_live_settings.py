"""Edits of the checkpoint interval and count, and of the timeouts, that reach a round at work."""

import asyncio
import json
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from mptj_api.protocol.down import Settings
from tests.trainer import plants
from tests.trainer.harness import checkpoint_steps, column, play_round, train
from tests.trainer.snapshots.crew import Crew, at_every_step
from tests.trainer.snapshots.test_hand_over import each_step_seems_to_take


@plants.plant
def edited_before(steps):
    """Each rank waits before its step until its worker's edit has come."""

    def wrapper(original, loop, number, share):
        while number == steps.get(plants.rank()) and not loop.world.channel.settings:
            time.sleep(0.01)
        return original(loop, number, share)

    plants.around(plants.STEP, wrapper)


@pytest.fixture
def new_crew(new_spec):
    with ExitStack() as crews:
        yield lambda **changes: crews.enter_context(closing(Crew(new_spec(**changes))))


def edited(spec, **changes):
    return Settings.of(spec).but(**changes)


def editing(crew, workers, steps, settings):
    """Options for `Crew.play`: each worker's roster changes just before that worker's step."""

    def hear(event):
        if event.step and event.step + 1 == steps.get(event.rank):
            crew.edit(workers[event.rank], settings)

    return {"hear": hear, "snapshots": False}


@pytest.mark.parametrize(
    ("steps", "saved"),
    [({0: 5, 1: 2, 2: 8}, [3, 6, 8, 10, 12]), ({0: 8, 1: 2}, [3, 6, 10, 12])],
    ids=["one before the lead and one after", "one never"],
)
def test_all_ranks_save_by_the_leads_interval_whenever_their_rosters_change(new_crew, steps, saved):
    crew = new_crew(training={"steps": 12}, output={"checkpointEverySteps": 3})
    workers = crew.hire(3)
    settings = edited(crew.spec, checkpoint_every_steps=2, keep_checkpoints=9)
    report = crew.play(workers, edited_before(steps), **editing(crew, workers, steps, settings))
    assert (report.round, report.ending.reason) == (1, "Completed")
    assert checkpoint_steps(crew.spec) == saved
    assert column(crew.spec, "step") == list(range(1, 13))


def test_an_interval_in_steps_gives_way_to_one_in_seconds(new_crew):
    crew = new_crew(output={"checkpointEverySteps": 100})
    workers, steps = crew.hire(2), {0: 3, 1: 6}
    settings = edited(crew.spec, checkpoint_every_steps=None, checkpoint_every_seconds=250)
    planted = edited_before(steps), each_step_seems_to_take(100)
    crew.play(workers, *planted, **editing(crew, workers, steps, settings))
    assert checkpoint_steps(crew.spec)[0] == 3


def test_an_edit_holds_through_a_crash_and_another_size(new_crew, new_spec):
    crew = new_crew(training={"steps": 12}, output={"checkpointEverySteps": 100})
    workers, steps = crew.hire(2), {0: 2, 1: 4}
    settings = edited(crew.spec, checkpoint_every_steps=3, keep_checkpoints=2)
    crash = plants.fault_at(8, "SIGKILL", on_rank=1)
    crew.play(workers, edited_before(steps), crash, **editing(crew, workers, steps, settings))
    assert checkpoint_steps(crew.spec) == [3, 6]

    report = crew.play([*workers, *crew.hire(1)], settings=settings, snapshots=False)
    assert (report.setup.resumed_from_step, checkpoint_steps(crew.spec)) == (6, [9, 12])
    train(calm := new_spec(training={"steps": 12}))
    assert column(crew.spec, "loss") == pytest.approx(column(calm, "loss"), abs=1e-5)


@plants.plant
def rescue_awaits_an_edit(begun):
    def wrapper(original, assignment, holders, found, channel):
        Path(begun).touch()
        while not (channel.settings and channel.settings.keep_checkpoints == 9):
            time.sleep(0.01)
        return original(assignment, holders, found, channel)

    plants.around("mptj_trainer.output.snapshots.rescue:rescue", wrapper)


def test_a_snapshot_that_is_being_stored_prunes_by_the_current_count(new_crew, tmp_path):
    crew = new_crew(output={"checkpointEverySteps": 2, "keepCheckpoints": 1})
    (worker,) = crew.hire(1)
    crew.play([worker], at_every_step(), plants.fault_at(4, "SIGKILL"))

    async def edit():
        while not (tmp_path / "begun").exists():
            await asyncio.sleep(0.01)
        await crew.edit(worker, edited(crew.spec, keep_checkpoints=9))

    crew.wait_for(worker.leave(), edit(), planted=[rescue_awaits_an_edit(tmp_path / "begun")])
    assert checkpoint_steps(crew.spec) == [2, 3]


def test_a_lowered_stall_timeout_ends_a_round_that_hangs(new_crew):
    crew = new_crew()
    workers, settings = crew.hire(1), edited(crew.spec, stall_timeout_seconds=1)
    report = crew.play(
        workers, plants.fault_at(3, "hang"), **editing(crew, workers, {0: 3}, settings)
    )
    assert "No work was done for 1 s while training" in report.ending.message


def test_a_raised_startup_timeout_holds_for_a_worker_that_waits_for_its_peer(new_crew, new_spec):
    crew = new_crew(recovery={"stallTimeoutSeconds": 1, "startupTimeoutSeconds": 1})
    workers, settings = crew.hire(2), edited(new_spec())

    async def edit():
        while not all(worker.busy for worker in workers):
            await asyncio.sleep(0)
        await asyncio.gather(*(crew.edit(worker, settings) for worker in workers))

    crew.in_background(edit())
    late = plants.slow("mptj_trainer.agent.processes.torchrun:_wait_for_lead", 4, on_rank=-1)
    assert crew.play(workers, late).ending.reason == "Completed"


def test_the_start_record_has_the_rosters_settings_and_a_finished_run_ignores_them(new_spec):
    spec = new_spec(training={"steps": 1})
    play_round(spec, settings=edited(spec, keep_checkpoints=7))
    (start,) = Path(spec.output.uri, "starts").iterdir()
    assert json.loads(start.read_text())["spec"]["output"]["keepCheckpoints"] == 7
    (again,) = play_round(spec, settings=edited(spec, checkpoint_every_steps=5))
    assert (again.ending.reason, again.warning) == ("Completed", None)
