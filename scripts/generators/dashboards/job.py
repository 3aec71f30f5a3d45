"""The dashboard of one job."""

from typing import Any

from grafana_foundation_sdk.builders import dashboard, timeseries
from grafana_foundation_sdk.models import common as style

from scripts.generators.dashboards.board import (
    JOB_UID,
    as_json,
    board_of,
    namespace_variable,
    variable,
)
from scripts.generators.dashboards.panels import (
    SOURCE,
    Rows,
    counts,
    graph,
    label,
    logarithmic,
    number,
)
from scripts.generators.dashboards.series import of_jobs


def _job(metric: str, by: str = "", over: str = "{}") -> str:
    """A metric of the chosen job."""
    series = of_jobs(metric, 'training_job="$training_job"', over=over)
    return f"max by ({by}) ({series})"


def _layer_panels() -> list[timeseries.Panel]:
    def by_layer(metric: str) -> dict[str, str]:
        return {"{{layer}}": _job(metric, "layer")}

    peaks = (
        graph(
            "Largest activation",
            "In a block's output. One that climbs by itself often comes before a divergence.",
            by_layer("mptj_layer_activation_peak"),
        ),
        graph(
            "Largest gradient",
            "Of a block's output, without the loss scale.",
            by_layer("mptj_layer_gradient_peak"),
            "sci",
        ),
        graph(
            "Range in use",
            "Those peaks, as computed, over the compute dtype's largest number. 1 is an overflow.",
            {"{{layer}} {{tensor}}": _job("mptj_layer_range_ratio", "layer, tensor")},
            "sci",
        ),
    )
    return [
        *(logarithmic(panel, 10) for panel in peaks),
        graph(
            "Underflow by block",
            "Non-zero values in the gradient of a block's output that are below the normal range.",
            by_layer("mptj_layer_underflow_ratio"),
            "percentunit",
        ).min(0),
        graph(
            "FP8 error",
            "How far a linear layer's results are from BF16's. Rounding alone gives about 3%.",
            by_layer("mptj_layer_fp8_error_ratio"),
            "percentunit",
        ).min(0),
        counts(
            graph(
                "Layers moved to BF16",
                "By precision.fp8.adaptive, since the run began.",
                {"layers": _job("mptj_bf16_layers")},
            )
        ),
        graph(
            "Busiest expert",
            "Its tokens in a step, as a multiple of an even share. Only for mixtures of experts.",
            by_layer("mptj_layer_expert_load_ratio"),
            "none",
            width=24,
        ).min(1),
    ]


