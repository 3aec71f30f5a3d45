"""Jobs as a later release's CRD has them, under today's operator."""

import pytest

from mptj_api import names
from mptj_api.protocol import Assignment
from mptj_api.spec.base import FieldAt
from mptj_operator.resources.merge import merge
from mptj_operator.resources.parsing import parse_job
from mptj_operator.state.job import UnreadableJob
from tests.unit.operator.world import KEY, SPEC, START, World, training

IN_THE_RUN = {"training": {"later": True}, "data": {"train": [{"uri": "a.txt", "share": 1}]}}
BESIDE_IT = {"recovery": {"later": 5}}


def parsed(changes, status=None):
    metadata = KEY._asdict() | {"uid": "abcde-uid", "resourceVersion": "9", "generation": 1}
    metadata["creationTimestamp"] = START.isoformat()
    body = {
        "metadata": metadata,
        "spec": merge(SPEC, changes),
        "status": status and status.to_dict(),
    }
    return parse_job(body)


def warnings(world):
    return [event.message for event in world.events if event.reason == "UnknownFields"]


def test_a_job_under_way_goes_on_and_recovers():
    world = training(1)
    world.job = parsed(IN_THE_RUN, world.status)
    assert world.train(5).current.step == 15
    world.kill(world.members()[0])
    assert (world.train(5).round, world.reason()) == (2, "Training")
    assert world.reason("Understood") == "UnknownFields"
    annotations = world.members()[0].body["metadata"]["annotations"]
    assignment = Assignment.model_validate_json(annotations[names.ASSIGNMENT_ANNOTATION])
    assert {each.name: each.value for each in assignment.optional_fields} == {
        "data.train.0.share": 1,
        "training.later": True,
    }
    assert assignment.job_spec() == world.job.spec
    (warning,) = warnings(world)
    assert "data.train.0.share, training.later" in warning


@pytest.mark.parametrize(
    ("changes", "reason"), [(IN_THE_RUN, "UnknownFields"), (BESIDE_IT, "Training")]
)
def test_a_new_job_waits_only_if_it_might_train_something_else(changes, reason):
    world = World(parsed(changes)).add_nodes(1)
    world.train(1)
    assert (world.reason(), len(warnings(world))) == (reason, 1)
    assert bool(world.workers) == (reason == "Training")

    world.job = parsed({}, world.status)
    world.train(1)
    assert (world.reason(), world.reason("Understood")) == ("Training", None)


def test_a_wrong_value_beside_an_unknown_field_is_still_named():
    job = parsed(BESIDE_IT | {"workers": 0})
    assert isinstance(job, UnreadableJob)
    assert job.problem.startswith("workers: ")


def test_a_worker_takes_the_fields_that_it_knows_and_its_operator_did_not():
    paths = ["precision", "mode"], ["data", "train", 0, "later"], ["recovery", "later"]
    fields = [FieldAt(path=path, value="fp16") for path in paths]
    assignment = Assignment(
        name="a", namespace="b", uid="c", device="cpu", spec=SPEC, optional_fields=fields
    )
    assert assignment.job_spec().precision.mode == "fp16"
    with pytest.raises(ValueError, match="later"):
        assignment.but(spec=merge(SPEC, IN_THE_RUN)).job_spec()
