"""Remedies: for an optimisation that fails, for each kind of memory, and when they are lifted."""

import pytest

from mptj_api.protocol.down import Remedies
from mptj_api.protocol.figures import Setup
from mptj_api.protocol.up import Ending, Position
from mptj_api.reasons import Reason
from mptj_api.recovery.causes import Outcome
from mptj_api.recovery.ledger import Ledger
from mptj_api.recovery.policy import decide, reconsider
from tests.unit.operator.world import World, make_config, make_job, training

IN_USE = ["cudnnAttention", "compile", "warmFork"]


def ending(reason=Reason.CRASHED, **fields):
    return Ending(round=1, reason=reason, time=0, **{"message": "It broke."} | fields)


def judge(end, ledger=None, node="", spec=None, saved=0, **options):
    options = {"checkpoint_step": saved, "setup": None} | options
    return decide(spec or make_job().spec, ledger or Ledger(), [Outcome(end, "", node)], **options)


def blind_failures(fails, spec=None, nodes=("",), ledger=None, warming_up=True):
    """The decisions of rounds that die in their first step for as long as `fails` says."""
    decisions, ledger, nodes = [], ledger or Ledger(), list(nodes)
    while fails(in_use := [n for n in IN_USE if n not in ledger.remedies.without], nodes[0]):
        decisions.append(
            judge(ending(warming_up=warming_up, possible_culprits=in_use), ledger, nodes[0], spec)
        )
        if decisions[-1].verdict == "fail":
            break
        nodes = [node for node in nodes if node not in decisions[-1].leave_nodes]
        ledger = reconsider(decisions[-1].ledger, "h100", nodes[:1])
    return decisions


def test_an_optimisation_that_an_error_names_is_left_out_once_and_not_counted():
    failure = ending(failed_optimisation="compile")
    first = judge(failure)
    assert (first.ledger.remedies.without, first.ledger.failures) == (["compile"], 0)
    assert first.ledger.omissions.describe() == "Without compile, after: It broke."
    assert judge(failure, first.ledger).ledger.failures == 1


def test_names_that_a_pod_makes_up_buy_no_free_rounds():
    made_up = ending(failed_optimisation="luck", warming_up=True, possible_culprits=["luck"])
    assert judge(made_up).ledger.failures == 1


@pytest.mark.parametrize("culprits", [*([name] for name in IN_USE), IN_USE])
def test_a_failure_that_names_nothing_costs_only_the_culprit(culprits):
    spec = make_job(recovery={"maxFailures": 0}).spec
    *_, last = blind_failures(lambda in_use, _: {*culprits} & {*in_use}, spec, "abcdef")
    assert (last.verdict, last.ledger.remedies.without) == ("retry", culprits)
    assert len(last.ledger.avoided_nodes) == 1


def test_a_culprit_is_found_though_the_first_failure_came_before_it_was_in_use():
    early = judge(ending(Reason.STALLED, warming_up=True, possible_culprits=["warmFork"])).ledger
    *_, last = blind_failures(lambda in_use, _: "compile" in in_use, ledger=early)
    assert (last.verdict, last.ledger.remedies.without) == ("retry", ["compile"])


def test_failures_in_later_steps_are_counted_and_then_searched_before_the_job_fails():
    decisions = blind_failures(lambda in_use, _: "compile" in in_use, warming_up=False)
    tried = [decision.ledger.remedies.without for decision in decisions]
    assert tried == [[], [], [], [], ["cudnnAttention"], ["compile"]]
    assert blind_failures(lambda *_: True, warming_up=False)[-1].verdict == "fail"


def test_a_guess_that_runs_out_of_memory_does_not_end_the_search():
    spec = make_job(
        training={"microBatchSize": 1}, sharding={"activationCheckpointing": "full"}
    ).spec
    *_, guess = blind_failures(lambda in_use, _: "cudnnAttention" in in_use, spec)
    capped = guess.ledger.but(remedies=guess.ledger.remedies.but(planned_bytes=1))
    decision = judge(ending(Reason.OUT_OF_MEMORY), capped, spec=spec)
    assert (decision.verdict, decision.ledger.remedies) == ("retry", Remedies(without=["compile"]))


def test_the_fallback_precision_is_not_held_to_a_cap_on_planned_memory():
    spec = make_job(precision={"mode": "fp16", "fallback": "fp32"}).spec
    capped = Ledger(remedies=Remedies(planned_bytes=1))
    decision = judge(ending(Reason.DIVERGED), capped, spec=spec)
    assert decision.ledger.remedies == Remedies(precision="fp32")


def test_one_such_failure_costs_nothing():
    ledger = judge(ending(warming_up=True, possible_culprits=IN_USE)).ledger
    assert (ledger.remedies, ledger.failures) == (Remedies(), 0)


