"""What to do when a round ends: one pure policy, for the operator and for `mptj run`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field

from mptj_api.omissions import Omissions
from mptj_api.protocol import Ending, Position, Remedies, Setup
from mptj_api.reasons import Reason
from mptj_api.spec import JobSpec
from mptj_api.wire import Record

MAX_BACKOFF_SECONDS = 300
MAX_GPU_FAULTS = 8
"""GPU faults in a row, with no progress, after which the nodes are no longer the likely cause."""
_FREE_RETRIES = 2
_NODES_REMEMBERED = 32

_FATAL = (Reason.BAD_INPUT, Reason.STORAGE_FULL)
_PLANNED = (
    Reason.EVICTED_FOR_USAGE,
    Reason.PREEMPTED,
    Reason.EVICTED,
    Reason.POD_DELETED,
    Reason.SUSPENDED,
    Reason.SCALED,
    Reason.STOPPED,
)
_COUNTED = (
    Reason.CRASHED,
    Reason.STALLED,
    Reason.ABORTED,
    Reason.EVICTED_FOR_USAGE,
    Reason.UNKNOWN,
)
# One fault makes every peer fail. The first of these rows that any member matches is the cause.
_ROWS: tuple[tuple[Reason, ...], ...] = (
    (Reason.COMPLETED,),
    _FATAL,
    *((reason,) for reason in _PLANNED),
    (Reason.NODE_LOST, Reason.GPU_FAULT),
    (Reason.OUT_OF_MEMORY,),
    (Reason.DIVERGED,),
    (Reason.CRASHED, Reason.STALLED, Reason.UNKNOWN),
    (Reason.ABORTED,),
)


class Ledger(Record):
    """What the policy remembers from round to round."""

    failures: int = 0
    """Faults that count toward `maxFailures`, since the last progress."""
    gpu_faults: int = 0
    """GPU faults since the last progress."""
    rounds_without_progress: int = 0
    """Rounds in a row that saved nothing new; the back-off grows with it."""
    best_checkpoint_step: int = 0
    """A checkpoint beyond this step is progress."""
    remedies: Remedies = Field(default_factory=Remedies)
    omissions: Omissions = Field(default_factory=Omissions)
    pool: str | None = None
    """The pool that the remedies were found in."""
    out_of_memory_workers: int | None = None
    """The size of the last round that ran out of memory."""
    suspect_nodes: list[str] = Field(default_factory=list)
    """Nodes that were once the first to fail."""
    avoided_nodes: list[str] = Field(default_factory=list)
    """Nodes to stay off if there are others: lost once, or twice the first to fail."""
    faulty_nodes: list[str] = Field(default_factory=list)
    """Nodes to stay off: a GPU there is missing or broken."""


@dataclass(frozen=True)
class Outcome:
    """A member's ending, and where that member ran."""

    ending: Ending
    worker: str = ""
    node: str = ""


@dataclass(frozen=True)
class Decision:
    verdict: Literal["succeed", "fail", "retry"]
    cause: Outcome
    response: str
    """What is being done about it or, on failure, what the user can do."""
    ledger: Ledger
    delay_seconds: float = 0
    leave_nodes: frozenset[str] = frozenset()
    """Workers on these nodes are to be replaced."""


def first_cause(outcomes: Sequence[Outcome]) -> Outcome:
    """The outcome that explains the others: by row, then real before echo, then the earliest."""

    def precedence(outcome: Outcome) -> tuple[int, bool, float]:
        row = next(i for i, reasons in enumerate(_ROWS) if outcome.ending.reason in reasons)
        return row, outcome.ending.echo, outcome.ending.time

    return min(outcomes, key=precedence)


def hung_rank(positions: Sequence[Position]) -> Position | None:
    """The one rank that is behind all others, which therefore wait for it."""
    ranks = sorted({p.rank: p for p in positions}.values(), key=lambda p: p.counts)
    return ranks[0] if len(ranks) > 1 and ranks[0].counts < ranks[1].counts else None


