"""The recovery policy and the choice of a layout, together, in rounds that run out of memory."""

import pytest

from mptj_api.protocol.down import Remedies
from mptj_api.protocol.figures import Setup
from mptj_api.protocol.up import Ending
from mptj_api.recovery.causes import Outcome
from mptj_api.recovery.ledger import Ledger
from mptj_api.recovery.policy import decide, reconsider
from mptj_api.sizing import search
from tests.unit.api.layouts import job

OUT_OF_MEMORY = [Outcome(Ending(round=1, reason="OutOfMemory", time=0))]


def setup_of(deployment, remedies):
    chosen, choice = search.fastest(deployment, remedies)
    return Setup(
        precision="bf16",
        micro_batch_size=choice.micro_batch_size,
        activation_checkpointing=choice.checkpointing,
        recomputed_blocks=choice.recomputed_blocks,
        resumed_from_step=0,
        total_steps=1,
        layout=chosen.layout.widths,
        tiled_mlps=choice.tiled or None,
        offloaded_blocks=choice.offloaded_blocks or None,
        planned_bytes=choice.footprint.reserved,
        least_bytes=search.least_bytes(chosen),
    )


def run_out(deployment, plan=setup_of):
    """Return the setups of rounds that all run out of memory, and the last decision."""
    ledger, setups = Ledger(pool="h100"), []
    for _ in range(30):
        setups.append(setup := plan(deployment, ledger.remedies))
        decision = decide(
            deployment.spec,
            ledger,
            OUT_OF_MEMORY,
            checkpoint_step=0,
            setup=setup,
            workers=deployment.workers,
        )
        if decision.verdict == "fail":
            return setups, decision
        ledger = decision.ledger
    raise AssertionError("The rounds never end.")


@pytest.mark.parametrize(
    "deployment",
    [
        job(length=65_536),
        job(length=65_536, activationCheckpointing="full"),
        job(length=2**20, rows=1),
        job("30b-a3b", workers=2, length=16_384),
        job(length=131_072, contextParallel=1),
        job(workers=3, rows=32, length=8192),
        job("30b-a3b", workers=3, rows=32, length=8192),
    ],
    ids=["auto", "full", "tiled", "experts", "whole-rows", "uneven", "uneven-experts"],
)
def test_each_round_plans_for_less_until_the_leanest_plan_has_failed(deployment):
    setups, last = run_out(deployment)
    planned = [setup.planned_bytes for setup in setups]
    assert planned == sorted(set(planned), reverse=True)
    assert last.ledger.remedies.planned_bytes < planned[0]
    assert planned[-1] <= setups[-1].least_bytes / 0.95


def test_the_layout_widens_only_after_the_micro_batch_and_recomputation_are_spent():
    setups, _ = run_out(job(length=16_384))
    last_plain = [setup for setup in setups if setup.layout.is_plain][-1]
    assert (last_plain.micro_batch_size, last_plain.recomputed_blocks) == (1, 32)
    assert setups[-1].layout.context > 1


def test_rounds_end_even_if_the_trainer_ignores_the_cap():
    setups, _ = run_out(job(length=65_536), lambda each, _: setup_of(each, Remedies()))
    assert len(setups) > 2


def test_a_trainer_that_reports_no_plan_gets_no_cap():
    _, last = run_out(job(length=65_536), lambda *both: setup_of(*both).but(least_bytes=None))
    assert last.ledger.remedies == Remedies(micro_batch_size=1, full_checkpointing=True)


@pytest.mark.parametrize(
    ("pool", "nodes", "kept"), [("h100", "ab", True), ("h100", "abc", False), ("h200", "ab", False)]
)
def test_the_cap_is_lifted_on_more_workers_or_in_another_pool(pool, nodes, kept):
    ledger = run_out(job(workers=2, length=65_536))[1].ledger
    assert ledger.remedies.planned_bytes
    assert reconsider(ledger, pool, nodes).remedies == (ledger.remedies if kept else Remedies())


def test_fewer_workers_keep_the_remedies_but_not_the_cap():
    ledger = run_out(job(workers=2, length=65_536))[1].ledger
    assert reconsider(ledger, "h100", "a").remedies == ledger.remedies.but(planned_bytes=None)


@pytest.mark.parametrize(
    ("sharding", "named"),
    [
        ({}, {"add workers", "cpuOffload"}),
        ({"strategy": "hybrid", "cpuOffload": True}, {"strategy to full"}),
        ({"contextParallel": 2}, {"add workers", "cpuOffload", "contextParallel"}),
    ],
)
def test_the_last_advice_names_only_the_changes_that_are_left(sharding, named):
    advice = run_out(job(**sharding))[1].response
    cures = ("add workers", "cpuOffload", "strategy to full", "contextParallel", "expertParallel")
    assert {cure for cure in cures if cure in advice} == named
