"""The tables and notes that `mptj plan` prints."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from mptj_api.sizing import search
from mptj_api.sizing.cost import step_traffic
from mptj_api.sizing.hardware import GIB, Gpu
from mptj_api.sizing.memory import Deployment
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec
from mptj_api.terminal import printable
from mptj_cli.plan import cases, cures
from mptj_cli.plan.checks import checks

_MEMORY = (
    *("weights", "grads", "optim.\nstate", "activ-\nations", "peak"),
    *("micro-\nbatch", "recompute", "fewest\nworkers"),
)
_LAYOUT = ("data", "context", "expert", "tiled\nMLPs", "offloaded\nblocks")
_TRAFFIC = ("GiB\nsent", "in plain\nFSDP")
_NO_FIT = "-"


class _Row(NamedTuple):
    label: str
    gpu: str
    job: Deployment
    plan: search.LayoutPlan
    fits: bool

    @classmethod
    def of(cls, label: str, job: Deployment, gpu: str = "") -> "_Row":
        return cls(label, gpu, job, search.fastest(job), search.can_fit(job))

    @property
    def choices(self) -> tuple[object, ...]:
        """What a round chooses, apart from the sizes that follow from its number of ranks."""
        deployment, choice = self.plan
        recomputed = choice.checkpointing, choice.recomputed_blocks
        long_rows = choice.tiled, choice.offloaded_blocks
        widths = deployment.context, deployment.expert
        return self.fits, widths, choice.micro_batch_size, recomputed, long_rows


def show_plan(
    spec: JobSpec, shape: Shape, pools: dict[str, Gpu], console: Console, disk_bytes: int | None
) -> bool:
    """Say whether the job fits: the GPUs of some pool, its workers' memory, and its disks."""
    jobs = cases.by_pool(spec, shape, pools)
    found = list(checks(spec, shape, jobs, disk_bytes))
    rows = [row for name, job in jobs.items() for row in _rows(name, job, pools[name])]
    console.print(_heading(spec, shape), highlight=False)
    memory = _memory_table(rows)
    console.print("", memory, "", sep="\n")
    console.print("The peak counts gathered weights and logits too. full:N recomputes N blocks.")
    if any(_NO_FIT in column.cells for column in memory.columns):
        console.print("A dash means that no value fits.")
    labels = {row.label for row in rows}
    if (least := _least_label(spec)) in labels:
        console.print(f"The row '{least}' is the plan on minWorkers.", highlight=False)
    if cases.MARKERS in labels:
        console.print("+ markers holds if the base never trained the data's special tokens.")
    fitting = [row for row in rows if row.fits]
    squeezed = any(row.plan.choice.tiled or row.plan.choice.offloaded_blocks for row in fitting)
    if squeezed or any(row.job.layout.ranks > 1 for row in fitting):
        console.print("", _layout_table(rows), "", sep="\n")
        console.print("Rows are dealt into `data` shares. `context` ranks split each row, and")
        console.print("`expert` ranks split each block's experts.")
    if any(row.job.workers > 1 for row in fitting):
        console.print("GiB sent is what each worker sends to other workers in a step.")
    has_a_pool = any(cases.fits(job) and cases.fits_host(job) for job in jobs.values())
    fits = has_a_pool and all(check.fits for check in found)
    notes = [note for name in pools if (note := _note(name, jobs.get(name)))]
    verdict = [] if fits else ["The job does not fit."]
    for line in (*(["", *notes] if notes else []), "", *(c.text for c in found), *verdict):
        console.print(printable(line), markup=False, highlight=False)
    return fits


def short_count(count: int) -> str:
    """Return a count in the unit that keeps it below 1,000, as in 235.1 B."""
    for unit, size in (("K", 1e3), ("M", 1e6), ("B", 1e9)):
        if round(count / size, 1) < 1000:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e12:,.1f} T"


