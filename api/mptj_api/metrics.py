"""A job's Prometheus metrics, the same from the operator and from `mptj run`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mptj_api.protocol.figures import LayerFigures
from mptj_api.protocol.up import Report
from mptj_api.reasons import Reason
from mptj_api.status import JobProgress, JobStatus, Phase

JOB_LABELS = ("namespace", "job_namespace", "training_job")
"""`job_namespace` repeats `namespace`, which some scrapers replace with the operator's own."""


@dataclass(frozen=True)
class Definition:
    help: str
    labels: tuple[str, ...] = ()


METRICS: dict[str, Definition] = {
    "mptj_job_info": Definition(
        "Always 1. Also has the labels in the chart's `monitoring.jobLabels`.",
        ("pool", "precision"),
    ),
    "mptj_job_phase": Definition("1 for the job's phase, and 0 for the others.", ("phase",)),
    "mptj_job_activity": Definition("1 for what the lead worker is doing.", ("activity",)),
    "mptj_workers": Definition("Workers in the current round."),
    "mptj_workers_desired": Definition("Workers that the spec asks for."),
    "mptj_gpus": Definition("GPUs in the current round.", ("pool",)),
    "mptj_gpu_seconds_total": Definition(
        "GPU time held by the job's pods, training or not.", ("pool",)
    ),
    "mptj_kept_gpu_seconds_total": Definition("GPU time spent on steps that were kept.", ("pool",)),
    "mptj_round": Definition("The number of the latest round."),
    "mptj_rounds_total": Definition("Rounds that ended, by cause.", ("reason",)),
    "mptj_goodput_ratio": Definition("The share of the job's time spent on steps that were kept."),
    "mptj_step": Definition("The last finished step."),
    "mptj_planned_steps": Definition("Steps in the whole run."),
    "mptj_step_duration_seconds": Definition("Mean time of a step since the previous logged step."),
    "mptj_tokens_per_second": Definition("Throughput of all ranks together."),
    "mptj_tokens_total": Definition("Tokens trained on. Redone steps count once."),
    "mptj_mfu_ratio": Definition("Model FLOPs utilization (MFU). Absent on unknown devices."),
    "mptj_all_reduce_bytes_per_second": Definition(
        "Bus bandwidth between workers when the round began. Absent with one worker."
    ),
    "mptj_loss": Definition("Training loss of the last logged step."),
    "mptj_eval_loss": Definition("The latest evaluation loss."),
    "mptj_named_eval_loss": Definition(
        "The latest evaluation loss by source name, for the first 32 names.", ("name",)
    ),
    "mptj_grad_norm": Definition("Gradient norm before clipping."),
    "mptj_learning_rate": Definition("Learning rate of the last logged step."),
    "mptj_loss_scale": Definition("The loss scale, or 1 if there is no scaling."),
    "mptj_skipped_steps_total": Definition(
        "Steps skipped for non-finite values, or as spikes.", ("reason",)
    ),
    "mptj_suspect_steps_total": Definition("Steps that were replayed, by cause.", ("verdict",)),
    "mptj_grad_underflow_ratio": Definition(
        "Share of sampled gradient values below the compute dtype's smallest normal number."
    ),
    "mptj_layer_activation_peak": Definition(
        "The largest magnitude in a block's output, for the 3 highest blocks.", ("layer",)
    ),
    "mptj_layer_gradient_peak": Definition(
        "The largest magnitude in a block's unscaled output gradient, for the 3 highest blocks.",
        ("layer",),
    ),
    "mptj_layer_range_ratio": Definition(
        "A block's `activation` peak or scaled `gradient` peak, as a share of the compute dtype's "
        "largest number. 1 after an overflow.",
        ("layer", "tensor"),
    ),
    "mptj_layer_underflow_ratio": Definition(
        "Share of non-zero output gradient values that underflow, for the 3 worst blocks.",
        ("layer",),
    ),
    "mptj_layer_fp8_error_ratio": Definition(
        "A linear layer's error in FP8, relative to BF16, for the 3 worst layers.",
        ("layer",),
    ),
    "mptj_layer_expert_load_ratio": Definition(
        "Tokens of a router's busiest expert, as a multiple of an even share, for the 3 worst "
        "routers. Absent for dense models.",
        ("layer",),
    ),
    "mptj_bf16_layers": Definition(
        "Layers that `precision.fp8.adaptive` has moved to BF16. Absent in other modes."
    ),
    "mptj_compute_duration_seconds": Definition(
        "A worker's own time in a step's forward passes, without waiting for peers.", ("worker",)
    ),
    "mptj_gpu_memory_peak_bytes": Definition("Peak memory of a worker's fullest GPU.", ("worker",)),
    "mptj_last_checkpoint_timestamp_seconds": Definition("When the last checkpoint was committed."),
    "mptj_last_snapshot_timestamp_seconds": Definition("When the last snapshot was committed."),
    "mptj_steps_redone_total": Definition("Steps that a later round had to redo."),
    "mptj_last_work_timestamp_seconds": Definition(
        "When a worker last did any work, such as training or tokenizing."
    ),
    "mptj_storage_wait_seconds": Definition("How long storage has been unavailable, or 0."),
    "mptj_last_report_timestamp_seconds": Definition("When a worker last answered a poll."),
}

