"""A run deletes or replaces only files that it wrote, and only its own job's run."""

import itertools
import json
import random
from contextlib import closing
from pathlib import Path

import fsspec
import pytest

from mptj_api.errors import BadInputError
from mptj_trainer.output import overlap
from mptj_trainer.output.checkpoints import retention
from mptj_trainer.output.sinks.reading import HistoryReader
from mptj_trainer.stores.folders import Folder
from tests.trainer import plants, reference
from tests.trainer.harness import attempt, checkpoint_steps, column, from_folder, play_round, train
from tests.trainer.output import exporting
from tests.trainer.output.test_branches import branch_of
from tests.trainer.snapshots.crew import Crew, at_every_step

SEED = 0
FOLDERS = ["adapter", "cache", "checkpoints", "fences", "history", "logs", "model", "starts"]
UNCLAIMED = [name for name in FOLDERS if name not in ("adapter", "checkpoints", "model")]
"""The folders in which a new run accepts files."""
NAMES = ["notes.txt", "model-q4.gguf", "shard-notes.safetensors", "old/a.json", "1700000000.jsonl"]
NO_LAPSE = plants.set_attribute("mptj_trainer.output.owner:LAPSE_SECONDS", 0)
SMALL_PARTS = plants.set_attribute("mptj_trainer.output.sinks.history_files:PART_BYTES", 1)


def changed(spec, **training):
    return spec.but(training=spec.training.but(**training))


class Scatterer:
    def __init__(self, output):
        self.output, self.files, self._random = output, {}, random.Random(SEED)

    def scatter(self, folders):
        """Two files in each of these folders, and in the folder of each checkpoint."""
        saved = [name for name in (self.output / "checkpoints").names() if name.startswith("step")]
        for folder in (*folders, *(f"checkpoints/{name}" for name in saved)):
            for name in self._random.sample(NAMES, 2):
                self.write(f"{folder}/{name}")

    def write(self, path):
        self.files[path] = f'{{"step": 3, "mine": {self._random.random()}}}\n'.encode()
        self.output.write(path, self.files[path])

    def check(self):
        assert {path: self.output.read(path) for path in self.files} == self.files


@plants.plant
def diverges_after(step):
    def wrapper(original, loop, number, share):
        if number == step + 1:
            for weight in loop.steps.queue.sharded.weights().values():
                weight.local.fill_(float("nan"))
        return original(loop, number, share)

    plants.around(plants.STEP, wrapper)


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    """An empty output folder's URI, and the plants that let the ranks reach it."""
    if request.param == "disk":
        return str(tmp_path / "run"), []
    return f"s3://runs/{tmp_path.name}", [request.getfixturevalue("s3")]


def test_a_users_files_outlive_every_start_prune_rollback_and_export(new_spec, store, tmp_path):
    uri, planted = store[0], [SMALL_PARTS, *store[1]]
    (held_out := tmp_path / "eval.txt").write_text("Some words to evaluate on. " * 3)
    spec = new_spec(
        data={"eval": [{"uri": str(held_out)}]},
        training={"steps": 20, "logEverySteps": None, "evalEverySteps": 10, "evalAtStart": True},
        output={"uri": uri, "checkpointEverySteps": 2, "keepCheckpoints": 2, "keepBest": True},
    )
    user = Scatterer(Folder.at(uri))
    user.scatter(UNCLAIMED)
    # A job that fails at step 0 is mended into another run.
    play_round(changed(spec, seed=5), *planted, plants.fault_at(1, "raise"))
    assert checkpoint_steps(spec) == [0]
    user.scatter(UNCLAIMED)
    (stopped,) = play_round(spec, *planted, plants.stop_after(3))
    assert stopped.ending.reason == "Stopped"
    user.scatter(FOLDERS)
    (diverged,) = play_round(spec, *planted, diverges_after(6))
    assert (diverged.ending.reason, max(checkpoint_steps(spec))) == ("Diverged", 6)
    user.scatter(FOLDERS)
    train(spec, *planted)
    user.check()

    user.scatter(FOLDERS)
    user.write("model/README.md")
    user.output.write("model/generation_config.json", b'{"temperature": 0.5}')
    first_weights = user.output.read("model/model.safetensors")
    run = train(changed(spec, steps=22, decay_steps=20), *planted)
    user.check()
    assert column(spec, "step") == [0, 10, 20, 22]
    assert user.output.read("model/model.safetensors") != first_weights
    aside = user.output / "set-aside" / "5" / "model"
    assert aside.names() == ["generation_config.json"]
    assert aside.read("generation_config.json") == b'{"temperature": 0.5}'
    assert "set-aside/5: model/generation_config.json." in run.heard("warning")[-1]


