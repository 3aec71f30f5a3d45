from math import inf

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mptj_api.errors import BadInputError
from mptj_trainer.model.fp8.layers import excluded_layers
from mptj_trainer.numerics.block_ranges import Ranges
from mptj_trainer.numerics.fp8_errors import LayerError, next_move
from tests.trainer.reference import SIZES


@pytest.fixture(scope="module")
def model():
    with torch.device("meta"):
        config = AutoConfig.for_model("llama", **SIZES | {"num_hidden_layers": 11})
        return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("patterns", "count"),
    [
        (["*.down_proj"], 11),
        (["down_proj", "mlp.*"], 33),
        (["layers.1.*"], 7),
        (["model.layers.10.self_attn.[qk]_proj"], 2),
        (["lm_head"], 0),
    ],
)
def test_patterns_match_whole_names_or_their_ends(model, patterns, count):
    assert len(excluded_layers(model, patterns)) == count


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("proj", "matches no linear"), ("*.mlp", "matches no linear"), ("*", "leaves no layer")],
)
def test_a_pattern_must_match_some_and_not_all(model, pattern, message):
    with pytest.raises(BadInputError, match=message):
        excluded_layers(model, [pattern])


@pytest.mark.parametrize(
    ("activations", "gradients", "block"),
    [
        ([1, 1, 1], [1, 1, 1], None),
        ([1, 1, inf], [inf, inf, inf], 1),
        ([inf, inf, inf], [inf, inf, inf], None),
        ([1, 1, 1], [inf, 1, 1], 0),
        ([1, 1, 1], [0, inf, 1], 1),
        ([1, 1, 1], [inf, inf, inf], None),
    ],
)
def test_no_block_is_blamed_for_what_the_embedding_or_the_head_did(activations, gradients, block):
    assert Ranges(activations, gradients, [0, 0, 0]).first_broken_block() == block


@pytest.mark.parametrize(("block", "skipped"), [(0, 2), (None, 9), (1, 9)])
def test_nothing_moves_for_a_few_bad_steps_or_where_no_fp8_layer_is_to_blame(block, skipped):
    assert next_move({"a": LayerError(0, 0.03, broke=True)}, block, skipped) is None
