"""The choice of a round's layout, and the counts that it rests on."""

import random
from dataclasses import replace
from itertools import product

import pytest

from mptj_api.protocol.down import Remedies
from mptj_api.sizing import search
from mptj_api.sizing.cost import step_traffic
from mptj_api.sizing.hardware import GIB
from mptj_api.sizing.layout import HeadShare, Layout
from mptj_api.sizing.memory import USABLE_SHARE, Deployment
from tests.unit.api.layouts import SHAPES, job


def widths(deployment, remedies=None):
    layout = search.fastest(deployment, remedies).deployment.layout
    return layout.data, layout.context, layout.expert


@pytest.mark.parametrize(
    ("model", "workers", "length"),
    [("135m", 1, 1024), ("1b", 1, 2048), ("8b", 1, 4096), ("8b", 4, 8192), ("70b", 8, 4096)],
)
def test_an_ordinary_job_gets_data_parallelism_alone(model, workers, length):
    deployment = job(model, workers=workers, length=length)
    assert search.fastest(deployment) == (deployment, deployment.choose())


def test_a_row_that_fits_no_rank_is_split_before_anything_is_tiled_or_offloaded():
    deployment = job(length=262_144, rows=8)
    plan = search.fastest(deployment)
    assert not deployment.choose().fits
    assert deployment.squeeze(deployment.choose()).fits
    assert plan.deployment.context > 1
    assert (plan.choice.fits, plan.choice.tiled, plan.choice.offloaded_blocks) == (True, False, 0)


def test_longer_rows_get_tiled_mlps_and_then_only_as_much_offloading_as_they_need():
    tiled, offloaded = (search.fastest(job(length=n * 2**20, rows=1)).choice for n in (1, 2))
    assert (tiled.fits, tiled.tiled, tiled.offloaded_blocks) == (True, True, 0)
    assert (offloaded.fits, offloaded.tiled) == (True, True)
    one_input = 2 * 2**20 // 8 * 4096 * 2
    assert offloaded.offloaded_bytes == offloaded.offloaded_blocks * one_input > 0
    assert offloaded.footprint.reserved + one_input > USABLE_SHARE * 80 * GIB


def test_ranks_that_would_have_no_row_share_the_rows():
    data, context, _ = widths(job(workers=3, rows=8, length=32_768))
    assert context > 1
    assert data <= 8


def test_rows_are_split_within_a_worker_where_that_is_enough():
    assert widths(job(workers=4, rows=4, length=131_072)) == (4, 8, 1)


def test_a_layout_within_a_worker_sends_no_tokens_to_other_workers():
    def sent(context):
        deployment = job(
            workers=4, rows=32 // context, length=4096 * context, activationCheckpointing="full"
        )
        deployment = replace(deployment, context=context)
        return step_traffic(deployment, deployment.choose()).of_worker

    assert sent(1) == sent(8) < sent(16)


def test_experts_are_spread_where_a_whole_block_does_not_fit():
    deployment = job("wide-blocks", workers=4, rows=32, length=16_384)
    plan = search.fastest(deployment)
    assert not deployment.squeeze(deployment.choose()).fits
    assert (plan.choice.fits, plan.deployment.expert > 1) == (True, True)


def test_experts_are_spread_only_where_tokens_cost_less_to_move_than_weights():
    few_tokens = job("235b-a22b", workers=16, rows=128, length=2048, gib=180)
    assert few_tokens.choose().fits
    plan = search.fastest(few_tokens)
    assert plan.deployment.expert > 1
    assert widths(job("30b-a3b", workers=2, rows=16, length=32_768, gib=180)) == (16, 1, 1)


def test_a_width_that_the_spec_sets_is_obeyed_even_if_it_is_slow_or_does_not_fit():
    assert widths(job(contextParallel=4)) == (2, 4, 1)
    assert widths(job("30b-a3b", workers=2, contextParallel=2, expertParallel=16)) == (8, 2, 16)
    plan = search.fastest(job(length=2**21, rows=1, contextParallel=1))
    assert (plan.deployment.context, plan.choice.fits) == (1, False)


def test_a_width_that_failed_is_left_out_unless_the_spec_sets_it():
    without = frozenset({"contextParallel", "expertParallel"})
    deployment = job("235b-a22b", workers=16, rows=16, length=8192)
    assert min(widths(deployment)[1:]) > 1
    assert widths(replace(deployment, without=without)) == (128, 1, 1)
    assert widths(replace(job(contextParallel=2), without=without)) == (4, 2, 1)