def blame(stall: Ending, hung: Position) -> Ending:
    message = f"{stall.message} Rank {hung.rank} hung: its peers are further in their collectives."
    return stall.but(message=message, echo=False)


def _find_cause(outcomes: Sequence[Outcome]) -> Outcome:
    """In a stall each worker seems to wait for another. Only all of them together tell for whom."""
    cause = first_cause(outcomes)
    stall = next((o.ending for o in outcomes if o.ending.reason is Reason.STALLED), None)
    positions = [o.ending.position for o in outcomes if o.ending.position]
    hung = hung_rank(positions) if len(positions) == len(outcomes) else None
    if not (cause.ending.echo and stall and hung):
        return cause
    where = next(o for o in outcomes if o.ending.position == hung)
    return replace(where, ending=blame(stall, hung))


def reconsider(ledger: Ledger, pool: str, nodes: Sequence[str]) -> Ledger:
    """Lift the remedies that the next round, with a worker on each of `nodes`, may not need."""
    moved = ledger.pool not in (None, pool)
    if moved or len(nodes) > (ledger.out_of_memory_workers or len(nodes)):
        remedies = Remedies(precision=ledger.remedies.precision)
        ledger = ledger.but(remedies=remedies, out_of_memory_workers=None)
    omissions = Omissions() if moved else ledger.omissions.on_nodes(nodes)
    return _omitting(ledger.but(pool=pool), omissions)


def decide(
    spec: JobSpec,
    ledger: Ledger,
    outcomes: Sequence[Outcome],
    *,
    checkpoint_step: int,
    setup: Setup | None,
    workers: int = 1,
    on_gpus: bool = True,
) -> Decision:
    """Judge one round, once, from the endings of the members that reported in time (at least one).

    `checkpoint_step` is that of the last committed checkpoint, or 0; `setup` is the round's, if it
    got so far.
    """
    cause = _find_cause(outcomes)
    ledger = _note_progress(ledger, checkpoint_step)
    if omissions := ledger.omissions.after_error(cause.ending, cause.node):
        response = f"Going on without {cause.ending.failed_optimisation}, which failed."
        return _retry(_omitting(ledger, omissions), cause, response)
    match cause.ending.reason:
        case Reason.COMPLETED:
            return Decision("succeed", cause, "The run is finished.", ledger)
        case Reason.BAD_INPUT | Reason.STORAGE_FULL:
            return Decision("fail", cause, "Not retried: mend this and run the job again.", ledger)
        case Reason.NODE_LOST | Reason.GPU_FAULT:
            return _leave_broken_nodes(ledger, cause, outcomes)
        case Reason.OUT_OF_MEMORY:
            ledger = ledger.but(out_of_memory_workers=workers)
            return _find_memory(spec, ledger, cause, setup, on_gpus=on_gpus)
        case Reason.DIVERGED:
            return _fall_back(spec, ledger, cause, setup)
        case Reason.CRASHED | Reason.STALLED if _calls_for_search(spec, ledger, cause.ending):
            return _search_for_culprit(spec, ledger, cause)
        case reason if reason in _COUNTED:
            return _count_failure(spec, ledger, cause)
        case _:
            return _retry(ledger, cause, "Training goes on in the next round.")


def _note_progress(ledger: Ledger, checkpoint_step: int) -> Ledger:
    if checkpoint_step <= ledger.best_checkpoint_step:
        return ledger.but(rounds_without_progress=ledger.rounds_without_progress + 1)
    return ledger.but(
        best_checkpoint_step=checkpoint_step,
        failures=0,
        gpu_faults=0,
        rounds_without_progress=0,
        omissions=ledger.omissions.after_progress(),
    )


def _omitting(ledger: Ledger, omissions: Omissions) -> Ledger:
    return ledger.but(omissions=omissions, remedies=ledger.remedies.but(without=omissions.names))


def _retry(
    ledger: Ledger, cause: Outcome, response: str, leave: frozenset[str] = frozenset()
) -> Decision:
    excess = min(ledger.rounds_without_progress - _FREE_RETRIES, 16)
    delay = min(2**excess, MAX_BACKOFF_SECONDS) if excess > 0 else 0
    return Decision("retry", cause, response, ledger, delay, leave)


