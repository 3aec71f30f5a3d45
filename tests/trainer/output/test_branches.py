"""A branch has its source's weights and moments exactly, and never changes or needs it again."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mptj_api.errors import BadInputError
from mptj_api.spec import FromCheckpointSpec
from mptj_trainer.output import identity
from mptj_trainer.output.branch import BranchPoint
from mptj_trainer.output.run import Run
from mptj_trainer.output.stored import read_record
from mptj_trainer.stores.folders import Folder
from tests.cli.command import write_job
from tests.trainer import plants, reference
from tests.trainer.harness import attempt, column, from_folder, play_round, train

CONSTANT = {"steps": 4, "schedule": "constant"}
KEEP_ALL = {"checkpointEverySteps": 2, "keepCheckpoints": 9}


def branch_of(source, **more):
    uri = source if isinstance(source, Path) else source.output.uri
    return {"preset": None, "config": None, "fromCheckpoint": {"uri": str(uri), **more}}


def files_in(spec):
    paths = Path(spec.output.uri).rglob("*")
    return {path: path.stat().st_mtime_ns for path in paths}


def assert_same(one, other):
    assert one.keys() == other.keys()
    assert all(torch.equal(one[key], other[key]) for key in one)


@pytest.fixture(scope="module")
def one_row(tmp_path_factory):
    """Every step has the same batch, so a branch's step 1 is its source's next."""
    (path := tmp_path_factory.mktemp("data") / "row.txt").write_text("0123456789abcdef")
    return {"train": [{"uri": str(path)}]}


@pytest.fixture(scope="module")
def source(new_spec, one_row):
    spec = new_spec(data=one_row, training=CONSTANT, output=KEEP_ALL)
    train(spec, ranks=2)
    return spec


def test_it_goes_on_as_its_source_did_at_another_size_and_outlives_it(
    new_spec, source, one_row, tmp_path
):
    copy = source.but(output=source.output.but(uri=str(tmp_path / "source")))
    shutil.copytree(source.output.uri, copy.output.uri)
    Path(copy.output.uri, "checkpoints/step-00000006-fence-1").mkdir()  # A save under way.
    before = files_in(copy)
    training = CONSTANT | {"steps": 2}
    spec = new_spec(model=branch_of(copy, step=2), data=one_row, training=training, output=KEEP_ALL)
    play_round(spec, plants.fault_at(1, "SIGKILL"), ranks=3)
    assert_same(reference.checkpoint_tensors(spec, 0), reference.checkpoint_tensors(source, 2))
    assert files_in(copy) == before

    shutil.rmtree(copy.output.uri)
    train(spec, ranks=2)
    assert column(spec, "step") == [1, 2]
    assert column(spec, "loss") == column(source, "loss")[2:]
    assert_same(reference.checkpoint_tensors(spec, 2), reference.checkpoint_tensors(source, 4))
    exports = (reference.tensors_in(Path(each.output.uri, "model")) for each in (spec, source))
    assert_same(*exports)


def test_on_the_same_data_it_takes_the_rows_that_its_source_would_have_taken_next(new_spec):
    train(source := new_spec(training=CONSTANT, output=KEEP_ALL))
    spec = new_spec(model=branch_of(source, step=2), training=CONSTANT | {"steps": 2})
    play_round(spec, plants.stop_after(1))
    train(spec, ranks=2)
    assert column(spec, "loss") == pytest.approx(column(source, "loss")[2:], abs=1e-5)


def test_a_damaged_newest_is_passed_over_and_moments_may_be_left(new_spec, source, tmp_path):
    copy = Path(shutil.copytree(source.output.uri, tmp_path / "source"))
    next(copy.glob("checkpoints/step-00000004-*/shard-00001.safetensors")).unlink()
    spec = new_spec(model=branch_of(copy, optimizer=False), training={"steps": 1})
    (warning,) = train(spec).heard("warning")
    assert "step-00000004" in warning
    theirs = reference.checkpoint_tensors(source, 2)
    wanted = {key: each * key.startswith("weights/") for key, each in theirs.items()}
    assert_same(reference.checkpoint_tensors(spec, 0), wanted)


@plants.plant
def source_moves_on(pruned, saved, saved_as):
    """Between the listing of its checkpoints and their reading."""

    def load(original, *args):
        shutil.rmtree(pruned)
        saved.rename(saved_as)
        return original(*args)

    plants.around("mptj_trainer.output.branch:BranchPoint.load", load)


def test_a_live_source_may_prune_all_that_was_listed(new_spec, source, tmp_path):
    copy = Path(shutil.copytree(source.output.uri, tmp_path / "source"))
    second, fourth = sorted(copy.glob("checkpoints/*"))
    moves_on = source_moves_on(second, fourth.rename(tmp_path / "later"), fourth)
    train(spec := new_spec(model=branch_of(copy), training={"steps": 1}), moves_on)
    assert_same(reference.checkpoint_tensors(spec, 0), reference.checkpoint_tensors(source, 4))


def test_a_branch_of_a_branch_keeps_the_adapter_its_base_and_the_count_of_updates(
    new_spec, one_row, tmp_path
):
    model = from_folder(reference.save_model(tmp_path / "base"), lora={"rank": 2})
    whole = new_spec(model=model, data=one_row, training=CONSTANT, output=KEEP_ALL)
    one_step = {"data": one_row, "training": CONSTANT | {"steps": 1}}
    first = new_spec(model=branch_of(whole, step=2), **one_step)
    second = new_spec(model=branch_of(first) | {"lora": {"rank": 2, "alpha": 4}}, **one_step)
    for spec in (whole, first, second):
        train(spec)
    assert_same(reference.checkpoint_tensors(second, 1), reference.checkpoint_tensors(whole, 4))
    assert Path(second.output.uri, "adapter/adapter_config.json").exists()


def test_a_step_with_no_checkpoint_is_refused_with_those_that_have_one(new_spec, source):
    ending = attempt(new_spec(model=branch_of(source, step=3))).ending
    assert (ending.reason, "to one of 2, 4." in ending.message) == ("BadInput", True)


@pytest.mark.parametrize("pinned_best", [None, 99])
def test_only_a_branch_from_the_best_step_is_told_that_it_was_pruned(tmp_path, pinned_best):
    released = Path(__file__).parents[1] / "released/v3/finished"
    record = read_record(Run, Folder.at(str(released)), "run.json")
    (tmp_path / "run.json").write_text(record.but(best_of_source=pinned_best).to_json())
    lead = SimpleNamespace(from_lead=lambda _type, look: look())
    with pytest.raises(BadInputError, match="no checkpoint of step 99") as refusal:
        BranchPoint(lead, FromCheckpointSpec(uri=str(released), step=99), Folder.at(str(tmp_path)))
    assert ("was the best" in str(refusal.value)) == bool(pinned_best)
    assert ("step to one of" in str(refusal.value)) == (not pinned_best)


def evaluated(folder, losses):
    lines = (json.dumps({"step": step, "eval_loss": loss}) + "\n" for step, loss in losses.items())
    (folder / "history.jsonl").write_text("".join(lines))


def test_the_best_step_is_pinned_at_the_first_start(new_spec, source, tmp_path):
    copy = Path(shutil.copytree(source.output.uri, tmp_path / "source"))
    evaluated(copy, {2: 2.0, 3: 1.5, 4: 3.0})
    spec = new_spec(model=branch_of(copy, step="best"), training={"steps": 1}, output=KEEP_ALL)
    crash = plants.fault_in("mptj_trainer.output.branch:BranchPoint.load", "raise")
    play_round(spec, crash, job="0123456789")
    assert not list(Path(spec.output.uri).glob("checkpoints/*"))

    evaluated(copy, {2: 2.0, 4: 1.0})
    play_round(spec, job="0123456789", number=2, ranks=2)
    assert column(spec, "step") == [1]
    train(spec := spec.but(training=spec.training.but(steps=2)))  # Another job of the same run.
    assert_same(reference.checkpoint_tensors(spec, 0), reference.checkpoint_tensors(source, 2))

    train(second := new_spec(model=branch_of(spec), training={"steps": 1}))
    assert_same(reference.checkpoint_tensors(second, 0), reference.checkpoint_tensors(spec, 2))


@pytest.mark.parametrize(
    ("left_of_copy", "needs_empty_folder"),
    [("shard-00000.safetensors", False), ("manifest.json", True)],
    ids=["unfinished", "damaged"],
)
def test_the_cure_for_a_pruned_best_step_works(
    new_spec, source, tmp_path, left_of_copy, needs_empty_folder
):
    copy = Path(shutil.copytree(source.output.uri, tmp_path / "source"))
    evaluated(copy, {2: 1.0, 4: 2.0})
    spec = new_spec(model=branch_of(copy, step="best"), training={"steps": 1}, output=KEEP_ALL)
    crash = plants.fault_in("mptj_trainer.output.branch:BranchPoint.load", "raise")
    play_round(spec, crash, job="0123456789")
    (own := Path(spec.output.uri, "checkpoints/step-00000000-fence-1")).mkdir(parents=True)
    (own / left_of_copy).touch()
    shutil.rmtree(next(copy.glob("checkpoints/step-00000002-*")))

    (report,) = play_round(spec, job="0123456789", number=2)
    assert "Create the job anew" in report.ending.message
    assert ("empty output folder" in report.ending.message) == needs_empty_folder
    if needs_empty_folder:
        assert attempt(spec).ending.message == report.ending.message
        shutil.rmtree(spec.output.uri)
    train(spec)
    assert_same(reference.checkpoint_tensors(spec, 0), reference.checkpoint_tensors(source, 4))


def test_the_best_step_of_a_source_that_never_evaluated_is_refused(new_spec, source):
    ending = attempt(new_spec(model=branch_of(source, step="best"))).ending
    assert (ending.reason, "no step is best" in ending.message) == ("BadInput", True)
    assert "Set model.fromCheckpoint.step to one of 2, 4." in ending.message


def test_a_branchs_own_misspelt_override_is_refused(new_spec, source):
    ending = attempt(new_spec(model=branch_of(source) | {"config": {"rope_thetta": 5e5}})).ending
    assert (ending.reason, "Did you mean rope_theta?" in ending.message) == ("BadInput", True)


def test_plan_and_prepare_see_the_sources_model(mptj_here, new_spec, source, one_row, tmp_path):
    branch = new_spec(model=branch_of(source), data=one_row, training=CONSTANT)
    planned, wanted = (
        mptj_here("plan", write_job(tmp_path / "job.yaml", each.to_dict()))
        for each in (source, branch)
    )
    assert (planned.returncode, planned.stdout.splitlines()[:9]) == (
        0,
        wanted.stdout.splitlines()[:9],
    )
    assert "[[123456789abcdef" in mptj_here("prepare", tmp_path / "job.yaml").stdout


def refusal(spec):
    with pytest.raises(BadInputError) as caught:
        identity.identify(Folder.at(spec.output.uri), spec, "job")
    return str(caught.value)


def test_what_a_branch_cannot_be_is_refused_before_it_begins(new_spec, source, tmp_path):
    assert "holds no other run" in refusal(new_spec(model=branch_of(tmp_path)))
    assert "mptj export" in refusal(new_spec(model=branch_of(source) | {"lora": {}}))
    in_place = new_spec(model=branch_of(source), output={"uri": source.output.uri})
    assert "Use another output folder" in refusal(in_place)

    record = json.loads(Path(source.output.uri, "run.json").read_text())
    record["fingerprint"]["model.tokenizer"] = "pvc://models/tokenizer"
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert "Mount that claim at /" in refusal(new_spec(model=branch_of(tmp_path)))


def test_it_takes_its_sources_template_and_config_under_its_own(new_spec, source, tmp_path):
    record = json.loads(Path(source.output.uri, "run.json").read_text())
    record["fingerprint"]["data.chatTemplate"] = "theirs"
    (tmp_path / "run.json").write_text(json.dumps(record))
    model = branch_of(tmp_path) | {"config": {"rope_theta": 5}}
    for own, template in ((None, "theirs"), ("own", "own")):
        whole = identity.as_branched(new_spec(model=model, data={"chatTemplate": own}))
        assert whole.data.chat_template == template
        assert whole.model.config == source.model.config | {"rope_theta": 5}
