import re

from prometheus_client import CollectorRegistry

from mptj_api.metrics import METRICS, OPERATOR_METRICS, JobCollector, JobSample
from mptj_api.protocol import Activity, Progress, Report, Setup, Skips
from mptj_api.status import JobStatus, Totals
from mptj_operator.runtime import metrics
from scripts.generate import ROOT
from tests.monitoring.statuses import running

PROGRESS = Progress(
    step=210,
    total_steps=1000,
    loss=2.25,
    eval_loss=2.5,
    grad_norm=0.7,
    loss_scale=4096,
    grad_underflow_ratio=0.01,
    skips=Skips(overflow=4),
    tokens=9000,
    tokens_per_second=500,
    mfu=0.4,
    compute_seconds=0.1,
    gpu_memory_peak_bytes=2**30,
)
SETUP = Setup(
    precision="bf16",
    micro_batch_size=1,
    activation_checkpointing="none",
    resumed_from_step=0,
    total_steps=1000,
    all_reduce_bytes_per_second=4e10,
)
REPORT = Report(round=1, activity=Activity.TRAINING, setup=SETUP, step=213, progress=PROGRESS)


def scrape(status, reports=None):
    """Values by metric name and the labels other than the job's."""
    registry = CollectorRegistry()
    registry.register(
        JobCollector(lambda: [JobSample("ns", "job", status, 2, 16, reports or {}, 1.0, 0.9)])
    )
    found = {}
    for sample in (sample for family in registry.collect() for sample in family.samples):
        namespace, job, *others = sample.labels.values()
        assert (namespace, job) == ("ns", "job")
        found[" ".join((sample.name, *others))] = sample.value
    return found


def test_a_training_job_has_every_metric_with_the_reports_values():
    slow = REPORT.but(progress=PROGRESS.but(compute_seconds=0.3))
    found = scrape(running(200), {"w0": REPORT, "w1": slow})
    assert {key.split()[0] for key in found} == set(METRICS)
    expected = {
        "mptj_step": 213,
        "mptj_all_reduce_bytes_per_second": 4e10,
        "mptj_loss_scale": 4096,
        "mptj_tokens_per_second": 500,
        "mptj_skipped_steps_total overflow": 4,
        "mptj_compute_duration_seconds w1": 0.3,
        "mptj_job_phase Running": 1,
        "mptj_job_phase Pending": 0,
    }
    assert {key: found[key] for key in expected} == expected


def test_the_jobs_speed_is_never_another_workers_than_the_leads():
    found = scrape(running(200), {"w0": REPORT.but(progress=None), "w1": REPORT})
    assert ("mptj_tokens_per_second" in found, found["mptj_step"]) == (False, 200)


def test_between_rounds_speed_is_dropped_and_the_rest_stays():
    found = scrape(running(200).but(totals=Totals(tokens=8000)))
    assert not {"mptj_tokens_per_second", "mptj_mfu_ratio", "mptj_grad_norm"} & set(found)
    assert (found["mptj_step"], found["mptj_tokens_total"]) == (200, 8000)


def test_counters_hold_while_steps_are_redone():
    status = running(300).but(totals=Totals(tokens=12_000, skips=Skips(overflow=6)))
    found = scrape(status, {"w0": REPORT})
    assert (found["mptj_tokens_total"], found["mptj_skipped_steps_total overflow"]) == (12_000, 6)


def test_a_new_job_counts_rounds_from_zero_but_waits_to_learn_the_runs_totals():
    found = scrape(JobStatus())
    assert found["mptj_rounds_total Crashed"] == 0
    assert not {"mptj_tokens_total", "mptj_skipped_steps_total overflow"} & set(found)
    assert scrape(JobStatus(totals=Totals(rounds={"Crashed": 2})))["mptj_rounds_total Crashed"] == 2


def test_the_operators_documented_metrics_are_those_it_exports():
    exported = {
        family.name + ("_total" if family.type == "counter" else "")
        for family in metrics.REGISTRY.collect()
        if family.name.startswith("mptj_operator_")
    }
    assert exported == set(OPERATOR_METRICS)


def test_alerts_use_only_metrics_that_exist():
    used = set(
        re.findall(r"(?<!:)\bmptj_\w+", (ROOT / "charts/mptj/files/alerts.yaml").read_text())
    )
    assert "mptj_step" in used
    assert used <= {*METRICS, *OPERATOR_METRICS}