def test_a_bad_node_is_left_before_any_optimisation():
    *_, last = decisions = blind_failures(lambda _, node: node == "a", nodes="ab")
    assert (len(decisions), last.leave_nodes, last.ledger.remedies) == (2, {"a"}, Remedies())


def test_a_real_bug_ends_the_job_with_every_optimisation_back():
    decisions = blind_failures(lambda *_: True)
    tried = [decision.ledger.remedies.without for decision in decisions]
    assert tried == [[], *([name] for name in IN_USE), IN_USE, [], [], [], []]
    assert decisions[-1].verdict == "fail"


@pytest.mark.parametrize("saved", [0, 5])
def test_a_guess_that_worked_outlasts_a_later_crash(saved):
    *_, last = blind_failures(lambda in_use, _: "compile" in in_use)
    ledger = judge(ending(), last.ledger, saved=saved).ledger
    assert (ledger.remedies.without, ledger.failures) == (["compile"], 1)


@pytest.mark.parametrize(
    ("pool", "nodes", "without"),
    [("h100", "ab", ["compile"]), ("h100", "bc", []), ("a100", "ab", [])],
)
def test_an_optimisation_is_tried_again_on_other_cards(pool, nodes, without):
    ledger = judge(ending(failed_optimisation="compile"), Ledger(pool="h100"), "a").ledger
    assert reconsider(ledger, pool, nodes).remedies.without == without


@pytest.mark.parametrize("offloads", [False, True])
def test_the_hosts_memory_has_cures_of_its_own(offloads):
    spec = make_job(sharding={"cpuOffload": offloads}, recovery={"maxFailures": 0}).spec
    full = ending(Reason.OUT_OF_MEMORY, host_memory=True)
    first = judge(full, spec=spec)
    last = judge(full, first.ledger, spec=spec)
    assert (first.ledger.remedies, last.verdict) == (Remedies(unstaged_saves=True), "fail")
    assert "memory limit" in last.response
    assert ("cpuOffload" in last.response) == offloads


def test_a_host_that_runs_out_now_and_then_never_fails_a_job_that_makes_progress():
    ledger, full = Ledger(), ending(Reason.OUT_OF_MEMORY, host_memory=True)
    for step in range(1, 10):
        decision = judge(full, ledger, saved=step)
        assert decision.verdict == "retry"
        ledger = decision.ledger


def test_recomputing_some_blocks_leaves_the_rest_to_try():
    setup = Setup(
        precision="bf16",
        micro_batch_size=1,
        activation_checkpointing="full",
        recomputed_blocks=3,
        resumed_from_step=0,
        total_steps=9,
    )
    assert judge(ending(Reason.OUT_OF_MEMORY), setup=setup).ledger.remedies.full_checkpointing


@pytest.mark.parametrize(
    ("pool", "workers", "kept"),
    [("h100", 1, True), ("h100", 2, True), ("h100", 3, False), ("a100", 2, False)],
)
def test_remedies_for_memory_are_lifted_where_there_may_be_more(pool, workers, kept):
    fallen_back = Ledger(pool="h100", remedies=Remedies(precision="fp32"))
    ledger = judge(ending(Reason.OUT_OF_MEMORY), fallen_back, workers=2).ledger
    assert ledger.remedies.micro_batch_size
    remedies = reconsider(ledger, pool, "abc"[:workers]).remedies
    assert remedies == (ledger.remedies if kept else fallen_back.remedies)


@pytest.mark.parametrize(
    ("pool", "remedies"),
    [
        ({"name": "h100", "gpu": "h100"}, Remedies(unstaged_saves=True)),
        ({"name": "cpu"}, Remedies(micro_batch_size=4)),
    ],
)
def test_a_container_over_its_memory_limit_gets_the_pools_cure_until_the_job_grows(pool, remedies):
    job = make_job(workers=2, pools=[pool["name"]], training={"microBatchSize": 8})
    world = World(job, make_config(pools=[pool])).add_nodes(4, pool["name"])
    world.train(10)
    world.kill(world.members()[1], "OOMKilled")
    world.train(10)
    assert [worker.agent.roster.remedies for worker in world.members()] == [remedies] * 2
    world.edit(workers=3)
    world.train(10)
    world.train(10)
    assert [worker.agent.roster.remedies for worker in world.members()] == [Remedies()] * 3


def test_status_says_which_optimisation_is_left_out_and_why_with_no_secret():
    world = training(2, workers=2, env=[{"name": "MY_TOKEN", "value": "hunter2hunter2"}])
    agent = world.members()[1].agent
    world.crash(world.members()[1], message="No compiler at hunter2hunter2.")
    agent.report = agent.report.but(ending=agent.report.ending.but(failed_optimisation="compile"))
    status = world.train(10)
    condition = next(each for each in status.conditions if each.type == "Optimised")
    assert condition.message == "Without compile, after: No compiler at ***."
    assert world.members()[0].agent.roster.remedies.without == ["compile"]
    assert "hunter2" not in status.to_json()


