"""Runs at the edges of what the manual allows."""

import json
from pathlib import Path

import pytest

from mptj_trainer.stores.folders import Folder
from tests.trainer import plants
from tests.trainer.harness import attempt, column, history, play_round, train


def test_a_list_of_files_too_long_for_one_value_of_the_store_trains(new_spec, tmp_path):
    """Long names make up for the number of files."""
    folder = tmp_path.joinpath(*["é" * 100] * 18)
    folder.mkdir(parents=True)
    for number in range(900):
        (folder / f"{number}.txt").write_text(f"Document {number}.")
    spec = new_spec(data={"train": [{"uri": str(tmp_path)}]})
    train(spec, ranks=2)
    run = json.loads(Path(spec.output.uri, "run.json").read_text())
    assert len(json.dumps(run)) > 8 * 2**20
    assert (len(run["data"]["train"]), column(spec, "step")) == (900, [*range(1, 9)])


@pytest.mark.parametrize(
    ("interval", "lines"), [(1, [1, 2, 3, 4, 5]), (2, [2, 4, 5]), (100, [5])], ids=str
)
def test_steps_set_to_a_stopped_runs_checkpoint_exports_that_step(
    new_spec, tmp_path, interval, lines
):
    def spec_of(steps):
        training = {"steps": steps, "schedule": "constant", "logEverySteps": interval}
        return new_spec(training=training, data={"evalFraction": 0.001})

    train(planned := spec_of(5), ranks=2)
    play_round(stopped := spec_of(8), plants.stop_after(5), ranks=2)
    spec = stopped.but(training=planned.training)
    crash = plants.fault_in("mptj_trainer.training.round:export", "raise", once=tmp_path / "x")
    run = attempt(spec, crash)
    assert (run.decision.verdict, len(run.lines), run.heard("step")) == ("succeed", 1, [])

    output = Folder.at(spec.output.uri)
    done = json.loads(output.read("done.json"))
    assert (done["progress"]["step"], done["progress"]["totalSteps"]) == (5, 5)
    assert column(spec, "step") == lines
    last, expected = history(spec)[-1], history(planned)[-1]
    assert last["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)
    assert last["loss"] == (expected["loss"] if interval == 1 else None)
    weights = "model/model.safetensors"
    assert output.read(weights) == Folder.at(planned.output.uri).read(weights)
    assert "already finished" in train(spec).heard("note")[0]


def test_a_run_whose_steps_were_all_skipped_is_not_exported_by_lowering_steps(new_spec):
    spec = new_spec(precision={"mode": "fp16", "lossScale": {"initial": 2.0**50}})
    play_round(spec, plants.stop_after(2))
    run = attempt(spec.but(training=spec.training.but(steps=2)))
    assert (run.ending.reason, "All 2 steps" in run.ending.message) == ("BadInput", True)
