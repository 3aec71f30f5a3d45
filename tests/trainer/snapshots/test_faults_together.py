"""Seeded draws of faults around evaluations and saves, at the default logging.

`MPTJ_DRAWS=40` tries more.
"""

import errno
import os
import random
from pathlib import Path

import pytest
import torch

from mptj_trainer.ranks.channel import HAND_OVER, STOP
from tests.trainer import plants, reference
from tests.trainer.harness import column, history, train
from tests.trainer.outages.storage_calls import before_step
from tests.trainer.outages.test_waiting import failing_disk
from tests.trainer.snapshots.crew import at_any_cost
from tests.trainer.snapshots.test_stops import long_steps
from tests.trainer.training.flips import flip

JOB = {
    "data": {"evalFraction": 0.001},
    "training": {"steps": 32, "logEverySteps": None, "evalEverySteps": 8},
    "output": {"checkpointEverySteps": 5},
}
ENDS = ("stop", "resize", "crash", "lost worker")


@pytest.fixture(scope="module")
def undisturbed(new_spec):
    train(spec := new_spec(**JOB))
    return spec


@pytest.mark.parametrize("seed", range(int(os.environ.get("MPTJ_DRAWS", 3))))
def test_every_draw_ends_with_the_undisturbed_history_and_model(
    new_crew, undisturbed, tmp_path, seed
):
    draw, away = random.Random(seed), tmp_path / "away"
    crew = new_crew(long_steps(), *at_any_cost(), **JOB)
    disk = failing_disk(crew.spec.output.uri, away, errno.EIO)
    workers, leavers, reached = crew.hire(2), [], 0

    def end_outage(event):
        if event.storage:
            away.unlink(missing_ok=True)

    def play(*planted, **options):
        report = crew.play(workers, disk, *planted, holders=leavers, hear=end_outage, **options)
        away.unlink(missing_ok=True)
        assert report.setup.resumed_from_step >= reached, crew.warnings()
        return report

    for end, near in zip(draw.sample(ENDS, len(ENDS)), (5, 10, 16, 24), strict=True):
        at = max(near + draw.choice((0, 1, 2)), reached + 2)
        spike = flip([at + draw.choice((-1, 0))], 0, draw.choice(("forward", "backward")))
        planted = [spike] * (draw.random() < 0.7)
        planted += [before_step(at - 1, away.touch)] * (draw.random() < 0.4)
        if end in ("stop", "resize"):
            how = STOP if end == "stop" else HAND_OVER
            report = play(
                *planted, stop_at=at, stop=lambda lead=workers[0], how=how: lead.stop(how)
            )
            assert report.ending.reason == "Stopped"
            reached = at - 1
        else:
            report = play(*planted, plants.fault_at(at, "SIGKILL"))
            reached = max(reached, report.snapshot.step if report.snapshot else 0)
        if end == "resize":
            leavers, workers = workers, draw.choice((workers[:1], workers + crew.hire(1)))
        elif end == "lost worker" and len(workers) > 1:
            crew.lose(workers.pop(draw.randrange(len(workers))))
            workers = workers + crew.hire(1)
    assert play().ending.reason == "Completed"

    assert column(crew.spec, "step") == column(undisturbed, "step")
    for line, right in zip(history(crew.spec), history(undisturbed), strict=True):
        for key in ("loss", "eval_loss", "tokens", "learning_rate"):
            assert line.get(key) == pytest.approx(right.get(key), abs=1e-4), (line["step"], key)
    ours, right = (
        reference.tensors_in(Path(s.output.uri, "model")) for s in (crew.spec, undisturbed)
    )
    torch.testing.assert_close(ours, right, atol=1e-3, rtol=0)
