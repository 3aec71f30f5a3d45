import pytest
from pydantic import ValidationError

from mptj_api.protocol.figures import MAX_LAYER_NAME_LENGTH, LayerFigures, as_layer_name
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.memory import Deployment
from mptj_api.spec import JobSpec, PrecisionSpec
from mptj_cli.plan import model_shape


def footprint(mode="fp8", **precision):
    fields = {
        "gpusPerWorker": 8,
        "model": {"preset": "1b"},
        "data": {"train": [{"uri": "sample://python-docs"}], "sequenceLength": 4096},
        "training": {"steps": 1, "learningRate": 1e-3},
        "precision": {"mode": mode, **precision},
        "sharding": {"strategy": "gradOp"},
        "output": {"uri": "/runs/a"},
    }
    spec = JobSpec.model_validate(fields)
    return Deployment(spec, model_shape(spec), mode, 1, 80 * GIB).footprint(1, "none")


def test_fp8_settings_beside_another_mode_are_refused():
    with pytest.raises(ValidationError, match="the fp8 settings need mode fp8"):
        PrecisionSpec.model_validate({"fp8": {"adaptive": True}})


def test_the_plan_counts_weights_that_are_gathered_in_bf16():
    plain, bf16 = footprint(), footprint("bf16")
    for settings in ({"recipe": "rowwise"}, {"adaptive": True}):
        found = footprint(fp8=settings)
        assert (found.activations, found.working) == (plain.activations, bf16.working)
    assert plain.working < footprint(fp8={"exclude": ["down_proj"]}).working < bf16.working


def test_the_plan_counts_the_inputs_that_excluded_layers_keep():
    more = footprint(fp8={"exclude": ["*.down_proj"]}).activations - footprint().activations
    assert more == 16 * 4096 * 8192 * 2


@pytest.mark.parametrize(
    "fields",
    [
        {"activations": dict.fromkeys("abcd", 1)},
        {"gradients": {"a": float("inf")}},
        {"fp8Errors": {'a"b': 1}},
        {"gradientLimit": 0},
        {"bf16Layers": ["a"] * 17},
        {"bf16Layers": ["a" * (MAX_LAYER_NAME_LENGTH + 1)]},
    ],
)
def test_a_reports_layers_are_bounded(fields):
    with pytest.raises(ValidationError):
        LayerFigures.model_validate(fields)


def test_any_modules_name_can_be_reported():
    (name,) = LayerFigures(bf16_layers=[as_layer_name("x" * 99 + ".couche é.0")]).bf16_layers
    assert name.endswith("x.couche__.0")
