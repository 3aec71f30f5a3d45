"""The preflight in real rounds on gloo. tests/null_gpu/errors/ has a GPU that fails it."""

import threading
from contextlib import ExitStack, closing, suppress

import pytest
import torch

from mptj_trainer.agent.worker import Worker
from tests.trainer import plants
from tests.trainer.harness import attempt, column, play_round, train
from tests.trainer.plants import around, plant, rank, record, recorded
from tests.trainer.snapshots.crew import Crew

PREFLIGHT = "mptj_trainer.training.preflight"
STEPS = {"steps": 2}
ECHO = ("Crashed", True)


@plant
def wrong_product(on_rank, dtype="torch.float32"):
    def multiply(original, left, right, result, scales):
        original(left, right, result, scales)
        result[5, 7] += rank() == on_rank and str(result.dtype) == dtype

    around(f"{PREFLIGHT}.product:_multiply", multiply)


@plant
def products_take(seconds_by_rank, at_first=None):
    """Each rank's time. `at_first` is for the first look alone."""
    looks = [at_first or seconds_by_rank, seconds_by_rank]

    def measure(original, mode, device, _seconds, **_options):
        original(mode, device, 0)
        return looks.pop(0)[rank()]

    around(f"{PREFLIGHT}.product:measure", measure)


@plant
def record_work(folder):
    def noting(word):
        return lambda original, *a, **k: record(folder, word) or original(*a, **k)

    around(f"{PREFLIGHT}.check:Preflight.__init__", noting("takes part"))
    around(f"{PREFLIGHT}.product:measure", noting("multiplies"))


@plant
def bad_links(of_worker, how):
    def exchange(original, links, peer, sent):
        if of_worker not in (links._place, peer):
            return original(links, peer, sent)
        if how == "hang":
            threading.Event().wait()
        if how == "no route":
            raise RuntimeError("[enforce fail at gloo/socket.cc:142] connect: No route to host")
        received = original(links, peer, sent)
        received[-1] ^= links._place == of_worker
        return received

    around(f"{PREFLIGHT}.links:Links._exchange", exchange)


@plant
def no_patience_for_a_hang():
    """The clock runs out once all that can end has ended."""

    def wait(original, tries, _seconds):
        tries = list(tries)
        while sum(not each.done() for each in tries) > (len(tries) if rank() == 1 else 1):
            original(tries, 0.01)

    around(f"{PREFLIGHT}.links:wait", wait)


@plant
def bad_sum(on_rank):
    def all_reduce(original, values):
        original(values)
        values[0] += rank() == on_rank

    around("torch.distributed:all_reduce", all_reduce)


@plant
def hang_in(name):
    def within(original, seconds, work, device):
        if work.func.__name__ != name:
            return original(seconds, work, device)
        with suppress(RuntimeError):  # No rank's time may run out before all are here.
            if torch.distributed.is_initialized():
                torch.distributed.barrier()
        return original(0, threading.Event().wait, device)

    around(f"{PREFLIGHT}.background:within", within)


@pytest.fixture
def new_crew(new_spec):
    with ExitStack() as crews:

        def make(ranks=1):
            spec = new_spec(training=STEPS, recovery={"snapshots": False})
            return crews.enter_context(closing(Crew(spec, ranks=ranks)))

        yield make


@pytest.fixture
def no_aborts(monkeypatch):
    """Every worker must come to its ending by itself."""
    monkeypatch.setattr(Worker, "abort", lambda _: None)


@pytest.fixture
def work_in(tmp_path_factory):
    """Plays a round, and gives the ranks that took part in a preflight and that multiplied."""

    def play(crew, workers, *planted, **more_of_roster):
        folder = tmp_path_factory.mktemp("work")
        crew.play(workers, *planted, record_work(folder), **more_of_roster)
        return [
            [number for number in range(4) if word in recorded(folder, number)]
            for word in ("takes part", "multiplies")
        ]

    return play


def endings(workers):
    return [(worker.report.ending.reason, worker.report.ending.echo) for worker in workers]


def test_only_the_worker_with_a_wrong_product_is_blamed_and_checked_again(
    new_crew, work_in, no_aborts
):
    crew = new_crew(ranks=2)
    workers = crew.hire(2)
    assert work_in(crew, workers, wrong_product(on_rank=1)) == [[0, 1, 2, 3]] * 2
    assert endings(workers) == [("WrongResult", False), ECHO]
    assert "On rank 1, the CPU got 1 of 36,864 values wrong" in workers[0].report.ending.message
    assert column(crew.spec, "step") == []

    assert work_in(crew, workers) == [[0, 1, 2, 3], [0, 1]]
    assert column(crew.spec, "step") == [1, 2]


