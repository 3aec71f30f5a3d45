"""What a cluster can do to a job."""

import os
import signal

from tests.cluster.local_cluster import OPERATOR_NAMESPACE, SHARED_CLAIM
from tests.cluster.machine.waiting import wait_for
from tests.e2e.jobs import PATIENCE_SECONDS, leading_operator
from tests.trainer.harness import checkpoint_steps


class Ordeal:
    """Does one thing to a job at a time, and checks how the round that it ends is told."""

    def __init__(self, job):
        self.job, self.stored = job, []
        self.status = job.wait("a snapshot", lambda status: status.last_snapshot)

    @property
    def members(self):
        return self.status.current.members

    def expect(self, reason, workers, *, keeps, blames=None):
        number, before = self.status.round, {member.uid for member in self.members}
        self.status = self.job.trains(workers, after_round=number)
        (story,) = (each for each in self.status.rounds if each.round == number)
        assert story.reason == reason, story
        assert len(before & {member.uid for member in self.members}) == keeps
        setup = self.status.current.setup
        is_stored = setup.resumed_from_step in checkpoint_steps(self.job.spec)
        if len(before) > 2 * keeps > 0 and is_stored:
            # Those that left held a shard with its mirror, and stored it before the round began.
            # The round reads from their memory all the same, if they are still there.
            self.stored.append(setup.resumed_from_step)
        else:
            assert setup.from_snapshot == bool(keeps)
        if blames:
            assert (story.worker, story.node) == (blames.name, blames.node)
        return story

    def scale(self, workers):
        keeps = min(workers, len(self.members))
        self.job.kubectl("scale", "mptj", self.job.name, f"--replicas={workers}")
        return self.expect("Scaled", workers, keeps=keeps)

    def evict(self):
        victim = self.members[1]
        self.job.evict(victim.name)
        return self.expect("Evicted", 2, keeps=1, blames=victim)

    def suspend_and_resume(self):
        self.job.patch(suspend=True)
        self.job.wait("no pod to be left", lambda s: s.phase == "Suspended" and not self.job.pods())
        self.job.patch(suspend=False)
        return self.expect("Suspended", 2, keeps=0)

    def delete_the_lead(self):
        lead = self.members[0]
        self.job.kubectl("delete", "pod", lead.name, "--wait=false")
        return self.expect("PodDeleted", 2, keeps=1, blames=lead)

    def kill_a_rank(self, member):
        os.kill(self.job.rank_pid(member.name), signal.SIGKILL)
        return self.expect("Crashed", 2, keeps=2, blames=member)

    def freeze_a_rank(self, member):
        self.job.freeze_rank(member.name)
        return self.expect("Stalled", 2, keeps=2, blames=member)

    def log_of(self, story):
        path = self.job.cluster.shared_dir / story.log.removeprefix(f"pvc://{SHARED_CLAIM}/")
        wait_for("the round's log", path.exists, PATIENCE_SECONDS)
        return path.read_text()

    def checkpoint_every(self, steps):
        self.job.patch(output={"checkpointEverySeconds": None, "checkpointEverySteps": steps})
        last = checkpoint_steps(self.job.spec)[-1]
        later = self.job.wait("a checkpoint", lambda _: checkpoint_steps(self.job.spec)[-1] > last)
        assert later.round == self.status.round
        assert checkpoint_steps(self.job.spec)[-1] % steps == 0

    def _move_the_leader_off(self, node):
        """Move the leader, or a standby would take over only about when the node turns NotReady."""
        cluster = self.job.cluster

        def leads_elsewhere():
            if (pod := leading_operator(cluster)) and pod["spec"]["nodeName"] == node:
                cluster.kubectl("delete", "pod", pod["metadata"]["name"], "-n", OPERATOR_NAMESPACE)
                return False
            return pod

        wait_for("a leader on the other node", leads_elsewhere, PATIENCE_SECONDS)
        step = self.job.status().progress.step
        self.job.wait("progress", lambda status: status.progress.step > step)

    def lose_a_node(self):
        """The node without the lead. The job goes on with two workers."""
        cluster, spared = self.job.cluster, self.members[0].node
        victim, *others = (member for member in self.members if member.node != spared)
        keeps = len(self.members) - 1 - len(others)
        self._move_the_leader_off(victim.node)
        cluster.kill_node(victim.node)
        try:
            return self.expect("NodeLost", 2, keeps=keeps, blames=None if others else victim)
        finally:
            cluster.start_node(victim.node)