def test_rows_stay_whole_in_a_model_that_cannot_split_them():
    shape = replace(SHAPES["8b"], splits_rows=False)
    plan = search.fastest(replace(job(length=262_144, rows=8), shape=shape))
    assert (plan.deployment.context, plan.choice.fits, plan.choice.tiled) == (1, True, True)
    assert "can't be split" in search.refusal(replace(job(contextParallel=2), shape=shape))


def test_a_width_that_suits_neither_the_model_nor_the_round_is_refused_with_the_cure():
    assert "has no experts" in search.refusal(job(expertParallel=2))
    on_three = replace(job(workers=2, contextParallel=16), workers=3)
    assert "does not divide 24 ranks. Leave it out" in search.refusal(on_three)


def test_a_cap_on_planned_bytes_widens_the_layout():
    deployment, lean = job(length=32_768), Remedies(micro_batch_size=1, full_checkpointing=True)
    before = search.fastest(deployment, lean)
    cap = round(0.8 * before.choice.footprint.reserved)
    after = search.fastest(deployment, lean.but(planned_bytes=cap))
    assert after.choice.footprint.reserved <= cap
    assert after.deployment.context > before.deployment.context == 1


def test_the_cures_for_state_that_cannot_fit_have_been_planned():
    assert search.refusal(job("70b")).endswith("3 workers, or set sharding.cpuOffload.")
    assert search.refusal(job("70b", strategy="gradOp")).endswith("full and use 3 workers.")
    assert search.refusal(job("70b", length=2**24)).endswith("use larger GPUs.")


def random_job(seed):
    pick = random.Random(seed).choice
    return job(
        pick(["1b", "8b", "8b", "70b", "30b-a3b", "wide-blocks"]),
        workers=pick([1, 2, 3, 4, 6, 7, 16]),
        gpus=pick([1, 2, 3, 8, 8]),
        rows=pick([1, 5, 8, 32, 256]),
        length=pick([16, 1000, 4096, 32_768, 300_000, 2**21]),
        micro=pick([None, None, None, 2]),
        gib=pick([24, 40, 80, 180]),
        strategy=pick(["full", "full", "full", "hybrid", "gradOp", "none"]),
        activationCheckpointing=pick(["auto", "auto", "auto", "none", "selective", "full"]),
        cpuOffload=pick([False, False, True]),
    )


def every_layout(deployment):
    layout, shape = deployment.layout, deployment.shape
    return [
        replace(deployment, context=context, expert=expert)
        for context in range(1, shape.heads + 1)
        for expert in range(1, shape.spread_experts + 1)
        if layout.ranks % context == layout.shards % expert == 0
    ]


def test_a_chosen_plan_is_a_real_layout_and_fits_whenever_any_does():
    seen = set()
    for seed in range(400):
        deployment = random_job(seed)
        layouts, (chosen, choice) = every_layout(deployment), search.fastest(deployment)
        plain = [each.choose() for each in layouts]
        squeezed = list(map(Deployment.squeeze, layouts, plain))
        assert chosen in layouts, seed
        assert choice.fits == any(each.fits for each in plain + squeezed), seed
        assert choice.fits == search.can_fit(deployment), seed
        if choice.tiled or choice.offloaded_blocks:
            assert not any(each.fits for each in plain), seed
        if choice.fits:
            assert choice.footprint.reserved <= USABLE_SHARE * deployment.memory, seed
        if choice.fits:
            seen |= {("context", chosen.context > 1), ("expert", chosen.expert > 1)}
            seen |= {("tiled", choice.tiled), ("offloaded", choice.offloaded_blocks > 0)}
        seen.add(("fits", choice.fits))
    assert len(seen) == 10


def test_the_least_bytes_are_what_the_leanest_remedies_lead_to():
    leanest = Remedies(micro_batch_size=1, full_checkpointing=True, planned_bytes=1)
    for seed in range(100):
        deployment = random_job(seed)
        least = search.least_bytes(deployment)
        reserved = search.fastest(deployment, leanest).choice.footprint.reserved
        assert least <= reserved <= 1.02 * least, seed


def test_the_fewest_workers_fit_and_no_fewer_do():
    found = set()
    for seed in range(120):
        deployment = random_job(seed)
        fewest = search.fewest_workers(deployment)
        if fewest:
            assert search.fastest(replace(deployment, workers=fewest)).choice.fits, seed
        fewer = (replace(deployment, workers=n) for n in range(1, min(fewest or 25, 25)))
        assert not any(map(search.can_fit, fewer)), seed
        found.add(fewest)
    assert len(found - {None, 1}) > 3
    assert search.fewest_workers(job(workers=4, contextParallel=32)) == 4


