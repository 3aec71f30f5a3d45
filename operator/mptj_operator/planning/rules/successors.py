"""During a round: start a pod in a straggler's place, and end the round once it is warm."""

from mptj_api.reasons import Reason
from mptj_api.recovery.policy import MAX_STRAGGLERS, replaces_stragglers
from mptj_api.status import Straggler
from mptj_operator.planning.draft import Draft, after
from mptj_operator.planning.gang import outsiders
from mptj_operator.planning.nodes import stragglers
from mptj_operator.planning.nodes.pace import WorkerPace, paces
from mptj_operator.planning.nodes.pools import Option
from mptj_operator.planning.pods import pending_reasons, replicas
from mptj_operator.planning.pods.pending_reasons import PlacementPods
from mptj_operator.planning.round import members, rounds
from mptj_operator.state.pod import Explanation, Pod

REST_SECONDS = 600
"""After a successor that came to nothing. It doubles with each further one."""
_MOST_DOUBLINGS = 5
_PAYBACK = 2
"""The steps that are left must save this many times the pause."""
_POD_START_SECONDS = 120
"""A guess, for the pause in which a pod is made only once the straggler has gone."""
_BY_HAND = "To replace it yourself, cordon its node and delete the pod: no step is lost."


def replace_straggler(draft: Draft) -> None:
    assert draft.status.current
    if draft.spec.workers < len(draft.status.current.members):
        return  # The round is about to end for that.
    successor = draft.wanted_pods().get(draft.status.successor or -1)
    if successor and members.early_fault(successor):
        replicas.clear_away(draft)  # So that the next stays off its node.
    before = draft.status.current.straggler
    pace = stragglers.watch(draft)
    straggler = draft.status.current.straggler
    if not (straggler and straggler.slowdown):
        if before and before.slowdown:
            _withdraw(draft, before)
            draft.drop_conditions("EvenPace")
            if not straggler:
                message = f"{before.worker} keeps up with its peers again."
                draft.event("StragglerRecovered", message)
        return
    option = replicas.current_option(draft)
    obstacle = _obstacle(draft, pace, option)
    lack = option and not obstacle and _lack_of_successor(draft, straggler, option)
    may_go_first = lack and _may_go_first(draft, straggler, pace)
    if may_go_first and pace:
        draft.retire(*replicas.spares(draft))
        _stop(draft, straggler)
    elif may_go_first and _wait_for_reports(draft):
        return
    elif why := obstacle or lack:
        _withdraw(draft, straggler)
        _tell(draft, straggler, why)
    elif option and (pace or straggler.successor is not None):
        _bring_successor(draft, straggler, option, may_stop=pace is not None)


def _obstacle(draft: Draft, pace: WorkerPace | None, option: Option | None) -> Explanation | None:
    if draft.spec.recovery.stragglers == "report":
        return Explanation("ReportOnly", f"recovery.stragglers is `report`. {_BY_HAND}")
    if not replaces_stragglers(draft.spec, draft.status.recovery):
        return Explanation(
            "TooManyReplaced",
            f"{MAX_STRAGGLERS} were replaced in a row, so the nodes may not be the cause. Compare "
            "the pods' CPUs, and the pool's kinds of node.",
        )
    if option is None:
        note = "The pods' settings have changed, so all are replaced when this round ends."
        return Explanation("PodsOutdated", note)
    if pace and (slow := _about_as_slow(draft, pace)) > (left := _replacements_left(draft)):
        note = f"It stays, since {slow} workers are slow and only {left} more may be replaced."
        return Explanation("DoesNotPay", note)
    if not _pays(draft, pace):
        return Explanation("DoesNotPay", "Too few steps are left to pay for a pause, so it stays.")
    return None


