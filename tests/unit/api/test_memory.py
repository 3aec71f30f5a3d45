import math
from dataclasses import replace

import pytest

from mptj_api.protocol.down import Remedies
from mptj_api.sizing import host
from mptj_api.sizing.hardware import CATALOGUE, GIB
from mptj_api.sizing.memory import USABLE_SHARE, Deployment
from mptj_api.sizing.search import state_shortfall
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec
from mptj_api.spec.presets import PRESETS


def job(preset="8b", micro=None, rows=8 * 60, length=4096, **sharding):
    return JobSpec.model_validate(
        {
            "gpusPerWorker": 8,
            "model": {"preset": preset},
            "data": {"train": [{"uri": "data"}], "sequenceLength": length},
            "training": {
                "steps": 1,
                "learningRate": 1,
                "globalBatchSize": rows,
                "microBatchSize": micro,
            },
            "sharding": sharding,
            "output": {"uri": "out"},
        }
    )


def deployment(spec, gib=80):
    return Deployment(spec, Shape.of(PRESETS[spec.model.preset]), "bf16", 1, gib * GIB)


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("135m", 134_515_008), ("1b", 1_235_814_400), ("8b", 8_030_261_248), ("70b", 70_553_706_496)],
)
def test_presets_have_the_sizes_of_the_models_that_they_are_named_for(preset, parameters):
    assert Shape.of(PRESETS[preset]).parameters == parameters


def test_flops_leave_out_only_an_untied_input_embedding():
    tied, untied = Shape.of(PRESETS["1b"]), Shape.of(PRESETS["1b"] | {"tie_word_embeddings": False})
    expected = 6 * 1_235_814_400 + 12 * 16 * 2048 * 4096
    assert tied.flops_per_token(4096) == untied.flops_per_token(4096) == expected


def padding(plan, micro):
    computed = math.ceil(plan.rows_per_rank / micro) * micro * plan.layout.ranks
    return 1 - plan.spec.training.global_batch_size / computed


@pytest.mark.parametrize("length", [256, 4096])
@pytest.mark.parametrize("cap", [None, 3])
def test_the_default_micro_batch_needs_the_fewest_passes_that_fit_and_pad_little(length, cap):
    for rows in (*range(1, 140), *range(144, 1200, 8)):
        plan = deployment(job("1b", rows=rows, length=length))
        choice, share = plan.choose(Remedies(micro_batch_size=cap)), plan.rows_per_rank
        most = 0.03 if rows % plan.layout.ranks == 0 else padding(plan, 1)
        allowed = [
            micro
            for micro in range(1, min(cap or share, share) + 1)
            if padding(plan, micro) <= most
            and plan.footprint(micro, "none").reserved <= USABLE_SHARE * plan.memory
        ]
        assert choice.micro_batch_size in allowed
        assert math.ceil(share / choice.micro_batch_size) == math.ceil(share / allowed[-1])


def test_auto_recomputes_only_as_many_blocks_as_memory_needs():
    partly = 0
    for gib in range(20, 45):
        plan = deployment(job(), gib)
        choice = plan.choose()
        if choice.fits and choice.recomputed_blocks > 1:
            fewer = plan.footprint(1, choice.checkpointing, choice.recomputed_blocks - 1)
            assert choice.footprint.reserved <= USABLE_SHARE * plan.memory < fewer.reserved
            partly += choice.recomputed_blocks < plan.shape.layers / 2
    assert partly > 3


def test_short_rows_are_not_run_one_at_a_time_to_spare_a_little_recomputing():
    plan = deployment(job("70b", rows=8 * 64, length=512, cpuOffload=True), 32)
    choice = plan.choose()
    assert (choice.fits, choice.checkpointing, choice.micro_batch_size) == (True, "full", 8)


def test_an_absurd_number_of_layers_is_refused_like_any_other_model_that_is_too_large():
    spec = job()
    spec = spec.but(model=spec.model.but(config={"num_hidden_layers": 10**12}))
    assert "No number of workers" in state_shortfall(spec, CATALOGUE["h100"], 1)
    assert (
        not replace(deployment(spec), shape=Shape.of(PRESETS["8b"] | spec.model.config))
        .choose()
        .fits
    )


def test_host_memory_holds_the_staged_checkpoint_and_what_is_offloaded():
    shape = Shape.of(PRESETS["70b"])

    def beyond_the_processes(**sharding):
        return host.memory_bytes(job("70b", **sharding), shape) - 8 * host.RANK_BYTES

    assert beyond_the_processes() == pytest.approx(12 * shape.parameters, rel=0.01)
    assert beyond_the_processes(strategy="none") == pytest.approx(12 * shape.parameters, rel=0.01)
    assert beyond_the_processes(cpuOffload=True) == pytest.approx(1.8 * 2**40, rel=0.01)


def test_auto_recomputes_more_as_memory_shrinks():
    chosen = [deployment(job(), gib).choose() for gib in range(80, 19, -1)]
    levels = [choice.checkpointing for choice in chosen if choice.fits]
    assert list(dict.fromkeys(levels)) == ["none", "selective", "full"]
    assert not chosen[-1].fits


def test_the_spec_and_remedies_overrule_the_model():
    assert deployment(job(micro=6)).choose().micro_batch_size == 6
    assert deployment(job(micro=6)).choose().checkpointing != "none"
    choice = deployment(job("1b")).choose(Remedies(micro_batch_size=2, full_checkpointing=True))
    assert (choice.micro_batch_size, choice.checkpointing) == (2, "full")


def test_state_that_cannot_fit_is_told_with_the_cure():
    h100 = CATALOGUE["h100"]
    assert "at least 3 workers" in state_shortfall(job("70b"), h100, 1)
    assert state_shortfall(job("70b"), h100, 3) is None
    assert state_shortfall(job("70b", cpuOffload=True), h100, 1) is None
    assert "set it to full" in state_shortfall(job("70b", strategy="hybrid"), h100, 64)
