import re

from prometheus_client import CollectorRegistry

from mptj_api.metrics import METRICS, OPERATOR_METRICS, JobCollector, JobSample
from mptj_api.protocol.figures import LayerFigures, Progress, Saved, Setup, Skips
from mptj_api.protocol.up import Activity, Report, StorageWait
from mptj_api.status import JobStatus
from mptj_api.status.public import Totals
from mptj_api.usage import Usage
from mptj_operator.runtime import metrics
from scripts.generate import ROOT
from tests.monitoring.statuses import running

PROGRESS = Progress(
    step=210,
    total_steps=1000,
    loss=2.25,
    eval_loss=2.5,
    eval_losses={"web": 2.25, "code": 3},
    grad_norm=0.7,
    loss_scale=4096,
    grad_underflow_ratio=0.01,
    skips=Skips(overflow=4),
    layers=LayerFigures(
        activations={"layers.1": 512},
        gradients={"layers.0": 0.5},
        activation_limit=65_536,
        gradient_limit=16,
        underflow={"layers.1": 0.25},
        fp8_errors={"layers.1.mlp.up_proj": 0.03},
        expert_loads={"layers.1.mlp.gate": 1.5},
        bf16_layer_count=2,
    ),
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
REPORT = Report(
    round=1, activity=Activity.TRAINING, setup=SETUP, step=213, progress=PROGRESS, work_time=70
)


def scrape(status, reports=None, **more):
    """Values by metric name and the labels other than the job's."""
    registry = CollectorRegistry()
    job = JobSample("ns", "job", status, 2, 16, reports or {}, 1.0, 0.9, **more)
    registry.register(JobCollector(lambda: [job]))
    found = {}
    for sample in (sample for family in registry.collect() for sample in family.samples):
        namespace, job_namespace, job, *others = sample.labels.values()
        assert (namespace, job_namespace, job) == ("ns", "ns", "job")
        found[" ".join((sample.name, *others))] = sample.value
    return found


def test_a_training_job_has_every_metric_with_the_reports_values():
    slow = REPORT.but(
        progress=PROGRESS.but(compute_seconds=0.3), work_time=90, storage=StorageWait(seconds=12)
    )
    found = scrape(running(200).with_snapshot(Saved(step=199, time=60)), {"w0": REPORT, "w1": slow})
    assert {key.split()[0] for key in found} == set(METRICS)
    expected = {
        "mptj_step": 213,
        "mptj_eval_loss": 2.5,
        "mptj_named_eval_loss code": 3,
        "mptj_all_reduce_bytes_per_second": 4e10,
        "mptj_loss_scale": 4096,
        "mptj_last_work_timestamp_seconds": 90,
        "mptj_storage_wait_seconds": 12,
        "mptj_tokens_per_second": 500,
        "mptj_skipped_steps_total overflow": 4,
        "mptj_layer_activation_peak layers.1": 512,
        "mptj_layer_gradient_peak layers.0": 0.5,
        "mptj_layer_range_ratio layers.1 activation": 1 / 128,
        "mptj_layer_range_ratio layers.0 gradient": 1 / 32,
        "mptj_layer_underflow_ratio layers.1": 0.25,
        "mptj_layer_fp8_error_ratio layers.1.mlp.up_proj": 0.03,
        "mptj_layer_expert_load_ratio layers.1.mlp.gate": 1.5,
        "mptj_bf16_layers": 2,
        "mptj_compute_duration_seconds w1": 0.3,
        "mptj_job_phase Running": 1,
        "mptj_job_phase Pending": 0,
    }
    assert {key: found[key] for key in expected} == expected


def test_a_dense_model_has_no_series_of_experts():
    dense = REPORT.progress.but(layers=REPORT.progress.layers.but(expert_loads={}))
    found = scrape(running(200), {"w0": REPORT.but(progress=dense)})
    assert "mptj_layer_activation_peak layers.1" in found
    assert not [name for name in found if "expert" in name]


def test_the_jobs_speed_is_never_another_workers_than_the_leads():
    found = scrape(running(200), {"w0": REPORT.but(progress=None), "w1": REPORT})
    assert ("mptj_tokens_per_second" in found, found["mptj_step"]) == (False, 200)


def test_between_rounds_speed_is_dropped_and_the_rest_stays():
    found = scrape(running(200).but(totals=Totals(tokens=8000)))
    assert not {"mptj_tokens_per_second", "mptj_mfu_ratio", "mptj_grad_norm"} & set(found)
    assert (found["mptj_step"], found["mptj_tokens_total"]) == (200, 8000)


def test_the_evaluation_at_the_start_is_no_step_without_speed_and_outlasts_its_round():
    start = Progress(step=0, total_steps=9, eval_step=0, eval_loss=2.5, eval_losses={"web": 2})
    status = JobStatus().with_progress(start)
    for found in (scrape(status, {"w0": Report(progress=start)}), scrape(status)):
        assert (found["mptj_eval_loss"], found["mptj_named_eval_loss web"]) == (2.5, 2)
        assert not {"mptj_loss", "mptj_tokens_per_second", "mptj_learning_rate"} & set(found)


def test_counters_hold_while_steps_are_redone():
    status = running(300).but(totals=Totals(tokens=12_000, skips=Skips(overflow=6)))
    found = scrape(status, {"w0": REPORT})
    assert (found["mptj_tokens_total"], found["mptj_skipped_steps_total overflow"]) == (12_000, 6)


def test_a_new_job_counts_rounds_from_zero_but_waits_to_learn_the_runs_totals():
    found = scrape(JobStatus())
    assert found["mptj_rounds_total Crashed"] == 0
    assert not {"mptj_tokens_total", "mptj_skipped_steps_total overflow"} & set(found)
    assert scrape(JobStatus(totals=Totals(rounds={"Crashed": 2})))["mptj_rounds_total Crashed"] == 2


def test_cost_is_by_pool_and_the_pool_in_force_starts_at_zero():
    status = running(10).but(usage=Usage(kept_gpu_seconds={"a100": 70}))
    found = scrape(status, gpu_seconds={"a100": 90, "b200": 5})
    assert {key: value for key, value in found.items() if "gpu_seconds" in key} == {
        "mptj_gpu_seconds_total a100": 90,
        "mptj_gpu_seconds_total b200": 5,
        "mptj_gpu_seconds_total h100": 0,
        "mptj_kept_gpu_seconds_total a100": 70,
        "mptj_kept_gpu_seconds_total b200": 0,
        "mptj_kept_gpu_seconds_total h100": 0,
    }
    assert not any("gpu_seconds" in key for key in scrape(JobStatus()))


def test_each_jobs_chosen_labels_are_on_its_info_alone_and_replace_none_of_ours():
    jobs = [
        JobSample("ns", name, running(10), 2, labels={"team": team, "pool": "chosen"})
        for name, team in (("a", "speech"), ("b", ""))
    ]
    samples = (
        sample for family in JobCollector(lambda: jobs).collect() for sample in family.samples
    )
    ours = {"namespace": "ns", "job_namespace": "ns", "pool": "h100", "precision": "fp16"}
    assert [(sample.name, sample.labels) for sample in samples if "team" in sample.labels] == [
        ("mptj_job_info", ours | {"training_job": "a", "team": "speech"}),
        ("mptj_job_info", ours | {"training_job": "b", "team": ""}),
    ]


def test_the_operators_documented_metrics_are_those_it_exports():
    exported = {
        family.name + ("_total" if family.type == "counter" else "")
        for family in metrics.REGISTRY.collect()
        if family.name.startswith("mptj_operator_")
    }
    assert exported == {name for name in OPERATOR_METRICS if name.startswith("mptj_operator_")}


def test_alerts_use_only_metrics_that_exist():
    used = set(
        re.findall(r"(?<!:)\bmptj_\w+", (ROOT / "charts/mptj/files/alerts.yaml").read_text())
    )
    assert "mptj_step" in used
    assert used <= {*METRICS, *OPERATOR_METRICS}