def test_pruning_reads_no_path_as_a_pattern():
    """On a file system whose `rm` does, as that of `gs://`."""
    runs = [Folder.at(f"memory://runs/{name}/checkpoints") for name in ("exp[1]", "exp1")]
    try:
        for run in runs:
            run.filesystem.pipe_file(f"{run.path}/step-2-fence-1/shard-00000.safetensors", b"")
        retention.sweep_uncommitted(runs[0])
        assert [len(run.filesystem.find(run.path)) for run in runs] == [0, 1]
    finally:
        fsspec.filesystem("memory").rm("/runs", recursive=True)


def test_a_base_where_the_run_would_write_is_refused_before_anything_is_written(new_spec, tmp_path):
    base = reference.save_model(tmp_path / "model")
    before = exporting.files_in(tmp_path)
    run = attempt(new_spec(model=from_folder(base), output={"uri": str(tmp_path)}))
    assert run.ending.reason == "BadInput"
    assert "lies where the run writes its own model" in run.ending.message
    assert exporting.files_in(tmp_path) == before


def test_a_base_that_is_put_there_after_a_failed_start_is_not_replaced(new_spec, tmp_path):
    spec = new_spec(model=from_folder(tmp_path / "model"), output={"uri": str(tmp_path)})
    assert attempt(spec).ending.reason == "BadInput"
    base = reference.save_model(tmp_path / "model")
    before = exporting.files_in(base)
    assert attempt(spec, NO_LAPSE).ending.reason == "BadInput"
    assert exporting.files_in(base) == before


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({"model": from_folder("out")}, True),
        ({"model": {"tokenizer": "link/adapter"}}, True),
        ({"data": {"eval": [{"uri": "out/history.jsonl"}]}}, True),
        ({"data": {"train": [{"uri": "out/checkpoints/*.txt"}]}}, True),
        ({"model": from_folder("out/model-2"), "data": {"train": [{"uri": "out/history"}]}}, False),
        ({"model": from_folder("."), "data": {"train": [{"uri": "gs://out/model"}]}}, False),
    ],
)
def test_which_inputs_are_in_the_runs_way(new_spec, tmp_path, monkeypatch, changes, refused):
    monkeypatch.chdir(tmp_path)
    Path("link").symlink_to("out")
    try:
        overlap.refuse_inputs_in_output(new_spec(output={"uri": "out"}, **changes))
    except BadInputError as error:
        assert refused, error  # noqa: PT017
    else:
        assert not refused


def test_a_changed_copy_is_refused_and_a_renamed_job_resumes(new_spec):
    spec = new_spec()
    (first,) = play_round(spec, plants.stop_after(3), name="first")
    before = exporting.files_in(spec.output.uri)
    (copy,) = play_round(changed(spec, learning_rate=0.1), NO_LAPSE, name="copy")
    assert copy.ending.reason == "BadInput"
    assert "job default/first, which differs in training.learningRate" in copy.ending.message
    assert exporting.files_in(spec.output.uri) == before
    (start,) = Path(spec.output.uri, "starts").iterdir()
    whole = start.read_bytes()
    start.write_bytes(whole[:20])
    (copy,) = play_round(changed(spec, learning_rate=0.1), NO_LAPSE, name="copy")
    assert f"{start.name} is damaged" in copy.ending.message
    start.write_bytes(whole)
    (renamed,) = play_round(spec, NO_LAPSE, name="renamed")
    assert (renamed.ending.reason, renamed.setup.resumed_from_step) == ("Completed", first.step)


def test_a_job_that_comes_back_to_extend_anothers_run_is_not_taken_for_a_copy(new_spec):
    spec, job = new_spec(), {"name": "long", "job": "0123456789"}
    crash = plants.fault_in("mptj_trainer.training.assembly:Assembly.build", "raise")
    play_round(spec, crash, **job)
    (other,) = play_round(changed(spec, steps=2), NO_LAPSE, name="short")
    assert other.ending.reason == "Completed"
    (back,) = play_round(spec, plants.stop_after(3), NO_LAPSE, number=2, **job)
    assert (back.ending.reason, back.setup.resumed_from_step) == ("Stopped", 2)

    (last,) = play_round(spec, number=3, **job)
    assert last.ending.reason == "Completed", last.ending.message
    records = sorted(Path(spec.output.uri, "starts").iterdir())
    assert [json.loads(path.read_text())["name"] for path in records] == ["long", "short", "long"]