def _may_go_first(draft: Draft, straggler: Straggler, pace: WorkerPace | None) -> bool:
    """A group keeps its quota, so it can replace a pod though none is left for a successor."""
    assert draft.status.current
    if straggler.successor is None or straggler.successor != draft.status.outsider:
        return False
    pod = draft.wanted_pods()[straggler.successor]
    lacks_quota = pod is None or (pod.gated and not pod.deleting) or outsiders.is_misadmitted(draft)
    has_node = stragglers.has_spare_node(draft, draft.status.current.members)
    return lacks_quota and has_node and _pays(draft, pace, _POD_START_SECONDS)


def _wait_for_reports(draft: Draft) -> bool:
    """Whether to: an operator that has just started has none, and a poll may fail now and then."""
    assert draft.status.current
    contacts = [draft.seen.contacts.get(member.uid) for member in draft.status.current.members]
    failing = [each.failing_since for each in contacts if each and each.failing_since]
    if not failing:
        return None in contacts
    draft.wake_at(until := after(min(failing), draft.config.timing.placement))
    return not draft.has_come(until)


def _replacements_left(draft: Draft) -> int:
    return MAX_STRAGGLERS - draft.status.recovery.stragglers_replaced


def _did_not_pay(draft: Draft) -> bool:
    said = draft.condition("EvenPace")
    return said is not None and said.reason == "DoesNotPay"


def _about_as_slow(draft: Draft, pace: WorkerPace) -> int:
    """The workers that must all go before a step is much faster."""
    did_not = _did_not_pay(draft)
    slow = (each for each in paces(draft) if each.is_slow or (did_not and not each.keeps_up))
    return sum(not pace.is_far_behind(each) for each in slow)


def _pays(draft: Draft, pace: WorkerPace | None, longer_by: float = 0) -> bool:
    """An earlier no needs twice as much to overturn, or noise would do it at every step."""
    assert draft.status.current
    did_not = _did_not_pay(draft)
    if pace is None:
        return not did_not
    pause = (draft.status.current.startup_seconds or 0) + longer_by
    progress = pace.progress
    left = (progress.total_steps - progress.step) * progress.step_seconds
    return left * pace.lost_share > _PAYBACK * pause * (1 + did_not)


def _lack_of_successor(draft: Draft, straggler: Straggler, option: Option) -> Explanation | None:
    assert draft.status.current
    workers, until = draft.status.current.members, draft.status.recovery.no_successor_until
    if len(workers) < draft.spec.workers:
        return Explanation("NoSuccessor", "It stays until the job has all its workers.")
    if draft.status.outsider not in (None, straggler.successor):
        return Explanation("NoSuccessor", "It stays until the last successor has joined the group.")
    # Such a scheduler would preempt others for the successor's quota, node or no node.
    needs_node = stragglers.is_one_gang(draft) and not option.pool.autoscaled
    if needs_node and not stragglers.has_spare_node(draft, workers):
        if again := stragglers.no_room_until(draft, workers):
            draft.wake_at(again)
            note = f"The last new pod found only a slow node. It stays until {again:%H:%M} UTC."
            return Explanation("CameBack", note)
        return Explanation("NoSuccessor", "It stays until the pool has a node to spare.")
    if straggler.successor is not None and (failure := _failure(draft, straggler, option)):
        return Explanation("NoSuccessor", f"It stays for now: its successor {failure}")
    draft.wake_at(until)
    if until and not draft.has_come(until):
        return Explanation("NoSuccessor", f"The next try at a successor is at {until:%H:%M} UTC.")
    return None