@pytest.mark.parametrize("model", ["70b", "235b-a22b"])
def test_few_layouts_are_tried_where_no_number_of_workers_fits(model, monkeypatch):
    tried, least_bytes = [], Deployment.least_bytes
    monkeypatch.setattr(Deployment, "least_bytes", lambda *a: tried.append(a) or least_bytes(*a))
    assert search.fewest_workers(job(model, length=2**24)) is None
    assert 0 < len(tried) < 1000


@pytest.mark.parametrize(
    ("queries", "keys", "context", "share"),
    [
        (32, 8, 1, (32, 8, 1)),
        (32, 8, 8, (4, 1, 1)),
        (32, 8, 32, (1, 1, 4)),
        (32, 8, 3, (11, 11, 4)),
        (9, 3, 2, (5, 5, 3)),
        (4, 1, 2, (2, 1, 2)),
    ],
)
def test_each_rank_gets_as_many_heads(queries, keys, context, share):
    assert HeadShare.of(queries, keys, context) == HeadShare(*share)


def test_every_query_head_finds_its_own_key_head_on_its_rank():
    for keys in range(1, 9):
        for per_key in range(1, 9):
            for context in range(1, keys * per_key + 3):
                share = HeadShare.of(keys * per_key, keys, context)
                for query in range(keys * per_key):
                    rank, place = divmod(query, share.queries)
                    copy = rank * share.keys + place // (share.queries // share.keys)
                    assert (rank < context, copy // share.key_copies) == (True, query // per_key)


def test_a_mixtures_flops_count_only_the_experts_that_a_token_visits():
    shape = SHAPES["30b-a3b"]
    assert shape.parameters == pytest.approx(30.5e9, rel=0.01)
    assert shape.multiplied + shape.embedding == pytest.approx(3.3e9, rel=0.02)
    twice = replace(shape, experts=replace(shape.experts, per_token=16))
    more = twice.flops_per_token(4096) - shape.flops_per_token(4096)
    assert more == 6 * 48 * 8 * 3 * 2048 * 768


def test_one_pass_reserves_no_more_than_two():
    one, two = (job("70b", workers=3, rows=rows, length=1024, micro=1) for rows in (24, 48))
    assert one.footprint(1, "none").reserved <= two.footprint(1, "none").reserved
    assert search.fastest(job("70b", workers=3, rows=24, length=2048)).deployment.context == 1


@pytest.mark.parametrize(("length", "optional"), [(32_768, True), (524_288, False), (2**20, False)])
def test_a_split_that_the_row_needs_is_never_put_on_trial(length, optional):
    deployment = job(length=length, rows=1)
    assert search.can_do_without(deployment, "contextParallel", Remedies()) == optional


@pytest.mark.parametrize(("context", "expert"), [(1, 1), (2, 1), (2, 8), (8, 4), (8, 8), (1, 16)])
def test_a_move_keeps_each_group_together_and_gives_each_rank_another_partner(context, expert):
    layout = Layout(1, 16, context, expert)
    moves = [[layout.moved(rank, shift) for rank in range(16)] for shift in range(16)]
    assert all(sorted(partners) == [*range(16)] for partners in (*moves, *zip(*moves, strict=True)))
    for roles, width in product(moves, (context, expert)):
        assert (
            len({(rank // width, role // width) for rank, role in enumerate(roles)}) == 16 // width
        )


def test_widths_that_do_not_nest_are_taken_only_if_the_spec_sets_both():
    sizes = {"workers": 3, "rows": 1, "length": 2**20, "expertParallel": 8}
    tried = [each.context for each in search._layouts(job("30b-a3b", **sizes))]
    assert tried == [1, 2, 4, 8, 24]
    fixed = search.fastest(job("30b-a3b", **sizes, contextParallel=12)).deployment.layout
    assert (fixed.context, fixed.expert, fixed.nests) == (12, 8, False)


@pytest.mark.parametrize(("gib", "length", "blamed"), [(16, 16, True), (40, 2**24, False)])
def test_undivided_experts_are_named_only_where_they_are_the_cause(gib, length, blamed):
    refusal = search.refusal(job("235b-a22b", gib=gib, length=length))
    assert "No number of workers is enough" in refusal
    assert ("no expert is divided" in refusal) == blamed