def _heading(spec: JobSpec, shape: Shape) -> str:
    lora = f", with LoRA training {short_count(shape.trained)}" if shape.lora else ""
    return (
        f"{short_count(shape.parameters)} parameters in {shape.layers} blocks{lora}; "
        f"{spec.workers} x {spec.gpus_per_worker} GPUs, {spec.sharding.strategy} sharding; "
        f"{'' if spec.training.global_batch_size else 'up to '}"
        f"{spec.training.batch_size} rows of {spec.data.sequence_length} tokens a step. "
        "GiB on each GPU:"
    )


def _rows(pool: str, job: Deployment, gpu: Gpu) -> Iterator[_Row]:
    full = _Row.of(pool, job, f"{gpu.memory_gib:g}")
    yield full
    for size in cases.ends(job)[1:]:
        if (least := _Row.of(_least_label(job.spec), size)).choices != full.choices:
            yield least
    yield from (_Row.of(label, variant) for label, variant in cases.variants(job).items())


def _least_label(spec: JobSpec) -> str:
    return f"on {spec.least_workers}"


def _table(names: tuple[str, ...], figures: tuple[str, ...]) -> Table:
    table = Table(*names, box=None, padding=(0, 1, 0, 0), pad_edge=False)
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _memory_table(rows: list[_Row]) -> Table:
    table = _table(("pool", "GPU", "mode"), _MEMORY)
    for row in rows:
        table.add_row(row.label, row.gpu, row.job.mode, *_memory_cells(row), style=_style(row))
    return table


def _style(row: _Row) -> str | None:
    return "dim" if row.label == cases.FALLBACK else None


def _memory_cells(row: _Row) -> Iterator[str]:
    choice = row.plan.choice
    used, blocks = choice.footprint, choice.recomputed_blocks
    for size in (used.weights, used.gradients, used.optimizer, used.activations, used.total):
        yield f"{size / GIB:.1f}"
    yield str(choice.micro_batch_size) if row.fits else _NO_FIT
    some = f":{blocks}" if 0 < blocks < row.job.shape.layers else ""
    yield f"{choice.checkpointing}{some}" if row.fits else _NO_FIT
    yield str(search.fewest_workers(row.job) or _NO_FIT)


def _layout_table(rows: list[_Row]) -> Table:
    """Return the layouts. A column of traffic is left out if no row has a figure for it."""
    traffic = [_traffic_cells(row) for row in rows]
    figures = _LAYOUT + _TRAFFIC[: max(map(len, traffic))]
    table = _table(("pool",), figures)
    for row, sent in zip(rows, traffic, strict=True):
        layout, choice = row.plan.deployment.layout, row.plan.choice
        tiled = "yes" if choice.tiled else "no"
        cells = (layout.data, layout.context, layout.expert, tiled, choice.offloaded_blocks)
        shown = map(str, cells) if row.fits else [_NO_FIT] * len(cells)
        table.add_row(row.label, *shown, *sent, style=_style(row))
    return table


def _traffic_cells(row: _Row) -> list[str]:
    """Return a worker's bytes to other workers, and plain FSDP's if the layout is another."""
    if not row.fits or row.job.workers == 1:
        return []
    plans = [row.plan]
    if not row.plan.deployment.layout.widths.is_plain:
        plain = replace(row.job, context=1, expert=1)
        plans.append(search.LayoutPlan(plain, plain.choose()))
    return [f"{step_traffic(*plan).of_worker / GIB:,.1f}" for plan in plans]


def _note(pool: str, job: Deployment | None) -> str | None:
    if job is None:
        return f"{pool}: no FP8, so the job is not placed there. Set precision.fallback."
    if advice := cures.advice(job):
        return f"{pool}: {advice}"
    with_markers = cases.variants(job).get(cases.MARKERS)
    if with_markers and (advice := cures.advice(with_markers)):
        return f"{pool} + markers: {advice}"
    return None
