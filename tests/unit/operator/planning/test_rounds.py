"""How a round ends, on a clock that the test holds."""

from dataclasses import replace
from datetime import timedelta

import pytest

from mptj_api.protocol.figures import Progress, Saved
from mptj_api.protocol.up import Activity, Ending, Report
from mptj_api.reasons import Reason
from mptj_api.status import Phase
from mptj_api.status.public import STATUS_VERSION
from mptj_operator.planning import planner
from mptj_operator.planning.round import members
from mptj_operator.state.actions import DeleteJob, DeletePod, PatchPod, Plan, WriteRoster
from mptj_operator.state.job import UnreadableJob
from mptj_operator.state.observation import Contact
from mptj_operator.state.pod import Exit, Explanation
from tests.unit.operator.world import World, make_config, make_job, training

USAGE = 'Usage of EmptyDir volume "tmp" exceeds the limit "1Gi".'
PRESSURE = "The node was low on resource: memory."


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"deleting": True}, Reason.POD_DELETED),
        ({"deleting": True, "disruption": Explanation("EvictionByEvictionAPI")}, Reason.EVICTED),
        ({"deleting": True, "disruption": Explanation("PreemptionByScheduler")}, Reason.PREEMPTED),
        ({"disruption": Explanation("EvictionByEvictionAPI")}, None),
        ({"phase": "Failed", "failure": Explanation("Evicted", PRESSURE)}, Reason.EVICTED),
        ({"phase": "Failed", "failure": Explanation("Evicted", USAGE)}, Reason.EVICTED_FOR_USAGE),
        ({"phase": "Failed", "failure": Explanation("UnexpectedAdmissionError")}, Reason.NODE_LOST),
        ({"exit": Exit(255, "Unknown")}, Reason.NODE_LOST),
        ({"exit": Exit(137, "ContainerStatusUnknown")}, Reason.NODE_LOST),
        ({"exit": Exit(137, "OOMKilled")}, Reason.OUT_OF_MEMORY),
        ({"exit": Exit(137, "Error"), "deleting": True}, Reason.POD_DELETED),
        ({"exit": Exit(0, "Completed")}, Reason.CRASHED),
        ({"exit": Exit(0, report=Report(round=0))}, Reason.STOPPED),
    ],
)
def test_a_members_fate_is_read_from_its_pod(changes, reason):
    world = training(1)
    world.members()[0].set(**changes)
    (member,) = world.status.current.members
    fate = members.state_of(world.observation(), member, silent_to_peers=set()).fate
    assert (fate and fate.reason) is reason


def test_a_slow_save_has_the_whole_grace_period_and_no_more():
    world = training(2, workers=2, recovery={"gracePeriodSeconds": 100})
    world.edit(suspend=True)
    world.settle()
    world.wait(99)
    assert [(w.agent.roster.abort, w.pod.deleting) for w in world.members()] == [(False, False)] * 2
    story = world.wait(2).rounds[0]
    assert (story.reason, story.steps_lost) == ("Suspended", 10)
    assert not world.holding()


def test_an_evicted_workers_last_report_counts_though_its_pod_is_gone():
    world = training(1)
    (worker,) = world.members()
    world.delete(worker, "EvictionByEvictionAPI")
    world.tend(worker)
    world.run.tick(world.time)
    world.tend(worker)
    world.tend(worker)
    assert worker.pod.gone
    status = world.settle()
    assert (status.rounds[0].reason, status.last_checkpoint.step) == ("Evicted", 11)


def test_peers_of_a_pod_that_vanished_are_not_left_hanging_for_the_grace_period():
    world = training(2, workers=2, minWorkers=1)
    world.force_delete(world.members()[0])
    assert world.settle().round == 1
    assert world.wait(10).round == 2


def test_a_save_in_progress_has_the_grace_period_though_a_peer_has_vanished():
    world = training(2, workers=2, minWorkers=1, recovery={"gracePeriodSeconds": 100})
    vanished, saver = world.members()
    saver.agent.report = saver.agent.report.but(activity=Activity.SAVING)
    world.force_delete(vanished)
    assert world.seconds_until(lambda: world.status.rounds) == 100


def test_an_export_may_outlast_the_grace_period_once_a_peer_has_completed():
    timeouts = {"gracePeriodSeconds": 100, "startupTimeoutSeconds": 500}
    world = training(2, workers=2, recovery=timeouts)
    world.members()[1].agent.end(Reason.COMPLETED, world.time)
    assert world.seconds_until(lambda: world.status.rounds) == 500
    assert world.status.phase is Phase.SUCCEEDED


