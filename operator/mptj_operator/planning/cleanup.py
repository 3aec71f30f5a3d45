"""Freeing what a job no longer needs."""

from mptj_operator.planning.draft import Draft, after
from mptj_operator.resources import schedulers
from mptj_operator.state.actions import (
    Action,
    DeleteGroup,
    DeleteJob,
    DeletePod,
    PatchPod,
    WriteRoster,
)
from mptj_operator.state.pod import Pod


def retired_pods(draft: Draft) -> list[Action]:
    """Delete the pods that the job once wanted and wants no more."""
    wanted = draft.wanted_pods()
    leaving = [
        pod
        for pod in draft.seen.pods.values()
        if not pod.gone and pod.serial not in wanted and pod.serial < draft.status.next_serial
    ]
    groups = schedulers.abandoned_groups(leaving, draft.status.placement)
    before, now = draft.job.status.placement, draft.status.placement
    if before and before.gang_scheduler and not (now and now.group == before.group):
        groups.append(DeleteGroup(before.gang_scheduler, before.group))
    return [*dict.fromkeys(groups), *(DeletePod(pod) for pod in leaving if not pod.deleting)]


def after_finish(draft: Draft) -> list[Action]:
    """Free every GPU but keep the logs, and delete the job when its time to live is over."""
    finished = draft.status.completion_time or draft.now
    ttl = draft.spec.ttl_seconds_after_finished
    expiry = None if ttl is None else after(finished, ttl)
    draft.wake_at(expiry)
    if draft.has_come(expiry):
        return [DeleteJob()]
    pods = [pod for pod in draft.seen.pods.values() if not pod.gone]
    holding = [pod for pod in pods if not (pod.finished or pod.deleting)]
    exit_by = after(finished, draft.config.timing.exit) if holding else None
    draft.wake_at(exit_by)
    releases = [DeletePod(pod) if draft.has_come(exit_by) else _release(pod) for pod in holding]
    deleted = {release.pod.uid for release in releases if isinstance(release, DeletePod)}
    leaving = [pod for pod in pods if pod.deleting or pod.uid in deleted]
    kept = [pod for pod in pods if pod.finished and not pod.deleting]
    return [
        *schedulers.abandoned_groups(leaving, None),
        *filter(None, releases),
        *schedulers.close_group(kept),
    ]


def _release(pod: Pod) -> Action | None:
    if pod.exit:
        # A sidecar may keep the pod, and so its GPUs, for ever. A deadline ends it and keeps logs.
        return PatchPod(pod, {"spec": {"activeDeadlineSeconds": 1}}) if pod.lingering else None
    if pod.roster is None:
        return DeletePod(pod)
    return None if pod.roster.exit else WriteRoster(pod, pod.roster.but(exit=True))
