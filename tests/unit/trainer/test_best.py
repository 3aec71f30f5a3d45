"""Which step is the best, which checkpoints that keeps, and what a round says of them."""

import io

import pytest
from rich.console import Console

from mptj_api.protocol.figures import MAX_NAMED_LOSSES, Progress, Saved
from mptj_api.spec import TrainingSpec
from mptj_cli.run.display import audience_for
from mptj_trainer.agent.logs.lines import Narrator, figures
from mptj_trainer.loop.best import Best
from mptj_trainer.loop.evaluation import Evaluation
from mptj_trainer.numerics.scaling import Numerics
from mptj_trainer.output.checkpoints import checkpoint, retention
from mptj_trainer.output.checkpoints.checkpoint import CheckpointManifest, RunState
from mptj_trainer.ranks.channel import RankEvent
from mptj_trainer.stores.folders import Folder
from mptj_trainer.training.reruns import rate_jump

STEP = Progress(step=4, total_steps=9, loss=2, grad_norm=0.5, learning_rate=1e-4, epoch=1.5)


def commit(folder, step, *, skipped, best=None):
    numerics = Numerics(mode="fp16", skipped_in_a_row=int(skipped))
    progress = STEP.but(best_step=best)
    state = RunState(step=step, numerics=numerics, job="", world_size=1, progress=progress)
    manifest = CheckpointManifest(state=state, time=0, header_checksums=[])
    checkpoint.commit(folder / checkpoint.checkpoint_name(step, 1), manifest)


def test_the_best_is_the_first_of_the_lowest_finite_losses():
    best = Best(is_kept=True)
    best.recall({0: None, 2: 3.0, 4: 3.0}, at_hand={0, 2, 4})
    best.consider(6, None)
    best.consider(8, 3.0)
    assert (best.step, best.warning()) == (2, None)


def test_a_step_without_weights_is_not_the_best():
    best = Best(is_kept=True)
    best.recall({2: 1.0, 4: 3.0}, at_hand={4})
    assert (best.step, best.warning()[:7]) == (4, "Step 2 ")
    best.consider(6, 0.5)
    assert (best.step, best.warning()) == (6, None)


@pytest.mark.parametrize(
    ("bests", "skipped", "kept"),
    [
        ({0: 0, 2: 0, 4: 0}, [], [4, 0]),
        ({2: 2, 4: 2, 6: 4}, [], [6, 4]),
        ({2: 2, 4: 2, 6: 6, 8: 6}, [6, 8], [8, 6, 4, 2]),
        ({2: 2, 4: None}, [], [4]),
    ],
    ids=["step-0", "saved-before-evaluated", "for-a-roll-back", "turned-off"],
)
def test_pruning_knows_the_best_from_the_manifests_alone(tmp_path, bests, skipped, kept):
    """As it must when an agent stores a snapshot."""
    folder = Folder.at(str(tmp_path))
    for step, best in bests.items():
        commit(folder, step, skipped=step in skipped, best=best)
        retention.prune(folder, 1, ())
    assert [saved.step for saved in checkpoint.committed(folder)] == kept


def test_step_0_is_no_reason_to_start_over_after_divergence(tmp_path):
    folder = Folder.at(str(tmp_path))
    for step in (0, 4, 8):
        commit(folder, step, skipped=step > 0)
    retention.roll_back(folder, ())
    assert [saved.step for saved in checkpoint.committed(folder)] == [4, 0]


def test_a_roll_back_leaves_a_users_file_in_a_checkpoints_folder(tmp_path):
    folder = Folder.at(str(tmp_path))
    for step in (4, 8):
        commit(folder, step, skipped=step == 8)
    doomed = folder / checkpoint.checkpoint_name(8, 1)
    doomed.write("notes.txt", b"mine")
    retention.roll_back(folder, ())
    assert doomed.names() == ["notes.txt"]


def test_a_last_step_that_was_never_measured_shows_only_its_evaluation():
    unmeasured = Evaluation(4, 1.5, {}).added_to(Progress(step=4, total_steps=4))
    assert figures(unmeasured) == "eval 1.5000"
    assert figures(unmeasured.but(step_seconds=1)).startswith("loss not finite")


def test_a_report_gets_the_first_names_whose_losses_are_finite():
    losses = {f"n{index}": float(index) or None for index in range(256)}
    progress = Evaluation(4, None, losses).added_to(STEP)
    assert list(progress.eval_losses) == list(losses)[1:MAX_NAMED_LOSSES]
    assert Progress.model_validate_json(progress.to_json()) == progress
    assert "eval not finite (n1 1.0000, " in figures(progress)


def test_a_run_that_has_logged_only_step_0_can_be_made_longer():
    training = TrainingSpec(steps=20, learning_rate=1e-3)
    assert rate_jump(training, Progress(step=0, total_steps=9), 20) is None


def test_the_first_releases_stored_evaluation_shows_only_at_the_last_step():
    old = STEP.but(eval_loss=1.5)
    assert ["eval 1.5000" in figures(old.but(step=step)) for step in (4, 9)] == [False, True]


def test_a_step_that_is_saved_again_after_going_back_is_told_again():
    narrator = Narrator()

    def told(time, **fields):
        event = RankEvent(rank=0, checkpoint=Saved(step=4, time=time), **fields)
        return list(narrator.everything(event))

    said = ["Checkpoint at step 4"]
    assert [told(1, only_found=True), told(2), told(2), told(3)] == [[], said, [], said]


def test_loading_is_told_once_a_round_though_a_download_interrupts_it():
    narrator, one_round = Narrator(), ["downloading", "loading"] * 2 + ["training"]
    events = (RankEvent(rank=0, activity=activity) for activity in one_round * 2)
    told = [list(narrator.everything(event)) for event in events]
    assert told == [[], ["Loading"], [], [], []] * 2


def test_a_terminal_gets_each_evaluation_once_and_all_figures_at_80_columns():
    console = Console(file=io.StringIO(), force_terminal=True, color_system=None, width=80)
    evaluated = Evaluation(4, 1.5, {"web": 1.25}).added_to(STEP)
    with audience_for(console) as bar:
        for progress in (evaluated, evaluated, evaluated.but(step=5, loss=1, mfu=0.4)):
            bar.hear(RankEvent(rank=0, progress=progress))
    shown = console.file.getvalue()
    assert (shown.count("eval"), shown.count("step 4/9  eval 1.5000 (web 1.2500)")) == (1, 1)
    assert "loss 1.0000  lr 1.00e-04  grad norm 0.5  epoch 1.50  0 tokens/s  MFU 40.0%" in shown
