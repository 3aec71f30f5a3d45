"""`mptj compare`, on folders that are written here and on the first release's."""

import io
import json
import math

import pytest
from rich.console import Console

from mptj_api.errors import BadInputError
from mptj_api.protocol.down import Assignment, Roster
from mptj_api.protocol.figures import Progress
from mptj_api.spec import JobSpec
from mptj_cli.compare.command import compare
from mptj_cli.compare.runs import _RunFile
from mptj_trainer.output import run, starts
from mptj_trainer.output.fence import Fence
from mptj_trainer.stores.folders import Folder
from scripts.generate import ROOT
from tests.cli.command import mptj
from tests.trainer.harness import from_folder, spec_fields

RELEASED = ROOT / "tests/trainer/released/v1/output"


def start(folder, number, time, workers=1, **changes):
    spec = JobSpec.model_validate(spec_fields(folder, "cache", **changes))
    record = starts.JobStart(
        job="a", name="a", namespace="a", time=time, spec=starts.resolved(spec, workers)
    )
    (folder / "starts").mkdir(parents=True, exist_ok=True)
    (folder / f"starts/{number:08d}-a.json").write_bytes(record.as_stored())
    (folder / "run.json").write_text(json.dumps({"fingerprint": run.fingerprint(spec)}))


def make_run(folder, losses, evaluations=None, finished=True, **changes):
    start(folder, 1, 100, **changes)
    lines = [
        {"step": step, "time": 100 + step, "loss": loss, "tokens": 1000 * step}
        | {"tokens_per_second": 500, "learning_rate": 0.003}
        | ({"eval_loss": evaluations[step]} if step in (evaluations or ()) else {})
        for step, loss in enumerate(losses, 1)
    ]
    (folder / "history.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if finished:
        progress = Progress(step=len(losses), total_steps=len(losses))
        (folder / "done.json").write_text(json.dumps({"progress": progress.to_dict()}))
    return folder


def shown(*runs, metric="loss", width=100, claims=None):
    console = Console(file=io.StringIO(), width=width)
    compare(list(map(str, runs)), claims or {}, metric, console)
    assert all(len(line) <= width for line in console.file.getvalue().splitlines() if "│" in line)
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_a_sweep(tmp_path):
    slow = make_run(tmp_path / "a", [5, 4.9, 4.8, 4.7], {2: 4.9, 4: 4.8})
    good = make_run(tmp_path / "b", [5, 3, 2, 1], {2: 2.5, 4: 2.6}, training={"learningRate": 1e-5})
    wild = make_run(tmp_path / "c", [5, 900, None], {2: 70}, False, training={"learningRate": 1})
    start(good, 2, 200, training={"learningRate": 7})  # It found the run finished.
    with (wild / "history.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    lines = shown(slow, "pvc://runs/b", wild, claims={"runs": tmp_path})
    assert lines[:17] == [
        *(f"A {slow}", "B pvc://runs/b", f"C {wild}", ""),
        *("training.learningRate", "A 0.003", "B 1e-05", "C 1", ""),
        "State Step Loss Eval loss Best eval At step Tokens Tokens/s",
        "A finished 4 4.7000 4.8000 4.8000 4 4k 500",
        "B finished 4 1.0000 2.6000 2.5000 2 4k 500",
        "C unfinished 3 not finite 70.0000 70.0000 2 3k 500",
        *("", "The lowest evaluation loss is 2.5000, at step 2 of pvc://runs/b", ""),
        "loss, on a log scale",
    ]
    top, *middle, bottom, axis = lines[17:]
    assert (top[:5], bottom[:3], axis) == ("900 ┤", "1 ┤", "step 1 4")
    assert "B" in bottom
    assert "A" in middle[round(15 * (1 - math.log(4.7, 900))) - 1]
    assert "C" in top + middle[0]
    assert "State finished finished" in shown(slow, good, width=40)
    assert "step 2 4" in shown(slow, good, metric="eval_loss")


def test_runs_that_are_extended_empty_alike_or_evaluated_otherwise(tmp_path):
    data = {"eval": [{"uri": "s3://key:hunter2@data/[red]\x1b[2J"}]}
    extended = make_run(tmp_path / "a", [2, 2], {2: 1}, data=data)
    (extended / "done.json").write_text('{"progress": {"step": 1, "totalSteps": 1}}')
    lines = shown(extended, make_run(tmp_path / "b", [2, 2], {2: 2}))
    assert {"A s3://***@data/[red] [2J", "B -"} <= set(lines)
    assert any(line.startswith("A unfinished 2") for line in lines)
    assert "These runs may not be evaluated alike: they differ in data.eval.0.uri." in lines
    assert "hunter2" not in next(extended.glob("starts/*")).read_text()
    start(tmp_path / "c", 1, 100)
    assert {"B unfinished - - - - - - -", "No recorded setting differs."} <= set(
        shown(tmp_path / "b", tmp_path / "c")
    )
    assert shown(tmp_path / "c")[-2:] == ["State", "A unfinished"]


def test_runs_of_other_data_rules_are_not_evaluated_alike(tmp_path):
    old, new = (make_run(tmp_path / name, [2], {1: 2}) for name in "ab")
    record = json.loads((new / "run.json").read_text())
    (new / "run.json").write_text(json.dumps(record | {"data": {"reading": 3}}))
    lines = shown(old, new)
    assert {"data rules version", "A 1", "B 3"} <= set(lines)
    assert "These runs may not be evaluated alike: they differ in data rules version." in lines


def test_other_weights_hold_out_the_same_rows_and_another_model_may_read_them_otherwise(tmp_path):
    def weighed(name, weight, **changes):
        data = {"train": [{"uri": "/a", "weight": weight}], "evalFraction": 0.1}
        return make_run(tmp_path / name, [2], {1: 2}, data=data, **changes)

    one, two, other = weighed("a", 1), weighed("b", 2), weighed("c", 1, model=from_folder("/m"))
    assert "evaluated alike" not in " ".join(shown(one, two))
    assert "evaluated alike: they differ in model." in " ".join(shown(one, other))
    data = {"train": [{"uri": "/a", "weight": 1}], "evalFraction": 0.1, "packing": False}
    unpacked = make_run(tmp_path / "d", [2], {1: 2}, data=data)
    assert "evaluated alike: they differ in data.packing" in " ".join(shown(one, unpacked))


def test_a_branch_is_recorded_as_written_and_compared_with_what_it_inherits(tmp_path):
    source = make_run(tmp_path / "a", [2], model=from_folder("/m", lora={"rank": 4}))
    model = {"preset": None, "config": None, "fromCheckpoint": {"uri": str(source)}}
    spec = JobSpec.model_validate(spec_fields(tmp_path / "b", "cache", model=model))
    inherited = {"model.uri": "/m", "model.lora": {"rank": 4}}
    record = run.Run.model_construct(fingerprint=run.fingerprint(spec), inherited=inherited)
    fence = Fence.put_up(Folder.at(spec.output.uri), "job", 1)
    (tmp_path / "b/run.json").write_text('{"fingerprint": {}}')
    job = Assignment.of(spec, name="b", namespace="b", uid="job", device="cpu")
    roster = Roster(round=1, size=1, rank=0, lead_address="", lead_port=1)
    written = starts.record(job, roster, fence, run.with_inherited(spec, record))
    assert "lora" not in written.spec["model"]
    text = " ".join(shown(source, tmp_path / "b", width=300))
    assert ("model.fromCheckpoint.uri" in text, "model.lora" in text) == (True, False)


def test_the_first_releases_run_is_compared_without_torch(tmp_path):
    new = make_run(tmp_path / "new", [5, 4])
    result = mptj("compare", RELEASED, new, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert imported & {"torch", "transformers", "numpy", "plotille"} == {"plotille"}
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"training.globalBatchSize 3 7", "highest logged rate 0.03 0.003"} <= set(lines)
    assert not [line for line in lines if line.startswith(("data.packing", "training.steps"))]
    assert "A unfinished 3 4.9946 141 310.1" in lines
    assert f"{RELEASED} is from an earlier release" in result.stdout
    assert _RunFile.model_fields["version"].default == run.Run.model_fields["version"].default


def test_defaults_that_a_release_did_not_record_are_no_difference(tmp_path):
    old, new = (make_run(tmp_path / name, [2]) for name in "ab")
    (path,) = old.glob("starts/*")
    record = json.loads(path.read_text())
    del record["spec"]["training"]["spikes"], record["spec"]["recovery"]["preflight"]
    path.write_text(json.dumps(record))
    assert "No recorded setting differs." in shown(old, new)


def test_the_number_of_workers_is_said_to_be_that_of_the_start(tmp_path):
    lines = shown(make_run(tmp_path / "a", [2], workers=2), make_run(tmp_path / "b", [2]))
    assert lines[3:6] == ["workers at start", "A 2", "B 1"]


def test_refusals(tmp_path):
    good = make_run(tmp_path / "good", [1])
    for name, text in {"damaged": "{", "later": '{"version": 9}'}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "run.json").write_text(text)
    for uri, words in {
        tmp_path: "holds no run",
        tmp_path / "absent": "holds no run",
        good / "history.jsonl": "holds no run",
        tmp_path / "damaged": "is damaged",
        tmp_path / "later": "format version 9",
        "pvc://runs/a": "--claim runs=FOLDER",
        "ftp://runs/a": "should be a folder",
    }.items():
        with pytest.raises(BadInputError, match=words):
            shown(good, uri)
    with pytest.raises(BadInputError, match=r"no run has logged it\. They have loss, tokens"):
        shown(good, metric="los")
