"""What to do when a round ends: one pure policy, for the operator and for `mptj run`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from mptj_api.protocol.bounds import tidy_message
from mptj_api.protocol.down import Remedies
from mptj_api.protocol.figures import Setup
from mptj_api.protocol.up import Ending
from mptj_api.reasons import Reason
from mptj_api.recovery import causes, memory
from mptj_api.recovery.causes import Outcome
from mptj_api.recovery.ledger import Ledger
from mptj_api.recovery.omissions import Omissions
from mptj_api.spec import AnyJobSpec, JobSpec

MAX_BACKOFF_SECONDS = 300
MAX_GPU_FAULTS = 8
"""After GPU faults on this many nodes with no progress, the nodes are not the likely cause."""
MAX_PARTITIONS = 20
"""Rounds in a row, with no progress, whose workers can't reach each other: an hour's worth."""
MAX_STRAGGLERS = 3
"""After this many replacements in a row, the nodes are not the likely cause of the slowness."""
IF_ALL_COMPUTE_WRONGLY = (
    "If many nodes do, suspect the image, the driver or a model whose steps don't repeat. "
    "recovery.preflight: false and training.spikes: ignore turn the checks off."
)
_FREE_RETRIES = 2
_NODES_REMEMBERED = 32
_STEPS_APART = 2
"""How far apart the workers of a round that has stalled may be."""


@dataclass(frozen=True)
class Decision:
    verdict: Literal["succeed", "fail", "retry"]
    cause: Outcome
    response: str
    """What is being done about the cause or, if the job fails, what the user can do."""
    ledger: Ledger
    delay_seconds: float = 0
    leave_nodes: frozenset[str] = frozenset()
    """Workers on these nodes are to be replaced."""
    leave_workers: frozenset[str] = frozenset()
    """These workers are to be replaced too, though others on their nodes stay."""


def replaces_stragglers(spec: AnyJobSpec, ledger: Ledger) -> bool:
    return spec.recovery.stragglers == "replace" and ledger.stragglers_replaced < MAX_STRAGGLERS


def reconsider(ledger: Ledger, pool: str, nodes: Sequence[str]) -> Ledger:
    """Lift the remedies that the next round, with a worker on each of `nodes`, may not need."""
    moved = ledger.pool not in (None, pool)
    if moved or len(nodes) > (ledger.out_of_memory_workers or len(nodes)):
        remedies = Remedies(precision=ledger.remedies.precision)
        ledger = ledger.but(remedies=remedies, out_of_memory_workers=None)
    elif len(nodes) < (ledger.out_of_memory_workers or 0):  # Each rank now holds more state.
        ledger = ledger.but(remedies=ledger.remedies.but(planned_bytes=None))
    omissions = Omissions() if moved else ledger.omissions.on_nodes(nodes)
    return _omitting(ledger.but(pool=pool, stuck_starts=0), omissions)


def decide(
    spec: AnyJobSpec,
    ledger: Ledger,
    outcomes: Sequence[Outcome],
    *,
    checkpoint_step: int,
    setup: Setup | None,
    workers: int = 1,
    on_gpus: bool = True,
) -> Decision:
    """Judge one round, once, from the endings of the members that reported in time (at least one).

    `checkpoint_step` is the step of the last committed checkpoint or snapshot, or 0. `setup` is
    None if the round ended before it reported one.
    """
    cause = causes.find_cause(outcomes)
    ledger = _note_progress(ledger, checkpoint_step)
    if spec.script and not checkpoint_step and cause.ending.reason in causes.PLANNED:
        ledger = ledger.but(rounds_without_progress=0)  # A script may save and not report it.
    judge = partial(_respond, spec, ledger, outcomes, setup, workers, on_gpus)
    if cause.ending.reason not in causes.PLANNED:
        return judge(cause)
    leavers = {o.worker for o in outcomes if o.ending.reason in causes.TAKEN_AWAY}
    fault = causes.fault_beside_a_stop(outcomes, leavers, workers)
    if fault is None:
        return judge(cause)
    # Ranks may be killed or starved as their pod is taken away, which is no failure of the job's.
    is_leavers = fault.worker in leavers and fault.ending.reason in causes.COUNTED
    if fault.ending.echo or is_leavers or (leavers and fault.ending.bad_peer_access):
        told = f"{cause.ending.message} Also {fault.ending.reason}: {fault.ending.message}"
        return judge(replace(cause, ending=cause.ending.but(message=tidy_message(told))))
    decision = judge(fault)
    anyway = f"The round was ending anyway ({cause.ending.reason})."
    return replace(decision, response=f"{decision.response} {anyway}")


def _respond(
    spec: AnyJobSpec,
    ledger: Ledger,
    outcomes: Sequence[Outcome],
    setup: Setup | None,
    workers: int,
    on_gpus: bool,
    cause: Outcome,
) -> Decision:
    if omissions := ledger.omissions.after_error(cause.ending, cause.node):
        response = f"Going on without {cause.ending.failed_optimisation}, which failed."
        return _retry(_omitting(ledger, omissions), cause, response)
    match cause.ending.reason:
        case Reason.COMPLETED:
            return Decision("succeed", cause, "The run is finished.", ledger)
        case Reason.BAD_INPUT | Reason.STORAGE_FULL | Reason.STORAGE_UNAVAILABLE:
            failure = Decision("fail", cause, _advice_for_fatal_error(cause), ledger)
            has_full_tmp = cause.ending.own_disk and cause.node
            return _leave_full_disk(spec, ledger, cause) if has_full_tmp else failure
        case Reason.NODE_LOST | Reason.GPU_FAULT | Reason.WRONG_RESULT:
            return _leave_broken_nodes(ledger, cause, outcomes)
        case Reason.UNREACHABLE:
            return _leave_cut_off_workers(ledger, cause, outcomes)
        case Reason.OUT_OF_MEMORY:
            ledger = ledger.but(out_of_memory_workers=workers)
            return _find_memory(spec, ledger, cause, setup, on_gpus=on_gpus)
        case Reason.DIVERGED:
            return _try_without_kernels(ledger, cause) or _fall_back(spec, ledger, cause, setup)
        case Reason.CRASHED if cause.ending.bad_peer_access and cause.node:
            return _ban_at_second_time(ledger, cause, outcomes)
        case Reason.STALLED if (step := cause.ending.stalled_early_at_step) is not None:
            # The pause may have been a rare and honest one, which must not fail the job.
            ledger = ledger.but(patient_until_step=step + _STEPS_APART)
            response = "Resuming, with the whole timeout for that step."
            return _note_failed_node(ledger, cause, response)
        case Reason.CRASHED | Reason.STALLED if _calls_for_search(spec, ledger, cause.ending):
            return _search_for_culprit(spec, ledger, cause)
        case reason if reason in causes.COUNTED:
            frugal = ledger.remedies.unstaged_saves or cause.ending.host_memory  # An eviction.
            remedies = ledger.remedies.but(unstaged_saves=frugal)
            return _count_failure(spec, ledger.but(remedies=remedies), cause)
        case _:
            return _go_on(spec, ledger, cause, outcomes)


def _advice_for_fatal_error(cause: Outcome) -> str:
    if cause.ending.reason is Reason.STORAGE_UNAVAILABLE:
        return "When storage is back, run the job again: it resumes from its last checkpoint."
    return "Not retried: mend this and run the job again."


def _note_progress(ledger: Ledger, checkpoint_step: int) -> Ledger:
    if checkpoint_step <= ledger.best_checkpoint_step:
        return ledger.but(rounds_without_progress=ledger.rounds_without_progress + 1)
    return ledger.but(
        best_checkpoint_step=checkpoint_step,
        failures=0,
        gpu_faults=0,
        gpu_fault_nodes=[],
        partitions=0,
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
    def nodes(*reasons: Reason) -> frozenset[str]:
        return frozenset(o.node for o in outcomes if o.node and o.ending.reason in reasons)

    lost, faulty = nodes(Reason.NODE_LOST), nodes(*causes.NODE_FAULTS)
    blamed = frozenset() if causes.is_shared(lost, {o.node for o in outcomes if o.node}) else lost
    is_fault = cause.ending.reason in causes.NODE_FAULTS
    is_news = is_fault and cause.node not in ledger.gpu_fault_nodes
    ledger = ledger.but(
        avoided_nodes=_remember(ledger.avoided_nodes, blamed),
        faulty_nodes=_remember(ledger.faulty_nodes, faulty),
        gpu_faults=ledger.gpu_faults + is_news,
        gpu_fault_nodes=[*ledger.gpu_fault_nodes, *sorted(faulty)][-_NODES_REMEMBERED:],
    )
    if (is_fault and not cause.node) or ledger.gpu_faults >= MAX_GPU_FAULTS:
        return Decision("fail", cause, _advice_for_no_sound_node(cause), ledger)
    where = ", ".join(sorted(lost | faulty)[:3])
    return _retry(ledger, cause, f"Replacing the workers on {where}.", lost | faulty)


def _leave_full_disk(spec: AnyJobSpec, ledger: Ledger, cause: Outcome) -> Decision:
    """Replace the pod, elsewhere if possible. That counts as a failure: every disk may be small."""
    avoided = _remember(ledger.avoided_nodes, frozenset({cause.node}))
    counted = _count_failure(spec, ledger.but(avoided_nodes=avoided), cause)
    if counted.verdict == "fail":
        return counted
    response = f"{counted.response} Replacing {cause.worker}."
    return replace(counted, response=response, leave_workers=frozenset({cause.worker}))


def _ban_at_second_time(ledger: Ledger, cause: Outcome, outcomes: Sequence[Outcome]) -> Decision:
    """Note the node of a bad peer access, which software can cause. A repeat is a GPU fault."""
    noted = ledger.bad_peer_access_nodes
    if cause.node not in noted:
        ledger = ledger.but(bad_peer_access_nodes=_remember(noted, frozenset({cause.node})))
        return _retry(ledger, cause, f"Resuming. If {cause.node} has this error again, it is left.")
    ledger = ledger.but(bad_peer_access_nodes=[node for node in noted if node != cause.node])
    fault = replace(cause, ending=cause.ending.but(reason=Reason.GPU_FAULT))
    return _leave_broken_nodes(ledger, fault, [fault, *outcomes])


def _advice_for_no_sound_node(cause: Outcome) -> str:
    if cause.ending.reason is not Reason.WRONG_RESULT:
        return "No working GPU was found. Check the driver, and that it suits the image's CUDA."
    if cause.node:
        return f"No node that computes rightly was found. {IF_ALL_COMPUTE_WRONGLY}"
    return (
        "This machine computes wrongly. Have its hardware tested, and run the job again on "
        "another machine or without that GPU: it resumes from its last checkpoint."
    )


def _go_on(
    spec: AnyJobSpec, ledger: Ledger, cause: Outcome, outcomes: Sequence[Outcome]
) -> Decision:
    """Go on after a planned stop, and replace the workers that were found slow."""
    slow = [o for o in outcomes if o.node and o.ending.reason is Reason.STRAGGLER]
    if not (slow and replaces_stragglers(spec, ledger)):
        return _retry(ledger, cause, "Training goes on in the next round.")
    ledger = ledger.but(
        slow_nodes=_remember(ledger.slow_nodes, frozenset(o.node for o in slow)),
        stragglers_replaced=ledger.stragglers_replaced + 1,
        successors_withdrawn=0,
    )
    workers = frozenset(o.worker for o in slow)
    decision = _retry(ledger, cause, f"Replacing {', '.join(sorted(workers)[:3])}.")
    return replace(decision, leave_workers=workers)


def _leave_cut_off_workers(ledger: Ledger, cause: Outcome, outcomes: Sequence[Outcome]) -> Decision:
    """Go on without the cut-off workers. Both ends of a broken link are noted for next time."""
    cut = [o for o in outcomes if o.ending.reason is Reason.UNREACHABLE and not o.ending.echo]
    ends = frozenset(o.node for o in outcomes if o.ending.unreachable and cut)
    ledger = ledger.but(
        avoided_nodes=_remember(ledger.avoided_nodes, frozenset(o.node for o in cut)),
        broken_link_nodes=_remember(ledger.broken_link_nodes, ends),
        partitions=ledger.partitions + 1,
    )
    if ledger.partitions >= MAX_PARTITIONS:
        advice = "Let the workers reach each other on all ports: check NetworkPolicies and the CNI."
        return Decision("fail", cause, advice, ledger)
    if not cut:
        return _retry(ledger, cause, "No node is to blame. Trying again on the same workers.")
    return _retry(ledger, cause, f"Going on without {', '.join(o.worker for o in cut[:3])}.")


def _find_memory(
    spec: AnyJobSpec, ledger: Ledger, cause: Outcome, setup: Setup | None, *, on_gpus: bool
) -> Decision:
    if not isinstance(spec, JobSpec):  # A script takes no remedy.
        return _count_failure(spec, ledger, cause)
    if on_gpus and cause.ending.host_memory:
        return _use_less_host_memory(spec, ledger, cause)
    decision = _use_less_memory(spec, ledger, cause, setup, on_gpus=on_gpus)
    if decision.verdict != "fail":
        return decision
    # The model may fit only with what a trial left out. The trial ends, and its remedies with it.
    after_trial = ledger.but(remedies=memory.without_device_remedies(ledger.remedies))
    if ledger.omissions.guesses:
        return _try_next_guess(spec, after_trial, cause)
    if ledger.omissions.divergence_guesses:
        return _fall_back(spec, after_trial, cause, setup)
    return decision


def _use_less_memory(
    spec: JobSpec, ledger: Ledger, cause: Outcome, setup: Setup | None, *, on_gpus: bool
) -> Decision:
    measure = memory.next_for_device(spec, ledger.remedies, setup)
    if not (measure or on_gpus):
        measure = memory.next_for_host(ledger.remedies)
    if measure:
        return _retry(ledger.but(remedies=measure.remedies), cause, measure.response)
    return Decision("fail", cause, memory.advice_for_device(spec, on_gpus=on_gpus), ledger)


def _use_less_host_memory(spec: AnyJobSpec, ledger: Ledger, cause: Outcome) -> Decision:
    if measure := memory.next_for_host(ledger.remedies):
        return _retry(ledger.but(remedies=measure.remedies), cause, measure.response)
    # A leak or a rare spike may let the job go on for long, so this is counted like a crash.
    counted = _count_failure(spec, ledger, cause)
    advice = memory.advice_for_host(spec)
    return replace(counted, response=advice) if counted.verdict == "fail" else counted


def _try_without_kernels(ledger: Ledger, cause: Outcome) -> Decision | None:
    """After divergence: go back without an optimisation that may be the cause, if any is left."""
    if not (trial := ledger.omissions.next_divergence_trial(cause.ending)):
        return None
    names = " and ".join(trial.divergence_guesses)
    response = f"Going back to the last healthy checkpoint without {names}, which may be the cause."
    return _retry(_omitting(ledger, trial), cause, response)


def _fall_back(spec: AnyJobSpec, ledger: Ledger, cause: Outcome, setup: Setup | None) -> Decision:
    """After divergence: change precision or fail. What was left out on a guess comes back."""
    guesses = " and ".join(ledger.omissions.divergence_guesses)
    result = "cure the divergence" if cause.ending.reason is Reason.DIVERGED else "fit in memory"
    tried = f"Going without {guesses} did not {result}. " if guesses else ""
    ledger = _omitting(ledger, ledger.omissions.without_divergence_guesses())
    fallback = spec.precision.fallback_mode
    in_force = ledger.remedies.precision or (setup.precision if setup else spec.precision.mode)
    if fallback and fallback != in_force:
        ledger = ledger.but(remedies=ledger.remedies.but(precision=fallback, planned_bytes=None))
        response = f"{tried}Going back to the last healthy checkpoint, in {fallback}."
        return _retry(ledger, cause, response)
    advice = "Lower training.learningRate"
    if in_force != "fp32":
        safer = "fp32" if in_force == "bf16" else "bf16"
        advice = f"Set precision.fallback to {safer}, or lower training.learningRate"
    advice += ", and run the job again: it resumes from the last healthy checkpoint."
    return Decision("fail", cause, tried + advice, ledger)


def _calls_for_search(spec: AnyJobSpec, ledger: Ledger, ending: Ending) -> bool:
    """Whether to look for a failing optimisation: if new code failed, or as a last resort."""
    last_chance = ledger.failures >= spec.recovery.max_failures
    return ending.warming_up or (last_chance and bool(ending.possible_culprits))


def _search_for_culprit(spec: AnyJobSpec, ledger: Ledger, cause: Outcome) -> Decision:
    """Take the next step to explain a failure whose error names no cause.

    Chance, the node and each optimisation are ruled out in that order. These few rounds don't
    count toward `maxFailures`.
    """
    first = not ledger.omissions.possible_culprits
    ledger = ledger.but(omissions=ledger.omissions.with_culprits_of(cause.ending))
    if not ledger.omissions.possible_culprits:
        return _count_failure(spec, ledger, cause)
    if first:
        response = "Trying once more as it was, before any optimisation is left out."
        return _note_failed_node(ledger, cause, response)
    # Only one node is left in a search: if an optimisation is at fault, every node would fail.
    may_leave = not (ledger.omissions.trials or ledger.avoided_nodes)
    if may_leave and cause.node in ledger.failed_first_nodes:
        decision = _note_failed_node(ledger, cause, "Trying once more as it was.")
        if decision.leave_nodes:
            return decision
    return _try_next_guess(spec, ledger, cause)


def _try_next_guess(spec: AnyJobSpec, ledger: Ledger, cause: Outcome) -> Decision:
    if trial := ledger.omissions.next_trial(cause.ending, cause.node):
        response = f"Trying without {', '.join(trial.guesses)}, which may be the cause."
        return _retry(_omitting(ledger, trial), cause, response)
    return _count_failure(spec, _omitting(ledger, ledger.omissions.without_guesses()), cause)


def _count_failure(spec: AnyJobSpec, ledger: Ledger, cause: Outcome) -> Decision:
    ledger = ledger.but(failures=ledger.failures + 1)
    allowed = spec.recovery.max_failures
    if ledger.failures > allowed:
        advice = (
            f"Gave up after {ledger.failures} failures without progress "
            f"(recovery.maxFailures is {allowed})."
        )
        return Decision("fail", cause, advice, ledger)
    response = f"Resuming (retry {ledger.failures} of {allowed})."
    return _note_failed_node(ledger, cause, response)


def _note_failed_node(ledger: Ledger, cause: Outcome, response: str) -> Decision:
    blameless = cause.ending.echo or cause.ending.reason in (Reason.ABORTED, Reason.UNKNOWN)
    if not cause.node or blameless or cause.node in ledger.avoided_nodes:
        return _retry(ledger, cause, response)
    node = frozenset({cause.node})
    if cause.node not in ledger.failed_first_nodes:
        ledger = ledger.but(failed_first_nodes=_remember(ledger.failed_first_nodes, node))
        return _retry(ledger, cause, response)
    ledger = ledger.but(avoided_nodes=_remember(ledger.avoided_nodes, node))
    return _retry(ledger, cause, f"{response} Leaving {cause.node}, twice the first to fail.", node)
