import json

import pytest
from jsonschema import Draft7Validator

from mptj_api.spec.documents import read_documents
from mptj_api.spec.overrides import Override
from scripts.generate import ROOT
from scripts.generators.json_schema import PATH

SCHEMA = json.loads((ROOT / PATH).read_text())
EXAMPLES = sorted(ROOT.glob("examples/*.yaml"))


def errors(example, *changes):
    (job,), _ = read_documents(example.read_bytes())
    for change in changes:
        job = Override.parse(change).apply(job)
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(job.value)]


def test_every_example_passes():
    Draft7Validator.check_schema(SCHEMA)
    assert [errors(example) for example in EXAMPLES] == [[]] * len(EXAMPLES) != []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("wokers=2", "'wokers' was unexpected"),
        ("training.learningRte=1", "'learningRte' was unexpected"),
        ("data.train=[{uri: /a, wieght: 1}]", "'wieght' was unexpected"),
        ("training.learningRate=0", "minimum of 0"),
        ("precision.mode=int8", "is not one of"),
        ("model.fromCheckpoint.step=bset", "does not match"),
    ],
)
def test_a_misspelt_field_or_a_bad_value_fails(change, words):
    (error,) = errors(ROOT / "examples/anneal-branch.yaml", change)
    assert words in error


def test_what_kubernetes_leaves_free_passes():
    changes = (
        "model.fromCheckpoint.step=best",
        "model.config={any_name: {at: all}}",
        "resources={requests: {cpu: 2, memory: 8Gi}}",
        "precision={mode: null}",
        "metadata.labels={team: a}",
    )
    assert errors(ROOT / "examples/anneal-branch.yaml", *changes) == []