def test_the_best_checkpoint_stays_until_a_job_says_otherwise(new_spec, tmp_path):
    (unlike := tmp_path / "eval.txt").write_text("\x01\x02" * 40)
    spec = new_spec(
        data={"eval": [{"uri": str(unlike)}]},
        training={"steps": 4, "evalEverySteps": 2, "schedule": "constant"},
        output={"keepCheckpoints": 1},
    )
    kept = []
    for steps, keep_best in ((4, True), (6, None), (8, None), (10, False)):
        train(changed(spec, steps=steps).but(output=spec.output.but(keep_best=keep_best)))
        kept.append(checkpoint_steps(spec))
    assert kept == [[2, 4], [2, 6], [2, 8], [10]]


def test_a_users_files_outlive_snapshots_a_rescue_and_adapter_exports(
    mptj_here, new_spec, store, tmp_path
):
    uri, planted = store
    base = reference.save_model(tmp_path / "base")
    spec = new_spec(
        model=from_folder(base, lora={"rank": 2}),
        training={"logEverySteps": None, "schedule": "constant"},
        output={"uri": uri, "checkpointEverySteps": 3, "keepCheckpoints": 1},
    )
    user = Scatterer(Folder.at(spec.output.uri))
    with closing(Crew(spec, *planted, at_every_step())) as crew:
        (worker,) = crew.hire(1)
        for step in (5, 8):
            crew.play([worker], plants.fault_at(step, "SIGKILL"))
            user.scatter(FOLDERS)
        crew.wait_for(worker.leave())
    assert checkpoint_steps(spec) == [7]
    for steps in (8, 9):
        train(changed(spec, steps=steps), *planted, NO_LAPSE)
        user.check()
        user.scatter(FOLDERS)
    user.output.write("starts/20240101-notes.json", b"[]")
    exported = mptj_here("export", spec.output.uri, "--to", tmp_path / "copy")
    assert exported.returncode == 0, exported.stderr
    user.check()
    assert [each.step for each in HistoryReader(user.output).read()] == [8, 9]


def test_a_users_files_outlive_a_branch_in_its_folder_and_in_its_source(new_spec, store):
    uri, planted = store
    training = {"steps": 4, "logEverySteps": None, "schedule": "constant"}
    output = {"checkpointEverySteps": 2, "keepCheckpoints": 1}
    source = new_spec(training=training, output=output | {"uri": f"{uri}/source"})
    branch = new_spec(
        model=branch_of(source), training=training, output=output | {"uri": f"{uri}/branch"}
    )
    in_source, in_branch = (Scatterer(Folder.at(each.output.uri)) for each in (source, branch))
    train(source, *planted)
    in_source.scatter(FOLDERS)
    in_branch.scatter(UNCLAIMED)
    play_round(branch, *planted, plants.fault_at(1, "SIGKILL"))
    assert checkpoint_steps(branch) == [0]
    in_branch.scatter(FOLDERS)
    train(branch, *planted)
    assert checkpoint_steps(branch) == [4]
    in_source.check()
    in_branch.check()


def test_what_an_export_with_no_record_copied_from_the_source_is_set_aside(new_spec, tmp_path):
    base = reference.save_model(tmp_path / "base")
    spec = new_spec(model=from_folder(base), training={"steps": 2, "schedule": "constant"})
    train(spec)
    output = Path(spec.output.uri)
    (output / "fences/exported.json").unlink()
    for folder, name in itertools.product((base, output / "model"), ("chats.json", "README.md")):
        (folder / name).write_text("private")
    (output / "model/mine.txt").write_text("mine")
    run = train(changed(spec, steps=3))
    assert "so check these before you share it: mine.txt." in run.heard("warning")[-1]
    assert b"private" not in exporting.files_in(output / "model").values()
    assert (output / "set-aside/2/model/chats.json").read_text() == "private"
    assert (output / "model/mine.txt").read_text() == "mine"


def test_a_card_that_the_user_writes_after_a_failed_export_stays(new_spec):
    spec = new_spec(training={"steps": 2})
    assert attempt(spec, plants.disk_full_in("model.safetensors")).ending.reason == "StorageFull"
    Folder.at(spec.output.uri).write("model/README.md", b"mine")
    train(spec, NO_LAPSE)
    assert Path(spec.output.uri, "model/README.md").read_text() == "mine"
