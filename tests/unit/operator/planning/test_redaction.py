"""A secret that a pod or the API server quotes reaches neither status nor an Event."""

import pytest

from tests.unit.operator.world import World, make_job, training

ENV = [{"name": "HF_TOKEN", "value": "hunter2hunter2"}, {"name": "REGION", "value": "eu-central"}]
SAID = "hunter2hunter2 is refused in eu-central"
SHOWN = "*** is refused in eu-central"


def error_of_a_round_that_has_ended():
    world = training(1, env=ENV)
    world.crash(world.members()[0], message=SAID)
    return world


def error_of_a_round_that_is_still_ending():
    world = training(2, workers=2, env=ENV)
    culprit, peer = world.members()
    world.cut_off(peer.pod.node)
    world.crash(culprit, message=SAID)
    return world


def trainers_warning():
    world = training(1, env=ENV)
    agent = world.members()[0].agent
    agent.report = agent.report.but(warning=SAID)
    return world


def refusal_of_a_pod():
    return World(make_job(env=ENV), refusing=(403, SAID)).add_nodes(1)


@pytest.mark.parametrize(
    "quoted_in",
    [
        error_of_a_round_that_has_ended,
        error_of_a_round_that_is_still_ending,
        trainers_warning,
        refusal_of_a_pod,
    ],
)
def test_a_secret_is_hidden_and_the_rest_is_shown(quoted_in):
    world = quoted_in()
    status = world.settle().to_json()
    assert SHOWN in status
    assert "hunter2" not in f"{status}{world.events}"