def _failure(draft: Draft, straggler: Straggler, option: Option) -> str:
    """What has become of the successor, if it is not worth waiting for."""
    assert straggler.successor is not None
    assert straggler.successor_since
    wanted = draft.wanted_pods()
    pod = wanted.get(straggler.successor)
    if straggler.successor not in wanted or (pod and _is_lost(draft, pod)):
        return "failed or was taken away."
    if outsiders.is_misadmitted(draft):
        return "was admitted to another flavor. Make room in the job's own for one more worker."
    if pod and _is_warm(pod):
        return ""
    patience = draft.spec.recovery.startup_timeout_seconds
    if pod and pod.placed_at:
        deadline = after(pod.placed_at, patience)
        why = pending_reasons.obstacle(pod)
        failure = f"did not start in time. {why.message if why else ''}"
    elif pod and pod.gated and straggler.successor == draft.status.outsider:
        admission = outsiders.admission(draft)
        more = patience if admission and admission.under_way else 0
        deadline = after(straggler.successor_since, draft.config.timing.placement + more)
        said = admission.message if admission else ""
        failure = f"was not admitted. Make room in the queue for one more worker. {said[:600]}"
    else:
        # Pods that were preempted for it take their grace period to go.
        timeout = draft.config.timeout_of(option.pool) + (patience if pod and pod.nominated else 0)
        deadline = after((pod and pod.ungated_at) or straggler.successor_since, timeout)
        refusal = PlacementPods.of(draft).refusal
        said = refusal.message if refusal else (pod and pod.unschedulable) or ""
        failure = f"found no room. Make room for one more worker, on another node. {said[:600]}"
    draft.wake_at(deadline)
    return failure if draft.has_come(deadline) else ""


def _is_warm(pod: Pod) -> bool:
    return pod.up and not pod.importing


def _is_lost(draft: Draft, pod: Pod) -> bool:
    node = draft.seen.nodes.get(pod.node)
    is_stranded = node is not None and not (node.ready and not node.leaving_taint_for(pod))
    return pod.dead or pod.deleting or is_stranded


def _bring_successor(draft: Draft, straggler: Straggler, option: Option, *, may_stop: bool) -> None:
    if (serial := straggler.successor) is None:
        draft.retire(*replicas.spares(draft))
        (serial,) = replicas.want(draft, 1)
        draft.update_round(straggler=straggler.but(successor=serial, successor_since=draft.now))
        if stragglers.is_one_gang(draft):
            draft.update_placement(outsider=serial)
        draft.wake_at(after(draft.now, draft.config.timeout_of(option.pool)))
        note = "A pod is starting on another node, and takes its place once it is warm."
        _tell(draft, straggler, Explanation("Replacing", note))
    replicas.create_missing(draft, option)
    if may_stop and (pod := draft.wanted_pods()[serial]) and _is_warm(pod):
        _stop(draft, straggler)


def _withdraw(draft: Draft, straggler: Straggler) -> None:
    assert draft.status.current
    if straggler.successor is None:
        return
    if draft.status.current.straggler:
        draft.update_round(straggler=straggler.but(successor=None, successor_since=None))
    pod = draft.wanted_pods().get(straggler.successor)
    if pod and pod.node and draft.spec.workers > len(draft.status.current.members):
        return  # It is one of the further workers now.
    draft.retire(straggler.successor)
    ledger = draft.status.recovery
    count = ledger.successors_withdrawn
    until = after(draft.now, REST_SECONDS * 2 ** min(count, _MOST_DOUBLINGS))
    draft.update(recovery=ledger.but(no_successor_until=until, successors_withdrawn=count + 1))
    draft.wake_at(until)


def _finding(straggler: Straggler) -> str:
    return f"computes for {straggler.slowdown} times as long as its peers."


def _tell(draft: Draft, straggler: Straggler, response: Explanation) -> None:
    message = f"{straggler.worker} on {straggler.node} {_finding(straggler)} {response.message}"
    said = draft.condition("EvenPace")
    # The first message for a reason has the cause.
    if not (said and said.reason == response.reason):
        draft.set_condition("EvenPace", False, response.reason, message)
        draft.event("Straggler", message, warning=True)


def _stop(draft: Draft, straggler: Straggler) -> None:
    message = f"It {_finding(straggler)}"
    rounds.ask_to_stop(draft, Reason.STRAGGLER, message, straggler.worker, straggler.node)