def test_the_pass_that_asks_for_a_stop_sets_the_timer_for_its_grace_period():
    world = training(1, recovery={"gracePeriodSeconds": 100})
    world.edit(suspend=True)
    grace_ends = world.now + timedelta(seconds=100)
    world.now = world.reconcile().wake_at  # The pod's copy of the roster is due first.
    assert world.reconcile().wake_at == grace_ends


def test_old_ranks_are_told_to_go_before_new_ones_are_told_to_start():
    world = training(2, workers=2)
    world.edit(workers=1)
    world.settle()
    stayer, leaver = world.members()
    world.run.tick(world.time)
    world.poll(stayer)
    world.poll(leaver)
    plan = world.reconcile()
    assert (plan.status.round, plan.rosters) == (2, {})
    assert [type(action) for action in plan.actions] == [DeletePod]
    assert world.reconcile().rosters[stayer.pod.uid].round == 2


def test_a_run_keeps_its_image_when_the_chart_gets_another():
    world = training(1)
    world.config = make_config(image="trainer:2")
    world.kill(world.members()[0])
    assert world.train().round == 2
    assert world.members()[0].body["spec"]["containers"][0]["image"] == "trainer:1"


def test_a_silent_worker_is_waited_for_so_that_a_lost_node_is_not_counted_as_a_crash():
    world = training(3, workers=2)
    lost, survivor = world.members()
    world.cut_off(lost.pod.node)
    world.run.break_peers(lost.agent, world.time)
    assert world.settle().phase is Phase.RECOVERING
    assert world.wait(59).round == 1
    status = world.wait(2)
    assert (status.rounds[0].reason, status.recovery.failures) == ("NodeLost", 0)
    assert world.members()[0] is survivor


@pytest.mark.parametrize("trouble", ["polls", "kubelet"])
def test_neither_failed_polls_nor_an_unready_node_alone_end_a_round(trouble):
    world = training(2, workers=2)
    world.partitioned = trouble == "polls"
    world.nodes["n0"] = replace(world.nodes["n0"], ready=trouble != "kubelet")
    world.settle()
    status = world.wait(3600)
    assert (status.round, status.current.cause) == (1, None)
    assert (world.reason("Reachable") == "Unreachable") == world.partitioned


def test_workers_are_called_unreachable_after_a_while_and_until_they_answer():
    world = training(1)
    world.partitioned = True
    assert world.seconds_until(lambda: world.reason("Reachable")) == world.config.timing.unreachable
    world.partitioned = False
    world.settle()
    assert world.reason("Reachable") == "Answering"


def test_a_new_operator_asks_everyone_before_it_gives_up_on_anyone():
    world = training(2, workers=2)
    first, second = world.members()
    first.agent.end(Reason.CRASHED, world.time)
    world.poll(first)
    world.reconcile()
    world.tend(second)
    world.now = world.wake_at
    world.reconcile()  # It writes the pods' copies of the abort.
    world.contacts.clear()
    world.now = world.wake_at
    assert not world.reconcile().actions
    world.settle()
    assert world.members() == [first, second]


def test_a_worker_that_never_takes_up_its_roster_has_stalled():
    world = World(make_job(recovery={"startupTimeoutSeconds": 50})).add_nodes(1)
    world.settle()
    (worker,) = world.members()
    worker.agent.report, worker.agent.take = Report(), lambda roster, now: None
    world.settle()
    assert world.wait(50 + 60).rounds[0].reason == "Stalled"
    assert worker.pod.gone


def test_a_roster_that_cannot_be_written_ends_the_round_and_blames_no_worker():
    world = World(make_job(recovery={"startupTimeoutSeconds": 50})).add_nodes(1)
    take = world.take
    world.take = lambda action: isinstance(action, WriteRoster) or take(action)
    world.seconds_until(lambda: world.status.rounds)
    (story,) = world.status.rounds
    assert "could not write a roster in 50 s" in story.message
    assert (world.status.recovery.failures, story.worker, story.node) == (0, None, None)
    assert [event.reason for event in world.events if event.warning] == ["RosterNotWritten"]


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(World.kill, id="on a new pod"),
        pytest.param(World.crash, id="on the same pod"),
    ],
)
def test_a_round_that_resumes_further_back_lowers_the_checkpoint_but_no_counter(fault):
    world = training(1, output={"checkpointEverySteps": 5})
    fault(world, world.members()[0])
    world.run.saved = Saved(step=5, time=world.time)
    status = world.train()
    assert (status.last_checkpoint.step, status.progress.step) == (5, 6)
    assert (status.recovery.best_checkpoint_step, status.totals.tokens) == (10, 10_000)


