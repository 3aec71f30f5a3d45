"""The recovery table, row by row."""

import pytest

from mptj_api.protocol.down import Remedies
from mptj_api.protocol.figures import Setup
from mptj_api.protocol.up import Ending, Position
from mptj_api.reasons import Reason
from mptj_api.recovery.causes import Outcome
from mptj_api.recovery.ledger import Ledger
from mptj_api.recovery.policy import MAX_BACKOFF_SECONDS, MAX_GPU_FAULTS, MAX_PARTITIONS, decide
from tests.unit.operator.world import make_job, training

SPEC = make_job(training={"microBatchSize": 4}, precision={"mode": "fp16", "fallback": "bf16"}).spec


def outcome(reason, node="a", time=0, echo=False):
    return Outcome(Ending(round=1, reason=reason, time=time, echo=echo), f"on-{node}", node)


def judge(*outcomes, ledger=None, spec=SPEC, saved=0, setup=None):
    return decide(spec, ledger or Ledger(), outcomes, checkpoint_step=saved, setup=setup)


def repeat(reason, spec=SPEC, limit=50):
    """The decisions of rounds that all end alike, each on a new node, until one is no retry."""
    decisions = [judge(outcome(reason, "n0"), spec=spec)]
    while decisions[-1].verdict == "retry" and len(decisions) < limit:
        next_outcome = outcome(reason, f"n{len(decisions)}")
        decisions.append(judge(next_outcome, ledger=decisions[-1].ledger, spec=spec))
    return decisions


TABLE = {
    Reason.COMPLETED: ("succeed", 0),
    Reason.BAD_INPUT: ("fail", 0),
    Reason.STORAGE_FULL: ("fail", 0),
    Reason.STORAGE_UNAVAILABLE: ("fail", 0),
    Reason.EVICTED_FOR_USAGE: ("retry", 1),
    Reason.PREEMPTED: ("retry", 0),
    Reason.EVICTED: ("retry", 0),
    Reason.POD_DELETED: ("retry", 0),
    Reason.SUSPENDED: ("retry", 0),
    Reason.SCALED: ("retry", 0),
    Reason.STRAGGLER: ("retry", 0),
    Reason.STOPPED: ("retry", 0),
    Reason.NODE_LOST: ("retry", 0),
    Reason.GPU_FAULT: ("retry", 0),
    Reason.WRONG_RESULT: ("retry", 0),
    Reason.OUT_OF_MEMORY: ("retry", 0),
    Reason.DIVERGED: ("retry", 0),
    Reason.CRASHED: ("retry", 1),
    Reason.STALLED: ("retry", 1),
    Reason.UNREACHABLE: ("retry", 0),
    Reason.UNKNOWN: ("retry", 1),
    Reason.ABORTED: ("retry", 1),
}
PLANNED = list(TABLE)[4:12]
FAULTS = list(TABLE)[12:-1]


@pytest.mark.parametrize("reason", Reason)
def test_a_row_decides_and_outranks_those_below_it(reason):
    below = list(TABLE)[list(TABLE).index(reason) + 1 :]
    others = [outcome(other, "b", 9, echo=reason in PLANNED and other in FAULTS) for other in below]
    decision = judge(*others, outcome(reason))
    assert decision.cause == outcome(reason)
    assert (decision.verdict, decision.ledger.failures) == TABLE[reason]


@pytest.mark.parametrize("planned", PLANNED[1:])
def test_a_fault_during_a_planned_stop_is_told_and_acted_on_as_at_any_other_time(planned):
    for fault in FAULTS:
        alone, both = judge(outcome(fault, "b")), judge(outcome(planned), outcome(fault, "b"))
        assert (both.cause, both.ledger) == (alone.cause, alone.ledger)
        assert both.response == f"{alone.response} The round was ending anyway ({planned})."


def test_a_crash_in_a_pod_that_is_being_taken_away_is_told_and_not_counted():
    decision = judge(outcome(Reason.EVICTED), outcome(Reason.CRASHED))
    assert (decision.cause.ending.reason, decision.ledger.failures) == (Reason.EVICTED, 0)
    assert "Also Crashed" in decision.cause.ending.message


def test_a_crash_in_a_pod_that_is_being_taken_away_hides_none_in_a_pod_that_stays():
    crash = outcome(Reason.CRASHED, "b", time=1)
    assert judge(outcome(Reason.EVICTED), outcome(Reason.CRASHED), crash).cause == crash


def during_a_suspend(*endings):
    asked = Outcome(Ending(round=1, reason=Reason.SUSPENDED, time=0))
    outcomes = [
        Outcome(Ending(round=1, time=1, echo=True, **ending), f"w{n}", f"n{n}")
        for n, ending in enumerate(endings)
    ]
    return decide(SPEC, Ledger(), [asked, *outcomes], checkpoint_step=0, setup=None, workers=2)


def test_a_rank_that_hangs_during_a_planned_stop_is_blamed():
    ahead, behind = (Position(rank=n, started=5 - n, completed=4) for n in range(2))
    cause = during_a_suspend(
        {"reason": Reason.STALLED, "position": ahead},
        {"reason": Reason.ABORTED, "position": behind},
    ).cause
    assert (cause.ending.reason, cause.node) == (Reason.STALLED, "n1")


