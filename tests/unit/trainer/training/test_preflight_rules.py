import pytest
import torch

from mptj_trainer.ranks.faults import WrongResultError
from mptj_trainer.training.preflight import product
from mptj_trainer.training.preflight.outcomes import RankFinding, judge

CPU = torch.device("cpu")


@pytest.mark.parametrize("mode", ["fp32", "bf16", "fp16", "fp8"])
def test_the_product_is_exact_and_draws_no_random_numbers(mode):
    before = torch.get_rng_state()
    assert product.measure(mode, CPU, 0) > 0
    assert torch.equal(torch.get_rng_state(), before)


def test_no_order_of_adding_can_round_at_a_gpus_size(monkeypatch):
    monkeypatch.setitem(product._SIDES, "cpu", product._SIDES["cuda"])
    left, right, answer = product._problem("fp32", CPU)
    left, right = left[:128], right[:, :128]
    for factor in (left, right):
        assert torch.equal(factor.to(torch.float8_e4m3fn).float(), factor.round())
    assert (left.abs() @ right.abs()).max() <= 256
    assert torch.equal(left @ right, answer[:128, :128])
    assert answer.count_nonzero() > 0.95 * answer.numel()


def test_a_later_product_that_writes_nothing_is_wrong(monkeypatch):
    kernels = iter([product._multiply, product._multiply, lambda *_: None])
    monkeypatch.setattr(product, "_multiply", lambda *args: next(kernels)(*args))
    with pytest.raises(WrongResultError, match="known bf16 product"):
        product.measure("bf16", CPU, 0)


@pytest.mark.parametrize(
    ("seconds", "newcomers", "device", "slow"),
    [
        ([[9]], {0}, "cuda", []),
        ([[1], [2.1]], {0, 1}, "cuda", [1]),
        ([[1], [1.9]], {0, 1}, "cuda", []),
        ([[1], [2.1]], {0, 1}, "cpu", []),
        ([[3.1], [1]], {0, 1}, "cpu", [0]),
        ([[9], [9], [9]], {0, 1, 2}, "cuda", []),
        ([[1], [9], [9]], {0, 1, 2}, "cuda", []),
        ([[1], [9], [1], [9]], {0, 1, 2, 3}, "cuda", [1, 3]),
        ([[1, 1], [1, 9], [1, 1]], {1}, "cuda", [1]),
        ([[1], [9], [1]], {2}, "cuda", []),
        ([[0], [1]], {0, 1}, "cpu", []),
    ],
)
def test_a_newcomer_is_slow_only_beside_most_of_its_peers(seconds, newcomers, device, slow):
    findings = [
        RankFinding(worker=worker, seconds=each)
        for worker, own in enumerate(seconds)
        for each in own
    ]
    outcomes = judge(findings, newcomers, device)
    assert [worker for worker, outcome in enumerate(outcomes) if outcome.slow] == slow
    assert [outcome.seconds for outcome in outcomes] == list(map(max, seconds))


def test_a_worker_that_computes_wrongly_sets_no_standard():
    findings = [RankFinding(worker=0, seconds=1), RankFinding(worker=0, wrong="Wrong.")]
    wrong, other = judge([*findings, RankFinding(worker=1, seconds=9)], {0, 1}, "cuda")
    assert (wrong.wrong, other.slow, other.unfit_worker) == ("Wrong.", "", 0)
