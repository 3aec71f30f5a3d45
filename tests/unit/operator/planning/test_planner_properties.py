"""Seeded fault sequences, with stale reads and an operator that dies between any two writes."""

import gc
import random
from collections import Counter
from datetime import timedelta

import pytest

from mptj_api.reasons import Reason
from mptj_api.recovery.causes import NODE_FAULTS
from mptj_api.recovery.policy import MAX_BACKOFF_SECONDS, MAX_GPU_FAULTS, MAX_STRAGGLERS
from mptj_api.status import Phase
from mptj_operator.planning import planner
from mptj_operator.state.actions import CreatePod
from mptj_operator.state.observation import Contact
from mptj_operator.state.pod import Explanation
from tests.unit.operator.world import World, make_job

SEQUENCES = 2000
STEPS = 28
FAULTS = [Reason.CRASHED, Reason.STALLED, Reason.OUT_OF_MEMORY, Reason.DIVERGED, *NODE_FAULTS]


class Storm:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        workers = dice.randint(1, 3)
        job = make_job(
            workers=workers,
            minWorkers=dice.randint(1, workers),
            precision={"fallback": "fp32"},
            training={"microBatchSize": 4},
            output={"checkpointEverySteps": dice.choice([3, 1000])},
            recovery={"maxFailures": dice.randint(1, 3), "storageTimeoutSeconds": 420},
            activeDeadlineSeconds=dice.choice([None, None, None, 600]),
        )
        self.world = World(job).add_nodes(dice.randint(1, 4)).add_nodes(dice.randint(0, 2), "a100")
        self.jobs = [job]
        self.views = {}
        """For each worker, the version of its pod that the operator's cache has."""
        self.planted = self.counted = 0
        self.memberships = {}
        self.told = set()
        self.ever_slow = set()

    def blow(self):
        world, dice = self.world, self.dice
        for _ in range(dice.randint(0, 2)):
            self.operate()
        for worker in world.present():
            if dice.random() < 0.8:
                world.tend(worker)
        for worker in world.members():
            if dice.random() < 0.7:
                world.poll(worker)
        world.now += timedelta(seconds=dice.choices([0.3, 20, 400], [30, 3, 1])[0])
        world.run.tick(world.time)
        if dice.random() < 0.25:
            kinds = (
                self.fault,
                self.disrupt,
                self.edit,
                self.upset,
                self.outage,
                self.fault_in_a_stop,
                self.sicken,
            )
            dice.choices(kinds, [3, 2, 2, 2, 2, 1, 2])[0]()
        self.check_rounds()

    def fault(self):
        world, dice = self.world, self.dice
        alive = [w for w in world.holding() if not (w.agent and w.agent.exit_code is not None)]
        if not alive:
            return
        self.planted += 1
        worker, kind = dice.choice(alive), dice.randrange(6)
        if not worker.agent:
            refusal = Explanation(dice.choice(["UnexpectedAdmissionError", "OutOfcpu"]))
            worker.set(phase="Failed", failure=refusal)
        elif kind < 3:
            world.crash(worker, dice.choice(FAULTS))
        else:
            if dice.random() < 0.5 and worker.agent.busy:
                world.run.break_peers(worker.agent, world.time)
            if kind == 3:
                world.kill(worker, dice.choice(["Error", "OOMKilled"]))
            elif kind == 4:
                world.force_delete(worker)
            else:
                world.cut_off(worker.pod.node)

    def outage(self):
        """None of these may count as a failure."""
        world, dice = self.world, self.dice
        run, nodes, kind = (
            world.run,
            sorted({w.pod.node for w in world.holding()}),
            dice.randrange(4),
        )
        if kind == 0:
            run.storage_away_since = None if run.storage_away_since else world.time
        elif kind == 1 and nodes:
            world.reboot(dice.choice(nodes))
        elif len(nodes) > 1:
            run.broken_links ^= {frozenset(dice.sample(nodes, 2))}

    def sicken(self):
        """A node that is slow, or wrong. None of these may count as a failure."""
        world, dice = self.world, self.dice
        if not (busy := [w.agent for w in world.members() if w.agent and w.agent.busy]):
            return
        agent, kind = dice.choice(busy), dice.randrange(2)
        if kind == 0 and agent.training:
            for _ in range(dice.randint(1, 2)):
                if agent.training:
                    world.run.suspect(agent, "hardware", agent)
                    world.run.tick(world.time)
        elif kind == 0 and agent.roster.replaces_stragglers:
            self.ever_slow.add(agent.node)
            world.crash(next(w for w in world.members() if w.agent is agent), Reason.STRAGGLER)
        else:
            self.ever_slow.add(agent.node)
            world.run.slowdowns[agent.node] = 2
            self.let_it_show()

    def let_it_show(self):
        """Up to some moment between a straggler's first slow step and its replacement."""
        world = self.world
        for _ in range(self.dice.randint(4, 10)):
            world.now += timedelta(seconds=9)
            world.run.tick(world.time)
            for worker in world.members():
                world.poll(worker)
            self.operate()
            for worker in world.present():
                world.tend(worker)

    def fault_in_a_stop(self):
        self.dice.choice([self.disrupt, self.edit])()
        self.operate()
        self.fault()

    def disrupt(self):
        if present := self.world.present():
            why = self.dice.choice([None, "EvictionByEvictionAPI", "PreemptionByScheduler"])
            self.world.delete(self.dice.choice(present), why)

    def edit(self):
        world, dice = self.world, self.dice
        resize, toggle = {"workers": dice.randint(1, 4)}, {"suspend": not world.job.spec.suspend}
        world.edit(**dice.choice([resize, resize, toggle, {"image": f"own:{dice.random()}"}]))

    def upset(self):
        world, kind = self.world, self.dice.randrange(4)
        if kind == 0:
            world.partitioned = not world.partitioned
        elif kind == 1:
            world.add_nodes(1)
        elif kind == 2:
            world.notice_dead_nodes()
        else:
            self.restart()

    def restart(self):
        """The next leader has polled nobody, and its cache may be behind the last one's."""
        self.world.contacts.clear()
        self.views.clear()

    def operate(self):
        """A pass as `Reconciler` makes it, which may end at any point."""
        world, dice = self.world, self.dice
        if world.job is not self.jobs[-1]:
            self.jobs.append(world.job)
        job = dice.choice(self.jobs[-3:]) if dice.random() < 0.1 else world.job
        members = {m.name for m in job.status.current.members} if job.status.current else ()
        pods = {}
        for name, worker in world.workers.items():
            latest = len(worker.versions) - 1
            lag = dice.choices([0, 1, 2], [8, 1, 1])[0]
            view = self.views[worker] = max(self.views.get(worker, -1), latest - lag)
            if view >= 0 or name in members:
                pods[name] = worker.versions[view]
        plan = planner.plan(world.observation(job, pods))
        if job is not world.job:
            return
        writes = dice.randint(0, len(plan.actions) + 1) if dice.random() < 0.15 else None
        if writes != 0:
            before = world.status
            world.commit(plan)
            self.check_write(before, plan)
            for action in plan.actions[: writes and writes - 1]:
                world.take(action)
        if writes is not None:
            self.restart()

    def check_write(self, before, plan):
        status = plan.status
        if before.phase.finished:
            assert status == before.but(
                observed_generation=status.observed_generation, usage=status.usage
            )
        if status.phase.finished or status.phase is Phase.SUSPENDED:
            assert not any(isinstance(action, CreatePod) for action in plan.actions)
        assert sum(status.totals.rounds.values()) == status.round - bool(status.current)
        assert status.totals.tokens >= before.totals.tokens
        self.counted += max(status.recovery.failures - before.recovery.failures, 0)
        assert self.counted <= self.planted
        self.check_stragglers_and_suspects(before, plan)
        if current := status.current:
            assert self.memberships.setdefault(status.round, current.members) == current.members
            labels = [worker.body["metadata"]["labels"] for worker in self.world.members()]
            assert {each["mptj.dev/pool"] for each in labels} == {status.pool}
            images = {w.body["spec"]["containers"][0]["image"] for w in self.world.members()}
            assert images == {status.image}
        if before.current and status.rounds != before.rounds:
            self.check_story(before.current, status)
        if status.round > before.round:
            assert not {m.node for m in status.current.members} & {*status.recovery.banned_nodes}
            spec, size = self.world.job.spec, before.size
            scaling_up = size and spec.workers > size.workers
            least = min(spec.least_workers, size.least) if scaling_up else spec.least_workers
            assert least <= status.workers <= spec.workers

    def check_stragglers_and_suspects(self, before, plan):
        status = plan.status
        assert {*status.recovery.slow_nodes} <= self.ever_slow
        assert status.recovery.stragglers_replaced <= MAX_STRAGGLERS
        if status.successor is not None and not status.current.cause:
            assert len(status.placement.serials) <= len(status.current.members) + 1
            successor = self.world.workers.get(self.world.job.pod_name(status.successor))
            assert not successor or status.current.straggler.node in successor.ruled_out
        for event in plan.events:
            if event.reason == "SuspectStep":
                assert (before.round, event.message) not in self.told
                self.told.add((before.round, event.message))

    def check_story(self, ended, status):
        """Whatever else ended the round, a broken GPU that the operator heard of is left."""
        story = status.rounds[-1]
        for member in ended.members:
            report = self.world.contacts.get(member.uid, Contact()).report
            ending = report and report.round == story.round and report.ending
            if ending and ending.reason in NODE_FAULTS and not status.phase.finished:
                assert member.node in status.recovery.faulty_nodes, story
        if not status.phase.finished:
            assert {each.node for each in ended.wrong_workers} <= {*status.recovery.faulty_nodes}

    def check_rounds(self):
        """Ranks of an earlier round are gone, or cut off, or being killed."""
        busy = [w for w in self.world.holding() if w.agent and w.agent.busy and not w.pod.deleting]
        assert len({worker.agent.report.round for worker in busy}) <= 1

    def calm(self):
        """Stop planting faults, and let the operator run only when something wakes it."""
        world = self.world
        world.partitioned, world.run.storage_away_since = False, None
        world.run.broken_links.clear()
        world.notice_dead_nodes()
        world.train()
        world.wait(world.job.spec.recovery.grace_period_seconds + world.config.timing.ending)
        world.train()

    def ends_well(self):
        """The job either trains, or holds no GPU."""
        world = self.world
        longest = MAX_BACKOFF_SECONDS + 10 * world.config.timing.placement * len(world.config.pools)
        end = world.now + timedelta(seconds=longest)
        created = len(world.workers)
        while not world.train().current and world.holding():
            if len(world.workers) > created:
                # It gave its pods back and is trying again, which is right only if room is short.
                if self.has_room():
                    created = len(world.workers)
                else:
                    return "waits"
            assert world.wake_at, world.status
            assert world.now < end, world.status
            world.wait((world.wake_at - world.now).total_seconds())
        if world.status.current:
            assert not world.job.spec.suspend
            assert world.status.workers <= world.job.spec.workers
            return "trains"
        return world.status.phase.value

    def has_room(self):
        world = self.world
        banned = world.status.recovery.banned_nodes
        usable = Counter(
            n.pools for name, n in world.nodes.items() if n.ready and name not in banned
        )
        return max(usable.values(), default=0) >= world.job.spec.least_workers

    def finale(self):
        """With room for it, the job succeeds; if every round meets one fault, it fails."""
        world, curse = self.world, self.dice.choice([None, None, *FAULTS])
        world.add_nodes(4 + MAX_GPU_FAULTS * (curse in NODE_FAULTS))
        world.edit(suspend=False, active_deadline_seconds=None)
        world.run.last_step = 1_000_000 if curse else 1
        first = world.status.round
        while not world.settle().phase.finished:
            assert world.status.round <= first + MAX_GPU_FAULTS + 2
            if not world.status.current:
                assert world.wake_at, world.status
                world.wait((world.wake_at - world.now).total_seconds())
            elif curse and not world.status.current.cause:
                world.crash(world.members()[0], curse)
            else:
                world.train()
        assert world.status.phase is (Phase.FAILED if curse else Phase.SUCCEEDED), world.status


