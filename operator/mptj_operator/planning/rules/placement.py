"""Between rounds: find a pool with room, and begin a round there or give the pods back."""

from mptj_api import uris
from mptj_api.reasons import Reason
from mptj_api.recovery.causes import NODE_FAULTS
from mptj_api.recovery.policy import IF_ALL_COMPUTE_WRONGLY
from mptj_api.sizing.hardware import matching
from mptj_api.status.conditions import ConditionReason
from mptj_api.status.memory import Placement
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.gang import flavors, pins, queueing
from mptj_operator.planning.nodes import pools
from mptj_operator.planning.nodes.pools import Option
from mptj_operator.planning.pods import annotations, pending_reasons, replicas
from mptj_operator.planning.pods.pending_reasons import PlacementPods
from mptj_operator.planning.round import progress, rounds
from mptj_operator.planning.rules import scale_ups, upgrades
from mptj_operator.resources import pods, schedulers
from mptj_operator.state.actions import Why
from mptj_operator.state.job import name_prefix

_LONGEST_TIMEOUT = 10
"""The longest wait for room in one pool, in multiples of that pool's timeout."""
_LONGEST_REST = 6
"""The longest pause after giving pods back, in thirds of `timing.placement`."""
_ADMITTED_PATIENCE_SECONDS = 3600
"""How long a group that has trained waits for nodes. By default Kueue requeues it in half that."""


def place(draft: Draft) -> None:
    queueing.heed_deactivation(draft)
    replicas.clear_away(draft)
    if draft.status.phase.finished or queueing.join_default_queue(draft):
        return
    if pins.leave_outdated_group(draft):
        return
    upgrades.take_over(draft)
    spec = scale_ups.spec_to_start_with(draft)
    able = upgrades.obstacle(draft) or pools.options(spec, draft.config)
    if isinstance(able, Why):
        if _let_go(draft):
            draft.wait(able)
        return
    if pools.all_faulty(draft, able):
        _fail_for_gpus(draft)
        return
    choices = pools.promising(draft, able)
    option = _option_to_keep(draft, able, choices)
    if not (option or _let_go(draft)):
        return
    replicas.trim(draft)
    if option and draft.status.placement and draft.status.placement.deactivated is not None:
        if _want_enough_or_fail(draft, option):
            queueing.hold(draft)
            replicas.create_missing(draft, option)
        return
    if replicas.held_back(draft):
        _explain_pause(draft)
        return
    option = option or _open(draft, choices)
    if not _want_enough_or_fail(draft, option):
        return
    _gather(draft, option, choices)
    if draft.status.placement:
        replicas.create_missing(draft, option)


def _let_go(draft: Draft) -> bool:
    """Drop a placement that is of no use. Returns whether this pass may look for another."""
    if queueing.is_held(draft):
        queueing.hold(draft)  # An edit waits: a new group would not be deactivated.
        return False
    frees_a_scale_up = draft.status.placement and scale_ups.is_withheld(draft)
    draft.update(placement=None)
    if frees_a_scale_up:
        draft.go_on()
    return not frees_a_scale_up


def _want_enough_or_fail(draft: Draft, option: Option) -> bool:
    """Add the pods that the placement lacks, or fail the job if they could not work.

    Returns whether the job goes on.
    """
    if len(draft.placement.serials) >= draft.spec.workers:
        return True
    if problem := annotations.overflow(draft, option.pool, draft.spec.workers):
        draft.fail(ConditionReason.INVALID_POD, problem)
        return False
    if _refuse_ephemeral_output(draft, option):
        return False
    replicas.want_enough(draft)
    return True


def _refuse_ephemeral_output(draft: Draft, option: Option) -> bool:
    """Fail a new job whose output would be deleted with its pod. Returns whether it did."""
    path = draft.spec.output.uri
    if uris.scheme(path) or draft.status.round:
        return False
    if not pods.ends_with_pod(replicas.sample_pod(draft, option.pool), path):
        return False
    message = (
        f"output.uri, {path[:200]}, would be deleted with the pod. Use a claim (pvc://) or a "
        "bucket (s3://, gs://), or mount a lasting volume there with spec.podTemplate."
    )
    draft.fail(ConditionReason.OUTPUT_NOT_ON_VOLUME, message)
    return True


