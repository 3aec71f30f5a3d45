"""Stand-in agents: the real one's protocol, over a run that only counts steps. No I/O.

tests/trainer/agent/test_stand_in_contract.py holds them to what the real one does.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from mptj_api.protocol.down import Roster, Settings
from mptj_api.protocol.figures import Progress, Saved, Setup, Widths
from mptj_api.protocol.up import (
    MAX_SUSPECT_STEPS,
    Activity,
    Ending,
    Report,
    StorageWait,
    SuspectStep,
)
from mptj_api.reasons import Reason
from mptj_api.spec import JobSpec, Mode


@dataclass
class Run:
    """What the workers of the jobs of one name share: an output folder, and their collectives."""

    spec: JobSpec
    agents: list["Agent"] = field(default_factory=list)
    saved: Saved | None = None
    history: list[int] = field(default_factory=list)
    """Every step that was taken, the redone ones again."""
    last_step: int = 0
    paused: bool = False
    """No step is taken and no checkpoint is saved."""
    storage_away_since: float | None = None
    broken_links: set[frozenset[str]] = field(default_factory=set)
    """Pairs of nodes between which nothing passes."""
    slowdowns: dict[str, float] = field(default_factory=dict)
    """By node: how many times as long its workers compute."""
    tokens: dict[int, int] = field(default_factory=dict)
    """By rank, where it is not 100. Compute time follows it."""

    def __post_init__(self) -> None:
        self.last_step = self.spec.training.steps or 1

    def tick(self, now: float) -> None:
        """Take a step in each round that has all its workers."""
        for world in self._worlds().values():
            if len(world) < world[0].roster.size or self.paused or self._is_split(world, now):
                continue
            if self.storage_away_since is None:
                self._step(world, now)
            else:
                self._step_without_storage(world, now)

    def _is_split(self, world: list["Agent"], now: float) -> bool:
        for agent in world:
            cut = (peer for peer in world if {agent.node, peer.node} in self.broken_links)
            if places := sorted(peer.roster.rank for peer in cut):
                agent.end(Reason.UNREACHABLE, now, echo=True, unreachable=places)
        return not all(agent.busy for agent in world)

    def _step_without_storage(self, world: list["Agent"], now: float) -> None:
        """Training goes on, but no round can begin, stop or finish."""
        wait = StorageWait(seconds=now - self.storage_away_since, message="s3://runs: 503")
        step = (world[0].report.step or 0) + 1
        stop = any(agent.roster.stop or agent.terminating for agent in world)
        for agent in world:
            if 1 < step < self.last_step and not stop:
                agent.advance(step)
            agent.report = agent.report.but(storage=wait)
            if wait.seconds >= agent.settings.storage_timeout_seconds:
                agent.end(Reason.STORAGE_UNAVAILABLE, now, wait.message)

    def _worlds(self) -> dict[tuple[str, int] | None, list["Agent"]]:
        worlds = defaultdict(list)
        for agent in self.agents:
            if agent.busy and not agent.frozen:
                worlds[agent.rendezvous].append(agent)
        return worlds

    def _step(self, world: list["Agent"], now: float) -> None:
        step = (world[0].report.step or (self.saved.step if self.saved else 0)) + 1
        self.history.append(step)
        done = step >= self.last_step
        stop = any(agent.roster.stop or agent.terminating for agent in world)
        every = world[0].settings.checkpoint_every_steps
        if done or stop or (every and step % every == 0):
            self.saved = Saved(step=step, time=now)
        for agent in world:
            agent.advance(step)
            if done or stop:
                agent.end(Reason.COMPLETED if done else Reason.STOPPED, now)

    def crash(self, culprit: "Agent", reason: Reason, now: float, message: str = "") -> None:
        """One worker's fault, and its echoes."""
        if culprit.busy:
            culprit.end(reason, now, message)
            self.break_peers(culprit, now)

    def suspect(self, witness: "Agent", verdict: str, culprit: "Agent | None" = None) -> None:
        """All workers of the witness's round judge their last step."""
        place = culprit and culprit.roster.rank
        step = SuspectStep(step=witness.report.step, verdict=verdict, message="Why.", worker=place)
        for agent in self._worlds().get(witness.rendezvous, []):
            judged = [*(agent.report.suspect_steps or ()), step]
            agent.report = agent.report.but(suspect_steps=judged[-MAX_SUSPECT_STEPS:])

    def break_peers(self, culprit: "Agent", now: float) -> None:
        for agent in self._worlds().get(culprit.rendezvous, []):
            agent.end(Reason.CRASHED, now - 1, "Connection closed by peer", echo=True)


