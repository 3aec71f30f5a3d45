"""Exchanges inside a block spread one rank's fault to its peers. The right rank is still named."""

import math
from contextlib import closing

import pytest
import torch

from tests.trainer import plants, reference
from tests.trainer.harness import attempt, column, play_round
from tests.trainer.layouts.models import EXPERTS_OF_A_RANK, assert_same, in_layout, job, widest
from tests.trainer.plants import around, plant
from tests.trainer.snapshots.crew import Crew, at_every_step
from tests.trainer.training.noise import every_step_is_suspect

LLAMA = "transformers.models.llama.modeling_llama:Llama"
MIXTURE = "transformers.models.qwen3_moe.modeling_qwen3_moe:Qwen3Moe"
AT_DEFAULT_LOGGING = {"training": {"logEverySteps": None}}


@plant
def wrong_result(target, factor, steps, on_rank, *, backward=False, always=False):
    """The function's result, or its gradient, is multiplied in a step's first attempt or in all."""
    tried, due = set(), [False]

    def begin(original, queue, step, *args):
        due[0] = step in steps and plants.rank() == on_rank and (always or step not in tried)
        tried.add(step)
        return original(queue, step, *args)

    def spoil(original, *args):
        result = original(*args)
        if due[0] and backward:
            result.register_hook(lambda gradient: gradient * factor)
        return result * factor if due[0] and not backward else result

    around(plants.ATTEMPT, begin)
    around(target, spoil)


LAYOUTS = {
    "context-2-of-2": ("dense", 2, (2, 1), f"{LLAMA}MLP.forward"),
    "context-3-of-3": ("dense", 3, (3, 1), f"{LLAMA}MLP.forward"),
    "context-2-of-4": ("dense", 4, (2, 1), f"{LLAMA}MLP.forward"),
    "both-3-of-3": ("experts", 3, (3, 3), EXPERTS_OF_A_RANK),
    "expert-3-of-3": ("experts", 3, (1, 3), f"{MIXTURE}RMSNorm.forward"),
    "expert-4-of-4": ("experts", 4, (2, 4), EXPERTS_OF_A_RANK),
    "expert-2-of-4": ("experts", 4, (1, 2), EXPERTS_OF_A_RANK),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_wrong_results_are_pinned_on_their_ranks_and_change_nothing(new_spec, tmp_path, name):
    kind, workers, widths, target = LAYOUTS[name]
    spec = in_layout(job(new_spec, tmp_path, kind, 5, **AT_DEFAULT_LOGGING), *widths)
    norm = f"{LLAMA if kind == 'dense' else MIXTURE}RMSNorm.forward"
    planted = (
        wrong_result(target, math.inf, {2}, workers - 1),
        wrong_result(target, -1000, {3}, 1),
        wrong_result(norm, 1000, {4}, 0, backward=True),
        *every_step_is_suspect(),
    )
    report = play_round(spec, *planted, workers=workers)[0]
    assert report.ending.reason == "Completed"
    blamed = {each.step: each.worker for each in report.suspect_steps}
    assert blamed == {2: workers - 1, 3: 1, 4: 0, 5: None}
    assert "repeats in each" in report.suspect_steps[-1].message
    _, norms = reference.plain_loop(spec, tmp_path)
    assert column(spec, "grad_norm")[-1] == pytest.approx(norms[-1], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "is_finite"),
    [*((name, False) for name in LAYOUTS), ("context-2-of-4", True), ("expert-2-of-4", True)],
)
def test_a_rank_that_always_errs_is_the_one_that_ends_the_round(
    new_spec, tmp_path, name, is_finite
):
    kind, workers, widths, target = LAYOUTS[name]
    spec = in_layout(job(new_spec, tmp_path, kind, 4, **AT_DEFAULT_LOGGING), *widths)
    always = wrong_result(target, math.inf, range(3, 99), 1, always=True)
    if is_finite:
        norm = f"{LLAMA if kind == 'dense' else MIXTURE}RMSNorm.forward"
        always = wrong_result(norm, 100, range(3, 99), 1, backward=True, always=True)
    endings = [report.ending for report in play_round(spec, always, workers=workers)]
    assert [at for at, ending in enumerate(endings) if not ending.echo] == [1]
    assert endings[1].reason == "WrongResult"


@pytest.mark.parametrize(
    ("kind", "widths", "layer"),
    [("dense", (2, 1), f"{LLAMA}MLP"), ("experts", (2, 2), f"{MIXTURE}RMSNorm")],
    ids=["context", "both"],
)
def test_a_straggler_shows_although_its_peer_waits_inside_a_block(
    new_spec, tmp_path, kind, widths, layer
):
    spec = in_layout(job(new_spec, tmp_path, kind, 1), *widths)
    fast, straggler = play_round(spec, slow_in_a_step(f"{layer}.forward", on_rank=1), workers=2)
    assert fast.progress.step_seconds > 1.9
    assert straggler.progress.compute_seconds > 2 > 1 > fast.progress.compute_seconds


@plant
def slow_in_a_step(target, on_rank):
    def step(original, *args):
        plants.slow(target, 2, on_rank)()
        return original(*args)

    around(plants.STEP, step)


def test_snapshots_carry_a_run_from_layout_to_layout(new_spec, tmp_path):
    spec = job(new_spec, tmp_path, "experts", 6)
    with closing(Crew(spec, at_every_step(), widest())) as crew:
        workers = crew.hire(3)
        first = crew.play(workers, plants.fault_at(3, "raise"))
        crew.lose(workers.pop())
        second = crew.play(workers, plants.fault_at(5, "raise"))
        crew.lose(workers.pop())
        third = crew.play(workers)
    setups = [each.setup for each in (first, second, third)]
    assert [(s.layout.context, s.layout.expert) for s in setups] == [(3, 3), (2, 2), (1, 1)]
    assert [(s.resumed_from_step, s.from_snapshot) for s in setups[1:]] == [(2, True), (4, True)]
    assert_same(spec, *reference.plain_loop(spec, tmp_path))


@plant
def out_of_memory_unless_split_and_tiled():
    setups = plants.watch_setups()

    def step(original, *args):
        if not (setups[0].layout.context == 2 and setups[0].tiled_mlps):
            torch.empty(2**60, dtype=torch.uint8)
        return original(*args)

    around(plants.STEP, step)


def test_running_out_of_memory_widens_the_layout_and_tiles_the_mlps(new_spec, tmp_path):
    data = {"sequenceLength": 509}
    spec = job(new_spec, tmp_path, "dense", 2, data=data, training={"globalBatchSize": 2})
    run = attempt(spec, out_of_memory_unless_split_and_tiled(), ranks=2)
    assert run.decision.verdict == "succeed", run.lines
    assert run.heard("setup")[0].layout.context == 1
    assert_same(spec, *reference.plain_loop(spec, tmp_path))