def _fail_for_gpus(draft: Draft) -> None:
    ledger = draft.status.recovery
    nodes = ", ".join(ledger.faulty_nodes[-5:])
    last = next((r for r in reversed(draft.status.rounds) if r.reason in NODE_FAULTS), None)
    # What the preflight finds before any round is only in the bans, and in Events.
    reasons = [last.reason] if last else [ban.reason for ban in ledger.bans]
    if Reason.WRONG_RESULT in reasons:
        message = (
            f"Every node of the job's pools has computed wrongly, or has a faulty GPU: {nodes}. "
            f"Have them tested, then run the job again. {last.message[:400] if last else ''} "
            + IF_ALL_COMPUTE_WRONGLY
        )
        draft.fail(Reason.WRONG_RESULT, message)
        return
    message = (
        f"Every node of the job's pools has a missing or faulty GPU: {nodes}. Check the driver and "
        f"the device plugin, then run the job again. {last.message if last else ''}"
    )
    draft.fail(Reason.GPU_FAULT, message)


def _option_to_keep(draft: Draft, able: list[Option], choices: list[Option]) -> Option | None:
    """Return the option for the placement's pool, if the placement is still of use."""
    option = replicas.option_among(draft, able)
    if not option or queueing.is_broken(draft):
        return None
    is_of_use = PlacementPods.of(draft).placed or (
        option in choices
        and not flavors.rule_out_own_nodes(draft, option.pool, draft.placement.foreign_labels)
    )
    return option if is_of_use else None


def _open(draft: Draft, choices: list[Option]) -> Option:
    """Make a placement in the next pool that this search has not tried, and return its option."""
    search = draft.status.search
    option = next((o for o in choices if o.pool.name not in search.tried), None)
    if option is None:
        option, search = choices[0], search.but(tried=[], passes=search.passes + 1)
    scheduler = schedulers.for_job(draft.spec, draft.config)
    placement = Placement(
        pool=option.pool.name,
        group=f"{name_prefix(draft.job.key.name, draft.job.uid)}-g{draft.status.next_serial}",
        gang_scheduler=scheduler.name,
        foreign_labels=flavors.foreign_labels(draft, option.pool) if scheduler.admits else {},
        pod_digest=pods.pod_digest(draft.spec, draft.status, draft.config, option.pool),
        spec_digest=pods.spec_digest(draft.spec) if scheduler.admits else None,
    )
    if draft.status.next_serial == 0:
        _warn_of_ignored_settings(draft)
    draft.update(placement=placement, search=search, pool=option.pool.name, not_before=None)
    progress.set_precision(draft, draft.status.recovery.remedies.precision or option.mode)
    return option


def _warn_of_ignored_settings(draft: Draft) -> None:
    if unknown := [name for name in draft.spec.pools if not matching(name, draft.config.pools)]:
        text = f"There is no pool named {', '.join(unknown)}; using the rest of spec.pools."
        draft.event("NoSuchPool", text, warning=True)
    if draft.spec.scheduling.queue and draft.config.gang_scheduler == "none":
        text = "spec.scheduling.queue has no effect until the chart's gangScheduler is set."
        draft.event("QueueIgnored", text, warning=True)


def _explain_pause(draft: Draft) -> None:
    status = draft.status
    assert status.not_before
    if status.search.tried and not status.placement:
        return  # The job rests after giving its pods back, and the condition still says why.
    when = f"{status.not_before:%H:%M:%S} UTC"
    note = f"Attempts keep ending without progress. The next is at {when}."
    draft.wait(Why(ConditionReason.BACK_OFF, note))