OPERATOR_METRICS: dict[str, Definition] = {
    "mptj_operator_leader": Definition("1 on the leader, and 0 on a standby."),
    "mptj_operator_reconcile_duration_seconds": Definition("A histogram of reconcile times."),
    "mptj_operator_reconcile_errors_total": Definition(
        "Reconciles that failed, wholly or in part."
    ),
    "mptj_operator_queue_depth": Definition("Jobs waiting to be reconciled."),
    "mptj_operator_report_polls_total": Definition("Polls of workers' reports.", ("result",)),
    "mptj_node_faults_total": Definition(
        "Faults for which GPU jobs left a node.", ("node", "reason")
    ),
    "mptj_bad_node_until_timestamp_seconds": Definition(
        "When a node's recent fault expires. `treatment` is `avoided` or `barred`.",
        ("node", "reason", "treatment"),
    ),
}


@dataclass(frozen=True)
class JobSample:
    """All that is known of one job at the moment of a scrape."""

    namespace: str
    name: str
    status: JobStatus
    desired_workers: int
    gpus: int = 0
    reports: Mapping[str, Report] = field(default_factory=dict)
    """Fresh reports of the running round, by worker, the lead's first. Empty between rounds, which
    drops the gauges that would go stale."""
    last_report_time: float | None = None
    goodput: float | None = None
    gpu_seconds: Mapping[str, float] | None = field(default_factory=dict)
    """By pool, up to now. None where cost is not counted."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """For `mptj_job_info`, by their names in Prometheus. The same names in all samples."""


_Point = tuple[str, float | None, tuple[str, ...]]


def _from_status(job: JobSample) -> Iterator[_Point]:
    status = job.status
    pool = status.pool or ""
    yield "mptj_job_info", 1, (pool, status.precision or "")
    for phase in Phase:
        yield "mptj_job_phase", phase is status.phase, (phase.value,)
    yield "mptj_workers", status.workers, ()
    yield "mptj_workers_desired", job.desired_workers, ()
    yield "mptj_gpus", job.gpus, (pool,)
    yield "mptj_round", status.round, ()
    yield "mptj_goodput_ratio", job.goodput, ()
    yield "mptj_last_report_timestamp_seconds", job.last_report_time, ()
    # Every reason is there from the start: Prometheus sees no increase in a series' first value.
    for reason, count in (dict.fromkeys(map(str, Reason), 0) | status.totals.rounds).items():
        yield "mptj_rounds_total", count, (reason,)
    if status.last_checkpoint:
        yield "mptj_last_checkpoint_timestamp_seconds", status.last_checkpoint.time.timestamp(), ()
    yield "mptj_steps_redone_total", status.totals.steps_redone, ()
    snapshots = [report.snapshot for report in job.reports.values() if report.snapshot]
    snapshots += [status.last_snapshot.saved] if status.last_snapshot else []
    yield "mptj_last_snapshot_timestamp_seconds", max((s.time for s in snapshots), default=None), ()


def _from_usage(job: JobSample) -> Iterator[_Point]:
    held, kept = job.gpu_seconds, job.status.usage.kept_gpu_seconds
    if held is None:
        return
    # The pool in force is there before it has cost anything, so that its start counts as growth.
    for pool in filter(None, dict.fromkeys((job.status.pool, *held, *kept))):
        yield "mptj_gpu_seconds_total", held.get(pool, 0), (pool,)
        yield "mptj_kept_gpu_seconds_total", kept.get(pool, 0), (pool,)


def _from_training(job: JobSample) -> Iterator[_Point]:
    lead = next(iter(job.reports.values()), None)
    now = lead.progress if lead else None
    totals = job.status.totals.with_progress(now) if now else job.status.totals
    # A new job may resume an old run. Zeros before its first report would make that look a surge.
    if now or totals.tokens:
        yield "mptj_tokens_total", totals.tokens, ()
        for reason, count in totals.skips:
            yield "mptj_skipped_steps_total", count, (reason,)
        for verdict, count in totals.verdicts:
            yield "mptj_suspect_steps_total", count, (verdict,)
    if lasting := JobProgress.of(now) if now else job.status.progress:
        yield "mptj_step", (now and lead and lead.step) or lasting.step, ()
        yield "mptj_planned_steps", lasting.total_steps or None, ()
        yield "mptj_loss", (now or lasting).loss, ()
        yield "mptj_eval_loss", (now or lasting).eval_loss, ()
        for name, loss in (lasting.eval_losses or {}).items():
            yield "mptj_named_eval_loss", loss, (name,)
        yield "mptj_loss_scale", lasting.loss_scale, ()
    if now and now.of_script:
        yield "mptj_tokens_per_second", now.tokens_per_second or None, ()
        yield "mptj_step_duration_seconds", now.step_seconds or None, ()
    elif now and now.step:  # Step 0 is an evaluation alone.
        yield "mptj_tokens_per_second", now.tokens_per_second, ()
        yield "mptj_step_duration_seconds", now.step_seconds, ()
        yield "mptj_mfu_ratio", now.mfu, ()
        yield "mptj_grad_norm", now.grad_norm, ()
        yield "mptj_learning_rate", now.learning_rate, ()
        yield "mptj_grad_underflow_ratio", now.grad_underflow_ratio, ()
        if now.layers:
            yield from _from_layers(now.layers)


def _from_layers(layers: LayerFigures) -> Iterator[_Point]:
    for tensor, peaks, limit in (
        ("activation", layers.activations, layers.activation_limit),
        ("gradient", layers.gradients, layers.gradient_limit),
    ):
        for layer, peak in peaks.items():
            yield f"mptj_layer_{tensor}_peak", peak, (layer,)
            yield "mptj_layer_range_ratio", peak / limit, (layer, tensor)
    for layer, share in layers.underflow.items():
        yield "mptj_layer_underflow_ratio", share, (layer,)
    for layer, error in layers.fp8_errors.items():
        yield "mptj_layer_fp8_error_ratio", error, (layer,)
    for layer, load in layers.expert_loads.items():
        yield "mptj_layer_expert_load_ratio", load, (layer,)
    if layers.fp8_errors or layers.bf16_layer_count:
        yield "mptj_bf16_layers", layers.bf16_layer_count, ()


def _from_workers(job: JobSample) -> Iterator[_Point]:
    if reports := job.reports.values():
        waits = (report.storage.seconds for report in reports if report.storage)
        yield "mptj_storage_wait_seconds", max(waits, default=0), ()
        times = (report.work_time for report in reports if report.work_time)
        yield "mptj_last_work_timestamp_seconds", max(times, default=None), ()
    for index, (worker, report) in enumerate(job.reports.items()):
        if index == 0:
            yield "mptj_job_activity", 1, (report.activity.value,)
            if report.setup:
                bandwidth = report.setup.all_reduce_bytes_per_second
                yield "mptj_all_reduce_bytes_per_second", bandwidth, ()
        if report.progress:
            yield "mptj_compute_duration_seconds", report.progress.compute_seconds, (worker,)
            yield "mptj_gpu_memory_peak_bytes", report.progress.gpu_memory_peak_bytes, (worker,)


class JobCollector(Collector):
    """Builds every series afresh on each scrape, so a deleted job leaves none behind."""

    def __init__(self, sample: Callable[[], Iterable[JobSample]]) -> None:
        self._sample = sample

    def collect(self) -> Iterable[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                name, definition.help, labels=[*JOB_LABELS, *definition.labels]
            )
            for name, definition in METRICS.items()
        }
        for job in self._sample():
            own = job.namespace, job.namespace, job.name
            for source in (_from_status, _from_usage, _from_training, _from_workers):
                for name, value, labels in source(job):
                    if value is not None:
                        families[name].add_metric([*own, *labels], float(value))
            info = families["mptj_job_info"].samples[-1].labels
            info.update({**job.labels, **info})  # A chosen label never replaces one of ours.
        return families.values()