def test_a_crash_in_the_preflight_is_no_broken_link_and_a_warm_start_does_nothing(
    new_crew, work_in
):
    crew = new_crew()
    workers = crew.hire(2)
    crew.play(workers, plants.fault_in(f"{PREFLIGHT}.links:Links._exchange", "SIGKILL", on_rank=1))
    lead, second = (worker.report.ending for worker in workers)
    assert (lead.echo, lead.unreachable, second.reason, second.echo) == (True, [], "Crashed", False)

    assert work_in(crew, workers, plants.fault_at(2, "SIGKILL")) == [[0, 1]] * 2
    assert work_in(crew, workers) == [[], []]
    assert column(crew.spec, "step") == [1, 2]


def test_a_slow_newcomer_is_a_straggler_once_by_its_peers_remembered_figures(
    new_crew, work_in, no_aborts
):
    crew = new_crew()
    *warm, _ = workers = crew.hire(3)
    crew.play(warm, products_take([0.001, 0.002], at_first=[0.001, 1]), replaces_stragglers=True)
    assert (endings(warm), crew.warnings()) == ([("Completed", False)] * 2, [])

    slow = products_take([None, None, 0.01])
    assert work_in(crew, workers, slow, replaces_stragglers=True) == [[0, 1, 2], [2]]
    assert endings(workers) == [ECHO, ECHO, ("Straggler", False)]
    figures = "took 10 ms for the preflight's product, 5.0 times its peers' median of 2 ms"
    assert figures in workers[2].report.ending.message

    assert work_in(crew, workers, slow, replaces_stragglers=True) == [[], []]
    assert (endings(workers), crew.warnings()) == ([("Completed", False)] * 3, [])


def test_a_slow_worker_that_would_not_be_replaced_is_a_warning(new_spec):
    spec = new_spec(training=STEPS)
    lead, second = play_round(spec, products_take([0.01, 0.001]), workers=2)
    assert lead.warning.startswith("Worker 0 took 10 ms")
    assert (second.warning, column(spec, "step")) == (None, [1, 2])


@pytest.mark.parametrize(
    ("planted", "words"),
    [
        ([bad_links(1, "corrupt")], "changes what it carries"),
        ([bad_links(1, "hang"), no_patience_for_a_hang()], "carried nothing for 20 s"),
        ([bad_links(1, "no route")], "failed (RuntimeError"),
    ],
    ids=["corrupt", "hang", "no route"],
)
def test_both_ends_name_a_broken_link(new_spec, planted, words):
    found = [report.ending for report in play_round(new_spec(), *planted, workers=3)]
    assert {(each.reason, each.echo) for each in found} == {("Unreachable", True)}
    assert [each.unreachable for each in found] == [[1], [0, 2], [1]]
    assert f"between workers 1 and 0 {words}" in found[1].message


def test_an_all_reduce_that_hangs_is_laid_to_a_lone_newcomer(new_crew, no_aborts):
    crew = new_crew()
    workers = crew.hire(3)
    crew.play(workers[:2])
    crew.play(workers, hang_in("sums_rightly"))
    assert endings(workers) == [("Unreachable", True)] * 3
    assert [worker.report.ending.unreachable for worker in workers] == [[2], [2], [0, 1]]
    assert "did not end in 300 s" in workers[2].report.ending.message


@pytest.mark.parametrize(
    ("workers", "ranks", "expected"), [(1, 2, ("WrongResult", False)), (3, 1, ECHO)]
)
def test_a_wrong_sum_blames_a_worker_only_if_it_is_alone(new_spec, workers, ranks, expected):
    reports = play_round(new_spec(), bad_sum(on_rank=1), workers=workers, ranks=ranks)
    found = [report.ending for report in reports]
    assert {(each.reason, each.echo, *each.unreachable) for each in found} == {expected}
    assert "all-reduce gave a wrong sum" in found[0].message


def test_a_product_that_hangs_is_a_gpu_fault(new_spec):
    (report,) = play_round(new_spec(), hang_in("in_every_mode"))
    assert report.ending.reason == "GpuFault"


def test_a_local_run_fails_for_a_wrong_product_in_its_fallback_unless_told_not_to_look(new_spec):
    job = {"training": STEPS, "precision": {"mode": "fp16", "fallback": "fp32"}}
    run = attempt(new_spec(**job), wrong_product(on_rank=0))
    assert (run.decision.verdict, run.ending.reason) == ("fail", "WrongResult")
    assert "known fp32 product" in run.ending.message
    train(new_spec(**job, recovery={"preflight": False}), wrong_product(on_rank=0))