def _gather(draft: Draft, option: Option, choices: list[Option]) -> None:
    """Begin a round if enough pods are up. Otherwise fail the job, or say why it waits."""
    wanted = PlacementPods.of(draft)
    timeout = draft.spec.recovery.startup_timeout_seconds
    overdue = [
        pod
        for pod in wanted.coming
        if (since := pending_reasons.starting_since(pod)) and draft.is_due(after(since, timeout))
    ]
    warm = sum(pod.roster is not None for pod in wanted.up)
    if wanted.refusal and pending_reasons.is_invalid(wanted.refusal):
        cure = "Mend spec.podTemplate, env or resources, and run `mptj retry`."
        draft.fail(ConditionReason.INVALID_POD, f"{wanted.refusal.message[:1000]}. {cure}")
    elif len(wanted.up) >= option.least and (wanted.settled or overdue or warm >= option.least):
        rounds.begin(draft, option, wanted.up)
    elif overdue:
        if replicas.try_elsewhere(draft, option, overdue, wanted.up):
            return
        look = f"`kubectl describe pod {overdue[0].name}` lists volumes that won't mount."
        why = pending_reasons.obstacle(overdue[0]) or Why(ConditionReason.STARTUP_TIMEOUT, look)
        late = f"A worker did not start within recovery.startupTimeoutSeconds ({timeout})."
        draft.fail(why.reason, f"{late} {why.message}")
    else:
        why = pending_reasons.explain(draft, option.pool, wanted)
        draft.wait(scale_ups.noting_the_rest(draft, why))
        _time_the_wait(draft, option, choices, wanted)


def _time_the_wait(
    draft: Draft, option: Option, choices: list[Option], wanted: PlacementPods
) -> None:
    """Give the pods back if too few of them have had a node for too long."""
    placement = draft.placement
    if wanted.placed < option.least and scale_ups.tries_a_larger_gang(draft):
        scale_ups.time_the_larger_gang(draft, wanted, draft.config.timeout_of(option.pool))
        return
    wrong = pending_reasons.wrong_flavor(draft, option.pool, wanted)
    elsewhere = bool(wrong) or any(choice is not option for choice in choices)
    exempt = any(pending_reasons.waits_for_others(pod, wanted) for pod in wanted.coming)
    unplaceable = wanted.refusal or any(map(pending_reasons.lacks_room, wanted.coming))
    # A job that holds nothing and has nowhere else to go keeps its place in the scheduler's queue.
    if wanted.placed >= option.least or exempt or not (wanted.placed or elsewhere):
        draft.update_placement(short_since=None)
        return
    if not (placement.short_since or unplaceable):
        return
    since = placement.short_since or draft.now
    draft.update_placement(short_since=since)
    older, younger = _rivals(draft, option)
    # Each pass over the pools waits longer, and the oldest job's wait grows fastest. When several
    # jobs each hold too few nodes, the younger ones therefore give theirs back first.
    turns = min(1 + draft.status.search.passes / (1 + older), _LONGEST_TIMEOUT)
    if younger and not older:
        turns += 0.5  # Breaks the tie among jobs that began to wait together.
    patience = turns * draft.config.timeout_of(option.pool)
    if draft.status.size and draft.status.size.group == placement.group and not wrong:
        patience = max(patience, _ADMITTED_PATIENCE_SECONDS)
    if draft.is_due(after(since, patience + pending_reasons.time_for_victims(draft))):
        if wrong:
            flavors.remember(draft, option.pool, wrong)
        rest = min(older + 1, _LONGEST_REST) if older + younger else 0
        _give_back(draft, option, wanted, rest=rest)


def _rivals(draft: Draft, option: Option) -> tuple[int, int]:
    """Return how many older jobs, and how many younger, are waiting for this pool."""
    me = (draft.job.created, draft.job.uid)
    others = [(r.created, r.uid) for r in draft.seen.rivals if r.pool == option.pool.name]
    return sum(other < me for other in others), sum(other > me for other in others)


def _give_back(draft: Draft, option: Option, wanted: PlacementPods, *, rest: int) -> None:
    """Drop the placement, and stay away for `rest` thirds of `timing.placement`."""
    search = draft.status.search
    pause = rest * draft.config.timing.placement / 3 if wanted.placed else 0
    draft.update(
        placement=None,
        search=search.but(tried=[*search.tried, option.pool.name]),
        not_before=after(draft.now, pause) if pause else None,
    )
    draft.wake_at(after(draft.now, max(pause, 0.01)))
    if wanted.placed:
        draft.event(
            "GaveBack",
            f"Pool {option.pool.name} had room for {wanted.placed} of the {option.least} workers "
            "needed. Giving it back, to try again.",
        )
