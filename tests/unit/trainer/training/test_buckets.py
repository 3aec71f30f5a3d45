"""The shapes of unpacked rows' passes, and the plans that are made of them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from mptj_trainer.model.source.rope import rescales_with_length
from mptj_trainer.step.buckets import MAX_LENGTHS, Buckets, PassShape


def plan_for(buckets, *shares):
    return buckets.plan(np.max([buckets.demand(np.array(share)) for share in shares], 0))


@given(st.data(), st.integers(129, 2**20), st.integers(1, 100), st.booleans())
@settings(derandomize=True, max_examples=150, deadline=None)
def test_every_row_of_every_rank_fits_and_no_pass_outgrows_the_memory(data, length, rows, capped):
    micro = data.draw(st.integers(1, rows))
    buckets = Buckets.within(PassShape(micro, length), rows, micro if capped else None)
    assert len(buckets.shapes) <= MAX_LENGTHS + 1
    for shape in buckets.shapes:
        assert shape.rows * shape.length <= micro * length
        assert shape.rows <= (micro if capped else rows)
        assert shape.length == length or (shape.length < length and shape.length % 128 == 0)
    share = st.lists(st.integers(1, 200).map(lambda n: max(length // n, 1)), max_size=rows)
    shares = data.draw(st.lists(share, min_size=1, max_size=3))
    room = [shape.length for shape in plan_for(buckets, *shares) for _ in range(shape.rows)]
    for lengths in shares:
        assert len(lengths) <= len(room)
        assert all(map(int.__le__, sorted(lengths, reverse=True), room))


@pytest.mark.parametrize(
    ("micro", "lengths", "plan"),
    [
        (2, [100] * 32, [(32, 128)]),
        (32, [100] * 31 + [2000], [(4, 2048), (32, 128)]),
        (8, [2048] * 32, [(8, 2048)] * 4),
        (4, [128] * 100, [(50, 128)] * 2),
    ],
)
def test_short_rows_share_short_passes_and_full_rows_keep_the_micro_batch(micro, lengths, plan):
    buckets = Buckets.within(PassShape(micro, 2048), len(lengths))
    assert list(plan_for(buckets, lengths)) == plan


@pytest.mark.parametrize(
    ("rope", "steady_up_to"),
    [
        ({"rope_type": "dynamic", "factor": 2.0}, 1024),
        (
            {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 256}
            | {"short_factor": [1.0] * 64, "long_factor": [4.0] * 64},
            256,
        ),
    ],
)
def test_rotary_frequencies_that_follow_the_length_are_known(rope, steady_up_to):
    config = AutoConfig.for_model("llama", rope_parameters=rope, max_position_embeddings=1024)
    assert not rescales_with_length(config, steady_up_to)
    assert rescales_with_length(config, steady_up_to + 1)


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt_oss", "gpt2", "mamba"])
def test_other_positions_do_not_follow_the_length(model_type):
    assert not rescales_with_length(AutoConfig.for_model(model_type), 2**20)


def test_no_pass_outgrows_the_plan_once_the_model_has_padded_rows_to_its_chunks():
    shapes = Buckets.within(PassShape(1, 2048), 16, chunk=256).shapes
    assert [*shapes] == [(8, 256), (4, 512), (2, 1024), (1, 2048)]