@pytest.mark.parametrize(
    ("counts", "blamed"),
    [
        ([(8, 7, 3), (7, 7, 4), (8, 7, 3)], "1"),
        ([(8, 8, 3), (8, 8, 3), (8, 8, 2)], "2"),
        ([(8, 7, 3), (8, 7, 3), (8, 7, 3)], None),
        ([(8, 7, 3), (7, 7, 3), None], None),
    ],
)
def test_a_stall_is_blamed_on_the_one_worker_that_is_behind(counts, blamed):
    """The first worker's watchdog ends the round, and the operator aborts it on the others."""
    outcomes = []
    for rank, own in enumerate(counts):
        position = own and Position(rank=rank, started=own[0], completed=own[1], on_host=own[2])
        reason = Reason.ABORTED if rank else Reason.STALLED
        outcomes.append(Outcome(ending(reason, echo=True, position=position), node=str(rank)))
    decision = decide(make_job().spec, Ledger(), outcomes, checkpoint_step=0, setup=None)
    assert decision.cause.ending.reason is Reason.STALLED
    assert decision.ledger.failed_first_nodes == ([blamed] if blamed else [])


def divergences(diverges, in_use=IN_USE, **precision):
    """The decisions of rounds that save something new and then diverge, while `diverges` says."""
    spec, ledger, decisions = make_job(precision=precision).spec, Ledger(), []
    while not decisions or decisions[-1].verdict == "retry":
        culprits = [name for name in in_use if name not in ledger.remedies.without]
        if not diverges(culprits, ledger.remedies.precision):
            break
        diverged = ending(Reason.DIVERGED, possible_culprits=culprits)
        decisions.append(judge(diverged, ledger, "a", spec, saved=len(decisions) + 1))
        ledger = reconsider(decisions[-1].ledger, "h100", ["b"])
    return decisions


@pytest.mark.parametrize("culprits", [["cudnnAttention"], ["compile"], IN_USE[:2]])
def test_gradients_that_diverge_cost_only_the_kernel_behind_them(culprits):
    *_, last = divergences(lambda in_use, _: {*culprits} & {*in_use}, fallback="fp32")
    assert (last.verdict, last.ledger.remedies) == ("retry", Remedies(without=culprits))
    later = judge(ending(), last.ledger, saved=99).ledger
    assert (later.remedies.without, last.ledger.failures) == (culprits, 0)


@pytest.mark.parametrize(
    ("in_use", "trials"),
    [
        (IN_USE, [["cudnnAttention"], ["compile"], IN_USE[:2]]),
        (["compile"], [["compile"]]),
        (["compile", "fp8Experts"], [["fp8Experts"], ["compile"], ["fp8Experts", "compile"]]),
        (["warmFork"], []),
    ],
)
def test_kernels_that_were_not_behind_a_divergence_come_back_for_the_fallback(in_use, trials):
    *tried, last = divergences(lambda _, mode: mode != "fp32", in_use, fallback="fp32")
    assert [each.ledger.remedies for each in tried] == [Remedies(without=n) for n in trials]
    assert last.ledger.remedies == Remedies(precision="fp32")


def test_a_divergence_that_nothing_cures_fails_and_says_what_was_tried():
    *_, last = decisions = divergences(lambda *_: True, fallback="fp32")
    assert (len(decisions), last.verdict, last.ledger.remedies.without) == (8, "fail", [])
    assert last.response.startswith("Going without cudnnAttention and compile did not cure")


@pytest.mark.parametrize("reason", [Reason.DIVERGED, Reason.OUT_OF_MEMORY])
def test_a_trial_that_loses_its_loss_or_cannot_fit_goes_to_the_fallback(reason):
    small = {"training": {"microBatchSize": 1}, "sharding": {"activationCheckpointing": "full"}}
    spec = make_job(precision={"fallback": "fp32"}, **small).spec
    trial = judge(ending(Reason.DIVERGED, possible_culprits=IN_USE), spec=spec)
    decision = judge(ending(reason), trial.ledger, spec=spec)
    assert (decision.verdict, decision.ledger.remedies) == ("retry", Remedies(precision="fp32"))


def test_the_remedies_for_a_trial_that_cannot_fit_end_with_the_trial():
    spec = make_job(precision={"fallback": "fp32"}, training={"microBatchSize": 2}).spec
    decision = judge(ending(Reason.DIVERGED, possible_culprits=IN_USE), spec=spec)
    for _ in ("halve the micro-batch", "recompute", "fall back"):
        decision = judge(ending(Reason.OUT_OF_MEMORY), decision.ledger, spec=spec)
    assert decision.ledger.remedies == Remedies(precision="fp32")
    assert "did not fit in memory" in decision.response
