"""Running a failed job again in place, when its annotation asks for that."""

from mptj_api.protocol.down import Remedies
from mptj_api.recovery.ledger import Ledger
from mptj_api.status import Phase
from mptj_api.status.conditions import ConditionType
from mptj_api.status.memory import Search
from mptj_operator.planning.draft import Draft


def heed(draft: Draft) -> None:
    """Run a failed job again if its annotation has a new value. Each value counts once."""
    status, asked = draft.status, draft.job.retry
    if asked is None or asked == status.last_retry:
        return
    draft.update(last_retry=asked)
    if status.phase is not Phase.FAILED:
        return
    clocks, old = status.clocks, status.recovery
    idle = draft.now - (clocks.suspended_since or status.completion_time or draft.now)
    draft.update(
        phase=Phase.RECOVERING if status.round else Phase.PENDING,
        completion_time=None,
        # What was wrong may have been mended. The run's precision is part of the run.
        recovery=Ledger(
            best_checkpoint_step=old.best_checkpoint_step,
            remedies=Remedies(precision=old.remedies.precision),
        ),
        search=Search(),
        size=None,
        queue=None,
        totals=status.totals.but(retries=status.totals.retries + 1),
        clocks=clocks.but(
            active_since=draft.now,
            suspended_since=None,
            training_since=clocks.training_since and clocks.training_since + idle,
        ),
    )
    failure = draft.condition(ConditionType.FAILED)
    draft.drop_conditions(ConditionType.FAILED)
    draft.event("Retried", f"Running the job again. It had failed: {failure and failure.message}")