def weather(seed):
    storm = Storm(seed)
    world = storm.world
    for _ in range(STEPS):
        storm.blow()
    storm.calm()
    outcome = storm.ends_well()
    if not world.status.phase.finished:
        storm.finale()

    final, made = world.status, len(world.workers)
    world.wait(world.config.timing.exit)
    assert all(worker.pod.deleting for worker in world.holding())
    for worker in world.present():
        world.force_delete(worker)
    world.edit(workers=4, suspend=False)
    assert world.settle() == final.but(observed_generation=world.job.generation)
    assert len(world.workers) == made
    return [outcome, *final.totals.rounds]


@pytest.fixture
def _frozen_heap():
    """Keep the collector from walking, again and again, all that other tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("_frozen_heap")
def test_no_fault_sequence_breaks_a_promise():
    seen = set()
    for seed in range(SEQUENCES):
        try:
            seen.update(weather(seed))
        except Exception as error:
            error.add_note(f"Reproduce with weather({seed}).")
            raise
    never = {Reason.BAD_INPUT, Reason.STORAGE_FULL, Reason.EVICTED_FOR_USAGE, Reason.ABORTED}
    never.add(Reason.UNKNOWN)
    assert seen >= {*Reason, "trains", "waits", "Pending", "Suspended", "Failed"} - never
