"""GPU-hours by team over the dashboard's time range.

`increase` won't do: it extrapolates, loses what grew while the leader changed, and takes a job's
team to be fixed. So each step's growth is given to the team of that step, and the steps are added.

A step is a minute, or about a thousandth of the range if that is longer. The range's ends and a
change of team move by up to a step, and a gap in the scrapes counts where it ends. A job that is
created again within an hour is detected when its counter halves, so the earlier job may lose its
last step, or be missed if it cost less than two steps of the new job.
"""

from grafana_foundation_sdk.builders import table

from scripts.generators.dashboards.panels import listing
from scripts.generators.dashboards.series import of_jobs

_JOB = "namespace, training_job"
_LONGEST_GAP = "1h"


def _growth(counter: str) -> str:
    """In one step, of each job in each pool."""

    def last(window: str) -> str:
        series = of_jobs(counter, over=f"last_over_time({{}}{window})")
        return f"max by ({_JOB}, pool) ({series})"

    now = last("[$__interval]")
    before = last("[$__interval] offset $__interval")
    before += f" or {last(f'[{_LONGEST_GAP}] offset $__interval')}"
    least = of_jobs(counter, over="min_over_time({}[$__interval])")
    first = f"min by ({_JOB}, pool) ({least})"
    # A deep fall is a new job under the old name. A slight one is two leaders' clocks.
    return f"({now} < ({before}) / 2 or {now} - ({before} or {first}))"


def _team() -> str:
    """1 for each job, with one team even in the step in which its label changes."""

    def info(where: str) -> str:
        series = of_jobs("mptj_job_info", where, over="last_over_time({}[$__interval])")
        return f"max by ({_JOB}, team) ({series})"

    named, unnamed = info('team!=""'), info('team=""')
    return f'topk by ({_JOB}) (1, {named} or label_join({unnamed}, "team", "", "namespace"))'


def _hours(counter: str) -> str:
    step = f"sum by (team) ({_growth(counter)} * on ({_JOB}) group_left (team) {_team()})"
    return f"sum_over_time(({step})[$__range:$__interval]) / 3600"


def by_team() -> table.Panel:
    held, kept = _hours("mptj_gpu_seconds_total"), _hours("mptj_kept_gpu_seconds_total")
    columns = {"Held": held, "Kept": kept, "Wasted": f"clamp_min({held} - {kept}, 0)"}
    panel = listing(
        "GPU-hours by team",
        "Over the time range. Wasted is held, less spent on steps that were kept. A job with no "
        "team counts under its namespace.",
        {"team": "Team"},
        {heading: (expr, "none") for heading, expr in columns.items()},
    )
    return panel.decimals(1).interval("1m").max_data_points(1000)