@dataclass(eq=False)
class Agent:
    run: Run
    mode: Mode = "bf16"
    node: str = ""
    roster: Roster | None = None
    report: Report = field(default_factory=Report)
    exit_code: int | None = None
    terminating: bool = False
    fails_if_terminated: bool = False
    frozen: bool = False
    """It neither works nor answers, as on a node that is cut off."""

    def __post_init__(self) -> None:
        self.run.agents.append(self)

    @property
    def busy(self) -> bool:
        return bool(self.roster) and not self.report.ending and self.exit_code is None

    @property
    def settings(self) -> Settings:
        return self.roster.settings or Settings.of(self.run.spec)

    @property
    def rendezvous(self) -> tuple[str, int] | None:
        """Where its ranks meet their peers. A round's number won't do: each job has a round 1."""
        return self.roster and (self.roster.lead_address, self.roster.lead_port)

    @property
    def training(self) -> bool:
        return self.busy and self.report.step is not None

    def take(self, roster: Roster, now: float) -> None:
        if self.exit_code is not None or self.frozen or roster.is_older_than(self.roster):
            return
        if roster.exit:
            self._exit(now)
        elif roster.round > self.report.round and not self.terminating:
            self._begin(roster, now)
        elif roster.round == self.report.round:
            self.roster = roster
            if self.busy and roster.abort:
                self.end(Reason.ABORTED, now, echo=True)
            elif self.busy and roster.stop and not self.training:
                self.end(Reason.STOPPED, now)

    def _begin(self, roster: Roster, now: float) -> None:
        self.roster = roster
        self.report = Report(
            version=self.report.version,
            round=roster.round,
            activity=Activity.STARTING,
            checkpoint=self.report.checkpoint,
        )
        if roster.stop or roster.abort:
            self.end(Reason.STOPPED if roster.stop else Reason.ABORTED, now, echo=True)

    def _exit(self, now: float) -> None:
        if self.busy:
            self.end(Reason.ABORTED, now, echo=True)
        ending = self.report.ending
        failed = ending and ending.reason not in (Reason.COMPLETED, Reason.STOPPED)
        self.exit_code = 1 if failed and not self.terminating else 0

    def terminate(self, now: float) -> None:
        """SIGTERM."""
        if self.frozen or self.exit_code is not None:
            return
        self.terminating = True
        if not self.busy:
            self.exit_code = 143 * self.fails_if_terminated
        elif not self.training:
            self.end(Reason.STOPPED, now)

    def _layout(self) -> Widths:
        spec = self.run.spec
        context, ranks = (
            spec.sharding.context_parallel or 1,
            self.roster.size * spec.gpus_per_worker,
        )
        assert ranks % context == 0, "The trainer would refuse this round."
        return Widths(data=ranks // context, context=context, expert=1)

    def advance(self, step: int) -> None:
        remedies, training = self.roster.remedies, self.run.spec.training
        setup = self.report.setup or Setup(
            precision=remedies.precision or self.mode,
            micro_batch_size=remedies.micro_batch_size or training.micro_batch_size or 1,
            activation_checkpointing="full" if remedies.full_checkpointing else "none",
            resumed_from_step=step - 1,
            total_steps=self.run.last_step,
            layout=self._layout(),
        )
        tokens = self.run.tokens.get(self.roster.rank, 100)
        progress = Progress(
            step=step,
            total_steps=self.run.last_step,
            loss=1 + 1 / step,
            tokens=step * 1000,
            tokens_per_second=5000,
            step_seconds=0.2,
            kept_seconds=step * 0.01,
            compute_seconds=0.0003 * tokens * self.run.slowdowns.get(self.node, 1),
            compute_tokens=tokens,
        )
        self.report = self.report.but(
            activity=Activity.TRAINING,
            setup=setup,
            step=step,
            startup_seconds=0.2,
            progress=progress,
            checkpoint=self.run.saved,
            storage=None,
        )

    def end(self, reason: Reason, now: float, message: str = "", **evidence: object) -> None:
        ending = Ending(
            round=self.report.round, reason=reason, message=message, time=now, **evidence
        )
        self.report = self.report.but(activity=Activity.IDLE, ending=ending, storage=None)
        if reason is Reason.COMPLETED:
            self.exit_code = 0
        elif self.terminating:
            self.exit_code = 143 * self.fails_if_terminated