def test_absurd_figures_in_a_report_still_fit_in_status():
    world = training(2, workers=2, minWorkers=1)
    huge = Progress(step=1, total_steps=2**62, step_seconds=1e15)
    stale = Ending(round=7, reason=Reason.COMPLETED, time=0)
    for worker in world.members():
        report = Report(round=1, progress=huge, checkpoint=Saved(step=1, time=1e11), ending=stale)
        world.contacts[worker.pod.uid] = Contact(report, world.now)
    status = world.reconcile().status
    assert (status.phase, status.progress.eta_seconds) == (Phase.RUNNING, 2**31 - 1)


def test_each_warning_is_posted_once_and_a_flood_is_cut_short():
    world = training(2, workers=2)
    for count in range(30):
        for rank, worker in enumerate(world.members()):
            worker.agent.report = worker.agent.report.but(warning=f"{rank}: {count * rank}")
        world.settle()
    posted = [event.message for event in world.events if event.reason == "TrainerWarning"]
    assert posted == ["0: 0", *(f"1: {count}" for count in range(9))]


def test_warnings_that_came_between_two_polls_are_all_posted():
    world = training(1)
    (worker,) = world.members()
    worker.agent.report = worker.agent.report.but(earlier_warnings=["a", "b"], warning="c")
    world.settle()
    posted = [event.message for event in world.events if event.reason == "TrainerWarning"]
    assert posted == ["a", "b", "c"]


def test_time_suspended_counts_toward_neither_deadline_nor_goodput():
    world = training(1, activeDeadlineSeconds=100)
    world.edit(suspend=True)
    goodput = world.train().goodput(world.now)
    assert world.wait(5000).goodput(world.now) == goodput
    world.edit(suspend=False)
    assert world.settle().goodput(world.now) == pytest.approx(goodput)
    assert world.wait(97).phase is Phase.RUNNING
    assert world.wait(1).phase is Phase.FAILED


def test_a_worker_that_will_not_exit_is_deleted_and_then_the_job():
    world = training(2, workers=2, ttlSecondsAfterFinished=600)
    obedient, deaf = world.members()
    world.crash(obedient, Reason.BAD_INPUT)
    deaf.agent.take = lambda roster, now: None
    world.settle()
    assert world.holding() == [deaf]
    world.wait(60)
    assert world.present() == [obedient]
    world.wait(539)
    assert DeleteJob() not in world.actions
    world.now = world.wake_at
    assert world.reconcile().actions == (DeleteJob(),)


def test_a_sidecar_that_outlives_a_finished_trainer_is_given_a_deadline():
    world = training(1)
    (worker,) = world.members()
    worker.agent.end(Reason.COMPLETED, world.time)
    worker.set(exit=Exit(0, report=worker.agent.report), lingering=True)
    deadline = PatchPod(worker.pod, {"spec": {"activeDeadlineSeconds": 1}})
    assert world.reconcile().actions == (deadline,)


def test_a_status_from_a_later_release_is_left_alone():
    world = World(make_job())
    world.job = replace(world.job, status=world.status.but(version=STATUS_VERSION + 1))
    assert world.reconcile() == Plan(world.status)


def test_an_unreadable_spec_is_reported_once_and_disturbs_no_round():
    world = training(1)
    job = world.job
    broken = UnreadableJob(job.key, job.uid, 9, 2, job.created, False, "env: wrong", job.status)
    plan = planner.plan_unreadable(broken, world.now)
    assert (plan.status.current, plan.actions) == (job.status.current, ())
    assert "env: wrong" in plan.events[0].message
    assert not planner.plan_unreadable(replace(broken, status=plan.status), world.now).events


def test_only_the_new_pod_is_said_to_start():
    world = training(3, workers=3)
    world.pulling = True
    world.delete(world.members()[1])
    world.settle()
    world.train(2)
    (running,) = (each for each in world.settle().conditions if each.type == "Running")
    assert "Starting 1 pod in pool h100, and keeping 2." in running.message