def _remember(nodes: list[str], more: frozenset[str]) -> list[str]:
    return [*(node for node in nodes if node not in more), *sorted(more)][-_NODES_REMEMBERED:]


def _leave_broken_nodes(ledger: Ledger, cause: Outcome, outcomes: Sequence[Outcome]) -> Decision:
    def nodes(reason: Reason) -> frozenset[str]:
        return frozenset(o.node for o in outcomes if o.node and o.ending.reason is reason)

    lost, faulty = nodes(Reason.NODE_LOST), nodes(Reason.GPU_FAULT)
    ledger = ledger.but(
        avoided_nodes=_remember(ledger.avoided_nodes, lost),
        faulty_nodes=_remember(ledger.faulty_nodes, faulty),
        gpu_faults=ledger.gpu_faults + (cause.ending.reason is Reason.GPU_FAULT),
    )
    nowhere_else = cause.ending.reason is Reason.GPU_FAULT and not cause.node
    if nowhere_else or ledger.gpu_faults >= MAX_GPU_FAULTS:
        advice = "No working GPU was found. Check the driver, and that it suits the image's CUDA."
        return Decision("fail", cause, advice, ledger)
    where = ", ".join(sorted(lost | faulty)[:3])
    return _retry(ledger, cause, f"Replacing the workers on {where}.", lost | faulty)


def _find_memory(
    spec: JobSpec, ledger: Ledger, cause: Outcome, setup: Setup | None, *, on_gpus: bool
) -> Decision:
    if on_gpus and cause.ending.host_memory:
        return _use_less_host_memory(spec, ledger, cause)
    decision = _use_less_memory(spec, ledger, cause, setup, on_gpus=on_gpus)
    if decision.verdict == "fail" and ledger.omissions.guesses:
        # The model may fit only with the optimisation that this round left out on a guess.
        return _try_next_guess(spec, ledger, cause)
    return decision


