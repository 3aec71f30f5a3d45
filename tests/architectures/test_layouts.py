"""Architectures whose rows or experts are split give one rank's step, and the others are refused.

`MPTJ_ARCHITECTURES=all` tries every causal architecture, and a list of names tries those.
"""

import os

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mptj_api.spec import JobSpec
from tests.architectures.models import save_tiny
from tests.trainer.harness import attempt, from_folder, history, spec_fields
from tests.trainer.layouts.models import in_layout

SPREAD = {
    "gpt2": {"context"},
    "mamba2": {"context"},
    "bloom": set(),
    "deepseek_v3": {"context", "expert"},
    "deepseek_v32": {"expert"},
}
"""The axes that each can take."""
ASKED = os.environ.get("MPTJ_ARCHITECTURES", "").split() or SPREAD


@pytest.mark.parametrize("name", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if "all" in ASKED else ASKED)
def test_an_axis_gives_one_ranks_step_or_is_refused(tmp_path, name, record_property):
    save_tiny(name, tmp_path / "model")

    def step(output, ranks, **widths):
        fields = spec_fields(
            tmp_path / output,
            tmp_path / "cache",
            model=from_folder(tmp_path / "model"),
            data={"sequenceLength": 41},
            training={"steps": 1, "globalBatchSize": 2},
            recovery={"maxFailures": 0},
        )
        spec = in_layout(JobSpec.model_validate(fields), **{"context": 1, "expert": 1} | widths)
        ending = attempt(spec, ranks=ranks).ending
        if ending.reason == "BadInput":
            assert all(f"sharding.{axis}Parallel" in ending.message for axis in widths), ending
            return None
        assert ending.reason == "Completed", ending
        return [history(spec)[0][key] for key in ("loss", "grad_norm")]

    if (alone := step("alone", 1)) is None:
        assert name not in SPREAD
        return
    found = {axis: step(axis, 2, **{axis: 2}) for axis in ("context", "expert")}
    taken = {axis: figures for axis, figures in found.items() if figures}
    record_property("axes", " ".join(taken))
    assert taken == dict.fromkeys(SPREAD.get(name, taken), pytest.approx(alone, rel=1e-4))
