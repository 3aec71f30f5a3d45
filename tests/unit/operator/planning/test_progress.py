"""Which changes of status can wait to be written, and which can't."""

import pytest

from mptj_api.protocol.figures import LayerFigures
from mptj_api.reasons import Reason
from mptj_operator.planning.round.progress import LAYER_MOVES_TOLD_A_ROUND, without_progress
from tests.unit.operator.world import training


def test_further_steps_can_wait():
    world = training(1)
    before, after = world.status, world.train(5)
    assert after.progress.step == before.progress.step + 5
    assert without_progress(after) == without_progress(before)


def test_a_checkpoint_cannot_wait():
    world = training(1, output={"checkpointEverySteps": 11})
    before, after = world.status, world.train()
    assert without_progress(after) != without_progress(before)


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda s: s.but(progress=None), id="whether a step has been logged"),
        pytest.param(lambda s: s.but(current=s.current.but(stop=True)), id="a stop"),
        pytest.param(lambda s: s.but(totals=s.totals.with_round(Reason.CRASHED)), id="a round"),
        pytest.param(lambda s: s.but(clocks=s.clocks.but(active_since=None)), id="a clock"),
    ],
)
def test_what_is_kept_beside_the_figures_of_a_step_cannot_wait(change):
    status = training(1).status
    assert without_progress(change(status)) != without_progress(status)


def test_status_keeps_the_layers_that_left_fp8_and_tells_of_each_once():
    world = training(1)
    (worker,) = world.members()

    def report(names, count):
        layers = LayerFigures(bf16_layers=list(names), bf16_layer_count=count)
        agent = worker.agent
        agent.report = agent.report.but(progress=agent.report.progress.but(layers=layers))
        return world.settle().bf16_layers

    assert report("", 0) is None
    assert report("ab", 2) == ["a", "b"]
    assert world.train().bf16_layers == ["a", "b"], "a report without layers says nothing of them"
    assert report("bc", 3) == ["a", "b", "c"]
    assert report("a", 1) == ["a"], "the run went back"
    assert [event.message for event in world.events if event.reason == "LayersMoved"] == [
        "Moved from FP8 to BF16, which makes 2 in all: a, b.",
        "Moved from FP8 to BF16, which makes 3 in all: c.",
    ]


def test_ever_new_layer_names_flood_neither_events_nor_status():
    world = training(1)
    agent = world.members()[0].agent
    for count in range(1, LAYER_MOVES_TOLD_A_ROUND + 3):
        before = without_progress(world.status)
        layers = LayerFigures(bf16_layers=[f"layer{count}"], bf16_layer_count=count)
        agent.report = agent.report.but(progress=agent.report.progress.but(layers=layers))
        assert (without_progress(world.settle()) == before) == (count > LAYER_MOVES_TOLD_A_ROUND)
        assert world.status.bf16_layers[-1] == f"layer{count}"
    assert sum(event.reason == "LayersMoved" for event in world.events) == LAYER_MOVES_TOLD_A_ROUND