def _use_less_memory(
    spec: JobSpec, ledger: Ledger, cause: Outcome, setup: Setup | None, *, on_gpus: bool
) -> Decision:
    remedies = ledger.remedies
    caps = (
        setup and setup.micro_batch_size,
        remedies.micro_batch_size,
        spec.training.micro_batch_size,
        spec.training.global_batch_size,
    )
    rows = min(cap for cap in caps if cap)
    # Where `auto` chose `full`, that may be for some of the blocks only.
    chosen = setup if setup and setup.recomputed_blocks is None else spec.sharding
    if rows > 1:
        remedies = remedies.but(micro_batch_size=rows // 2)
        response = f"Halving the micro-batch to {rows // 2}; the global batch stays the same."
    elif chosen.activation_checkpointing != "full" and not remedies.full_checkpointing:
        remedies = remedies.but(micro_batch_size=1, full_checkpointing=True)
        response = "Turning on full activation checkpointing."
    elif not on_gpus and not remedies.unstaged_saves:
        return _use_less_host_memory(spec, ledger, cause)
    else:
        offload = ", or set sharding.cpuOffload" * (on_gpus and not spec.sharding.cpu_offload)
        advice = (
            "One row does not fit, even with full activation checkpointing. Add workers or memory, "
            f"or shorten data.sequenceLength{offload}; `mptj plan` shows what fits."
        )
        return Decision("fail", cause, advice, ledger)
    return _retry(ledger.but(remedies=remedies), cause, response)


def _use_less_host_memory(spec: JobSpec, ledger: Ledger, cause: Outcome) -> Decision:
    if not ledger.remedies.unstaged_saves:
        ledger = ledger.but(remedies=ledger.remedies.but(unstaged_saves=True))
        response = "Saving checkpoints with no copy in host memory; training waits for each."
        return _retry(ledger, cause, response)
    # A leak or a rare spike may let the job go on for long, so this is counted like a crash.
    counted = _count_failure(spec, ledger, cause)
    offload = ", or turn off sharding.cpuOffload" * spec.sharding.cpu_offload
    advice = (
        "The host's memory is too small. Raise the pod's memory limit, or add "
        f"workers{offload}; `mptj plan` shows what is needed."
    )
    return replace(counted, response=advice) if counted.verdict == "fail" else counted


def _fall_back(spec: JobSpec, ledger: Ledger, cause: Outcome, setup: Setup | None) -> Decision:
    fallback = spec.precision.fallback_mode
    in_force = ledger.remedies.precision or (setup.precision if setup else spec.precision.mode)
    if fallback and fallback != in_force:
        ledger = ledger.but(remedies=ledger.remedies.but(precision=fallback))
        return _retry(ledger, cause, f"Going back to the last healthy checkpoint, in {fallback}.")
    advice = "Lower training.learningRate"
    if in_force != "fp32":
        safer = "fp32" if in_force == "bf16" else "bf16"
        advice = f"Set precision.fallback to {safer}, or lower training.learningRate"
    advice += ", and run the job again: it resumes from the last healthy checkpoint."
    return Decision("fail", cause, advice, ledger)


def _calls_for_search(spec: JobSpec, ledger: Ledger, ending: Ending) -> bool:
    """At once if the code that failed ran for the first time, and else as a last resort."""
    last_chance = ledger.failures >= spec.recovery.max_failures
    return ending.warming_up or (last_chance and bool(ending.suspects))


def _search_for_culprit(spec: JobSpec, ledger: Ledger, cause: Outcome) -> Decision:
    """A failure that names no cause may be chance, the node or an optimisation.

    They are ruled out in that order. The rounds that this takes are few, and are not counted.
    """
    first = not ledger.omissions.suspects
    ledger = ledger.but(omissions=ledger.omissions.suspecting(cause.ending))
    if not ledger.omissions.suspects:
        return _count_failure(spec, ledger, cause)
    if first:
        response = "Trying once more as it was, before any optimisation is left out."
        return _suspect_node(ledger, cause, response)
    # Nodes that are all alike would each be twice the first to fail, so only one is left for it.
    if not (ledger.omissions.trials or ledger.avoided_nodes) and cause.node in ledger.suspect_nodes:
        decision = _suspect_node(ledger, cause, "Trying once more as it was.")
        if decision.leave_nodes:
            return decision
    return _try_next_guess(spec, ledger, cause)


def _try_next_guess(spec: JobSpec, ledger: Ledger, cause: Outcome) -> Decision:
    if trial := ledger.omissions.next_trial(cause.ending, cause.node):
        response = f"Trying without {', '.join(trial.guesses)}, which may be the cause."
        return _retry(_omitting(ledger, trial), cause, response)
    return _count_failure(spec, _omitting(ledger, ledger.omissions.without_guesses()), cause)


def _count_failure(spec: JobSpec, ledger: Ledger, cause: Outcome) -> Decision:
    ledger = ledger.but(failures=ledger.failures + 1)
    allowed = spec.recovery.max_failures
    if ledger.failures > allowed:
        advice = (
            f"Gave up after {ledger.failures} failures without progress "
            f"(recovery.maxFailures is {allowed})."
        )
        return Decision("fail", cause, advice, ledger)
    response = f"Resuming from the last checkpoint (retry {ledger.failures} of {allowed})."
    return _suspect_node(ledger, cause, response)


def _suspect_node(ledger: Ledger, cause: Outcome, response: str) -> Decision:
    blameless = cause.ending.echo or cause.ending.reason in (Reason.ABORTED, Reason.UNKNOWN)
    if not cause.node or blameless or cause.node in ledger.avoided_nodes:
        return _retry(ledger, cause, response)
    node = frozenset({cause.node})
    if cause.node not in ledger.suspect_nodes:
        ledger = ledger.but(suspect_nodes=_remember(ledger.suspect_nodes, node))
        return _retry(ledger, cause, response)
    ledger = ledger.but(avoided_nodes=_remember(ledger.avoided_nodes, node))
    return _retry(ledger, cause, f"{response} Leaving {cause.node}, twice the first to fail.", node)
