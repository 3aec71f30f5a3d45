"""When to write a roster again that its agent has not acted on.

The kubelet can miss a change to a pod that comes while it refreshes the pod's volumes, and then
shows it only at its next periodic sync, 60 to 90 s later. Any further change makes it look at once.
"""

from datetime import datetime, timedelta

from mptj_operator.planning.draft import Draft
from mptj_operator.state.pod import Pod

_SHORTEST = timedelta(seconds=3)
_LONGEST = timedelta(seconds=15)


def is_due(draft: Draft, pod: Pod, awaited_since: datetime) -> bool:
    """Whether to write the pod's roster again. The waits double, as the agent may only be slow."""
    if (written := pod.roster_time) is None:
        return False
    if written > draft.now:  # Another leader's clock was ahead of ours.
        return True
    return draft.is_due(written + min(max(written - awaited_since, _SHORTEST), _LONGEST))