def _rows() -> Rows:
    step, planned = _job("mptj_step"), _job("mptj_planned_steps")
    step_time = _job("mptj_step_duration_seconds")
    # No name has a space in it.
    whole = f'label_replace({_job("mptj_eval_loss")}, "name", "all data", "", "")'
    return {
        "Now": [
            label("Phase", "From status.", f"{_job('mptj_job_phase', 'phase')} == 1", "{{phase}}"),
            label(
                "Activity",
                "What the lead worker is busy with.",
                _job("mptj_job_activity", "activity"),
                "{{activity}}",
            ),
            label(
                "Pool and precision",
                "Those in force, which may be a second choice or the fallback.",
                _job("mptj_job_info", "pool, precision"),
                "{{pool}} {{precision}}",
            ),
            number("Done", "Finished steps, of all.", f"{step} / {planned}", "percentunit"),
            number(
                "Time left", "At the present speed.", f"({planned} - {step}) * {step_time}", "s"
            ),
            number(
                "Checkpoint age",
                "Time since the last checkpoint was committed.",
                f"time() - {_job('mptj_last_checkpoint_timestamp_seconds')}",
                "s",
            ),
        ],
        "Learning": [
            graph(
                "Loss",
                "A gap is a pause between rounds, or a loss that is not finite.",
                {"training": _job("mptj_loss"), "evaluation": _job("mptj_eval_loss")},
                "none",
                width=12,
            ),
            graph(
                "Evaluation loss by name",
                "One that rises while the others fall is being forgotten.",
                {"{{name}}": f"{_job('mptj_named_eval_loss', 'name')} or {whole}"},
                "none",
                width=12,
            ).line_interpolation(style.LineInterpolation.STEP_AFTER),
            logarithmic(
                graph(
                    "Gradient norm", "Before clipping.", {"norm": _job("mptj_grad_norm")}, width=12
                ),
                10,
            ),
            graph(
                "Learning rate",
                "Of the last logged step.",
                {"rate": _job("mptj_learning_rate")},
                "sci",
                width=12,
            ).min(0),
        ],
        "Precision": [
            logarithmic(
                graph(
                    "Loss scale",
                    "In FP16 a sawtooth is healthy, and a staircase down is not. Otherwise 1.",
                    {"scale": _job("mptj_loss_scale")},
                    "none",
                    width=6,
                ).line_interpolation(style.LineInterpolation.STEP_AFTER),
                2,
            ),
            counts(
                graph(
                    "Skipped steps",
                    "Since the run began.",
                    {"{{reason}}": _job("mptj_skipped_steps_total", "reason")},
                    width=6,
                )
            ),
            counts(
                graph(
                    "Suspect steps",
                    "Steps that were replayed since the run began, by what was behind them.",
                    {"{{verdict}}": _job("mptj_suspect_steps_total", "verdict")},
                    width=6,
                )
            ),
            graph(
                "Gradient underflow",
                "Non-zero gradient values below the compute dtype's smallest normal number.",
                {"underflow": _job("mptj_grad_underflow_ratio")},
                "percentunit",
                width=6,
            ).min(0),
        ],
        "Worst layers": _layer_panels(),
        "Speed": [
            graph(
                "Tokens per second", "Of all ranks.", {"tokens/s": _job("mptj_tokens_per_second")}
            ).min(0),
            graph(
                "MFU",
                "Model FLOPs over the dense BF16 peak. Only on GPUs whose peak is known.",
                {"MFU": _job("mptj_mfu_ratio")},
                "percentunit",
            ).min(0),
            graph(
                "Goodput",
                "The share of the job's time that went into steps that were kept.",
                {"goodput": _job("mptj_goodput_ratio")},
                "percentunit",
            ).min(0),
        ],
        "Workers": [
            graph(
                "Step time by worker",
                "Collectives make the whole step equally long everywhere. A straggler shows in "
                "its own time in the forward passes.",
                {
                    "whole step": step_time,
                    "{{worker}} forward": _job("mptj_compute_duration_seconds", "worker"),
                },
                "s",
            ).min(0),
            graph(
                "GPU memory",
                "The peak of each worker's fullest GPU.",
                {"{{worker}}": _job("mptj_gpu_memory_peak_bytes", "worker")},
                "bytes",
            ).min(0),
            counts(
                graph(
                    "Workers",
                    "In the running round, and asked for.",
                    {"running": _job("mptj_workers"), "desired": _job("mptj_workers_desired")},
                )
            ),
        ],
        "Recovery": [
            graph(
                "Snapshot age",
                "About what a fault would cost now. Empty for a job that takes no snapshots.",
                {"age": f"time() - {_job('mptj_last_snapshot_timestamp_seconds')}"},
                "s",
                width=12,
            ).min(0),
            counts(
                graph(
                    "Steps redone",
                    "Since the job began.",
                    {"steps": _job("mptj_steps_redone_total")},
                    width=12,
                )
            ),
        ],
        "Waiting": [
            graph(
                "Storage away",
                "How long the round has waited for a volume, a bucket or the Hub.",
                {"wait": _job("mptj_storage_wait_seconds")},
                "s",
                width=12,
            ).min(0),
            graph(
                "Since the last work",
                "A pass, or some tokenizing, loading or saving. It climbs while a job is stuck.",
                {"idle": f"time() - {_job('mptj_last_work_timestamp_seconds')}"},
                "s",
                width=12,
            ).min(0),
        ],
    }


def build() -> dict[str, Any]:
    jobs = variable("training_job", "Job")
    board = board_of(JOB_UID, "mptj / Job", [namespace_variable(), jobs], _rows())
    ended = _job("mptj_rounds_total", "reason")
    before = _job("mptj_rounds_total", "reason", over="{} offset $__interval")
    rounds = (
        dashboard.AnnotationQuery()
        .name("Rounds")
        .datasource(SOURCE)
        .icon_color("orange")
        .expr(f"{ended} > {before}")
    )
    # The SDK has no builder for the fields that the Prometheus data source adds to an annotation.
    annotation = as_json(rounds) | {"titleFormat": "Round ended: {{reason}}"}
    return as_json(board) | {"annotations": {"list": [annotation]}}