def test_a_fabric_that_fails_during_a_planned_stop_is_told():
    broken = {"reason": Reason.CRASHED, "message": "transport retry count exceeded"}
    assert "retry count" in during_a_suspend(broken, broken).cause.ending.message
    assert not during_a_suspend(broken, {"reason": Reason.STOPPED}).cause.ending.message


def test_the_first_real_error_is_the_cause_and_not_an_earlier_echo():
    crashes = [outcome(Reason.CRASHED, *rest) for rest in (("a", 1, True), ("b", 3), ("c", 2))]
    decision = judge(*crashes)
    assert (decision.cause.node, decision.ledger.failures) == ("c", 1)


@pytest.mark.parametrize(
    ("reason", "rounds"),
    [
        (Reason.CRASHED, 4),
        (Reason.GPU_FAULT, MAX_GPU_FAULTS),
        (Reason.UNREACHABLE, MAX_PARTITIONS),
        (Reason.DIVERGED, 2),
    ],
)
def test_a_fault_that_recurs_ends_in_failure(reason, rounds):
    assert [d.verdict for d in repeat(reason)] == ["retry"] * (rounds - 1) + ["fail"]


def test_out_of_memory_halves_the_micro_batch_then_recomputes_then_fails():
    *retries, last = repeat(Reason.OUT_OF_MEMORY)
    assert [decision.ledger.remedies for decision in retries] == [
        Remedies(micro_batch_size=2),
        Remedies(micro_batch_size=1),
        Remedies(micro_batch_size=1, full_checkpointing=True),
    ]
    assert last.verdict == "fail"


def test_the_micro_batch_that_is_halved_is_the_one_the_trainer_chose():
    setup = Setup(
        precision="bf16",
        micro_batch_size=6,
        activation_checkpointing="none",
        resumed_from_step=0,
        total_steps=9,
    )
    decision = judge(outcome(Reason.OUT_OF_MEMORY), spec=make_job().spec, setup=setup)
    assert decision.ledger.remedies.micro_batch_size == 3


def test_divergence_without_a_fallback_fails_and_names_one():
    (decision,) = repeat(Reason.DIVERGED, make_job(precision={"mode": "fp16"}).spec)
    assert "precision.fallback to bf16" in decision.response


def test_rounds_without_progress_back_off_whatever_ends_them():
    delays = [decision.delay_seconds for decision in repeat(Reason.PREEMPTED)]
    assert delays[:5] == [0, 0, 2, 4, 8]
    assert delays[-1] == MAX_BACKOFF_SECONDS


@pytest.mark.parametrize(("saved", "verdict", "failures"), [(10, "fail", 4), (11, "retry", 1)])
def test_only_a_checkpoint_beyond_the_best_resets_the_count(saved, verdict, failures):
    ledger = Ledger(failures=3, best_checkpoint_step=10)
    decision = judge(outcome(Reason.CRASHED), ledger=ledger, saved=saved)
    assert (decision.verdict, decision.ledger.failures) == (verdict, failures)


@pytest.mark.parametrize(("saved", "verdict"), [(10, "fail"), (11, "retry")])
def test_gpu_faults_add_up_only_while_there_is_no_progress(saved, verdict):
    ledger = Ledger(gpu_faults=MAX_GPU_FAULTS - 1, best_checkpoint_step=10)
    assert judge(outcome(Reason.GPU_FAULT), ledger=ledger, saved=saved).verdict == verdict


@pytest.mark.parametrize(("echo", "left"), [(False, {"a"}), (True, set())])
def test_a_node_that_is_twice_the_first_to_fail_is_left(echo, left):
    first = judge(outcome(Reason.CRASHED))
    second = judge(outcome(Reason.CRASHED, echo=echo), ledger=first.ledger)
    assert (first.leave_nodes, second.leave_nodes) == (set(), left)


def bad_peer_access(node):
    crash = outcome(Reason.CRASHED, node, time=1)
    return Outcome(crash.ending.but(bad_peer_access=True), crash.worker, node)


def test_a_bad_peer_access_bans_its_node_the_second_time():
    world, seen = training(3, workers=2, recovery={"maxFailures": 0}), []
    for _ in range(2):
        worker = world.members()[1]
        world.crash(worker)
        report = worker.agent.report
        worker.agent.report = report.but(ending=report.ending.but(bad_peer_access=True))
        status = world.train(10)
        seen.append((status.rounds[-1].reason, [(b.node, b.reason) for b in status.recovery.bans]))
    assert seen == [("Crashed", []), ("GpuFault", [("n1", "GpuFault")])]
    assert [member.node for member in status.current.members] == ["n0", "n2"]


@pytest.mark.parametrize("first", [Reason.CRASHED, Reason.OUT_OF_MEMORY, Reason.EVICTED])
def test_a_bad_peer_access_after_a_peers_end_is_not_held_against_its_node(first):
    decision = judge(bad_peer_access("a"), outcome(first, "b"))
    assert (decision.cause.node, decision.ledger.bad_peer_access_nodes) == ("b", [])


def test_bad_peer_accesses_end_a_job_that_has_no_other_node():
    ledger = Ledger(failures=SPEC.recovery.max_failures)
    assert judge(bad_peer_access(""), ledger=ledger).verdict == "fail"
