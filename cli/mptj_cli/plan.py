"""`mptj plan`: what fits on which GPU, without a GPU and without any weights."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import yaml
from pydantic import Field, ValidationError
from rich.console import Console
from rich.table import Table

from mptj_api import names
from mptj_api.errors import BadInputError
from mptj_api.sizing import search
from mptj_api.sizing.hardware import CATALOGUE, GIB, Gpu, NamedPool, matching
from mptj_api.sizing.memory import USABLE_SHARE, Deployment
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec
from mptj_api.spec.presets import BYTE_TOKENIZER, PRESETS, preset_config
from mptj_api.terminal import printable
from mptj_api.wire import Record
from mptj_cli.plan_checks import checks


class Values(Record):
    gpus: list[Gpu] = Field(default_factory=list)
    pools: list[NamedPool] | None = None
    extra_pools: list[NamedPool] = Field(default_factory=list)


def _pools_named_after(gpus: Iterable[str]) -> list[NamedPool]:
    return [NamedPool(name=name, family=name.partition("-")[0], gpu=name) for name in gpus]


SHIPPED_POOLS = _pools_named_after(
    ("h100", "h100-nvl", "h100-pcie", "a100-80gb", "a100-40gb", "h200", "b200")
)
"""The chart's default GPU pools."""


def pools_of(values: Values) -> list[NamedPool]:
    pools = {pool.name: pool for pool in (SHIPPED_POOLS if values.pools is None else values.pools)}
    for extra in values.extra_pools:
        pools[extra.name] = NamedPool.model_validate(
            pools.get(extra.name, extra).to_dict() | extra.to_dict()
        )
    return list(pools.values())


def read_values(path: Path | None) -> Values:
    if path is None:
        return Values()
    try:
        return Values.model_validate(yaml.safe_load(path.read_bytes()) or {})
    except (OSError, yaml.YAMLError, ValidationError) as error:
        raise BadInputError(f"{path} can't be read as the chart's values: {error}") from error


def gpus_by_pool(spec: JobSpec, values: Values, asked: list[str]) -> dict[str, Gpu]:
    """The pools that the job names, in its order; every GPU pool if it names none."""
    gpus = CATALOGUE | {gpu.name: gpu for gpu in values.gpus}
    own = [pool for pool in pools_of(values) if pool.gpu]
    if unknown := [pool for pool in own if pool.gpu not in gpus]:
        raise BadInputError(f"Pool {unknown[0].name} has the GPU {unknown[0].gpu}: add it to gpus.")
    wanted = asked or [name for name in spec.pools if name != names.CPU_POOL]
    wanted = wanted or [pool.name for pool in own]
    chosen: dict[str, Gpu] = {}
    for name in wanted:
        found = matching(name, own) or matching(name, _pools_named_after(gpus))
        if not found:
            raise BadInputError(
                f"No pool or GPU is called {name}. The catalogue has {', '.join(gpus)}; for your "
                "own, pass the chart's values with --values."
            )
        chosen |= {pool.name: gpus[pool.gpu] for pool in found if pool.gpu}
    return chosen


def is_plain_preset(spec: JobSpec) -> bool:
    model = spec.model
    sizes = all(
        name in PRESETS["tiny"] and isinstance(value, int) and value > 0
        for name, value in model.config.items()
    )
    bytes_alone = model.tokenizer in (None, BYTE_TOKENIZER) and not model.add_tokens
    names_layers = bool(spec.precision.fp8_settings.exclude)
    return model.preset is not None and sizes and bytes_alone and not names_layers


def model_shape(spec: JobSpec) -> Shape:
    """A plain preset needs no torch. Otherwise transformers builds the model, with no weights."""
    if spec.model.preset and is_plain_preset(spec):
        return Shape.of(preset_config(spec.model.preset, spec.model.config))
    from mptj_trainer.model.shape import job_shape
    from mptj_trainer.output.identity import new_origin

    with tempfile.TemporaryDirectory() as scratch:
        origin = new_origin(spec, Path(scratch))
        return job_shape(origin.empty_model(origin.tokenizer()), spec)


def with_rows_for_model(spec: JobSpec, console: Console) -> JobSpec:
    """Refuse a model that is not causal. If it can't keep chats apart, plan a row for each."""
    if spec.model.preset:
        return spec
    from mptj_trainer.output.identity import new_origin
    from mptj_trainer.self_check.architecture import ONE_CHAT_A_ROW_NOTE, check_architecture

    with tempfile.TemporaryDirectory() as scratch:
        origin = new_origin(spec, Path(scratch))
        chats_mix = check_architecture(origin, origin.tokenizer()) is False
    if not (chats_mix and _may_pack_chats(spec)):
        return spec
    console.print(f"{ONE_CHAT_A_ROW_NOTE} Documents alone are still packed.", highlight=False)
    return spec.but(data=spec.data.but(packing=False))


def _may_pack_chats(spec: JobSpec) -> bool:
    """Only the data can tell for sure."""
    return spec.data.packing and spec.data.format in ("auto", "chat")


def _with_markers(shape: Shape) -> Shape | None:
    """Return the shape if LoRA trains markers' rows too, which only the base's weights can tell."""
    if shape.lora is None or shape.lora.trains_embeddings:
        return None
    return replace(shape, lora=replace(shape.lora, trains_markers=True))


_FIGURES = (
    *("weights", "grads", "optim.\nstate", "activ-\nations", "peak"),
    *("micro-\nbatch", "recompute", "fewest\nworkers"),
)


_NO_FIT = "-"


def short_count(count: int) -> str:
    """Return a count in the unit that keeps it below 1,000, as in 235.1 B."""
    for unit, size in (("K", 1e3), ("M", 1e6), ("B", 1e9)):
        if round(count / size, 1) < 1000:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e12:,.1f} T"


def _cells(deployment: Deployment) -> Iterator[str]:
    choice = deployment.choose()
    used, blocks = choice.footprint, choice.recomputed_blocks
    yield deployment.mode
    for size in (used.weights, used.gradients, used.optimizer, used.activations, used.total):
        yield f"{size / GIB:.1f}"
    yield str(choice.micro_batch_size) if choice.fits else _NO_FIT
    some = f":{blocks}" if 0 < blocks < deployment.shape.layers else ""
    yield f"{choice.checkpointing}{some}" if choice.fits else _NO_FIT
    yield str(search.fewest_workers(deployment) or _NO_FIT)


def _advice(deployment: Deployment) -> str | None:
    """What to do if the job does not fit a GPU, at its full size or at its least."""
    spec, choice = deployment.spec, deployment.choose()
    if shortfall := search.refusal(deployment):
        return shortfall
    fewest = search.fewest_workers(deployment)
    if choice.fits:
        if fewest is None or fewest <= spec.least_workers:
            return None
        return f"It does not fit on {spec.least_workers} workers. Raise minWorkers to {fewest}."
    cures = {
        f"use {fewest} workers": fewest is not None and fewest > spec.workers,
        "lower training.microBatchSize": choice.micro_batch_size > 1,
        "set sharding.activationCheckpointing to auto": (
            spec.sharding.activation_checkpointing in ("none", "selective")
        ),
        "set sharding.strategy to full": spec.sharding.strategy != "full",
        "shorten data.sequenceLength": True,
    }
    room = USABLE_SHARE * deployment.memory - choice.footprint.headroom
    return (
        f"The peak is above the {room / GIB:.1f} GiB that this job can count on. "
        f"To fit, {', or '.join(cure for cure, helps in cures.items() if helps)}."
    )


def show_plan(
    spec: JobSpec, shape: Shape, pools: dict[str, Gpu], console: Console, disk_bytes: int | None
) -> bool:
    """Say whether the job fits: the GPUs of some pool, its workers' memory, and its disks."""
    found = list(checks(spec, shape, disk_bytes))
    lora = f", with LoRA training {short_count(shape.trained)}" if shape.lora else ""
    console.print(
        f"{short_count(shape.parameters)} parameters in {shape.layers} blocks{lora}; "
        f"{spec.workers} x "
        f"{spec.gpus_per_worker} GPUs, {spec.sharding.strategy} sharding; "
        f"{'' if spec.training.global_batch_size else 'up to '}"
        f"{spec.training.batch_size} rows of {spec.data.sequence_length} tokens a step. "
        "GiB on each GPU:",
        highlight=False,
    )
    table = Table("pool", "GPU", "mode", box=None, padding=(0, 1, 0, 0))
    for heading in _FIGURES:
        table.add_column(heading, justify="right", no_wrap=True)
    notes, has_a_pool = [], False
    packed, with_markers = _may_pack_chats(spec), _with_markers(shape)
    for name, gpu in pools.items():
        mode = spec.precision.mode_on(has_fp8=gpu.fp8)
        if mode is None:
            notes.append(f"{name}: no FP8, so the job is not placed there. Set precision.fallback.")
            continue
        deployment = Deployment(spec, shape, mode, spec.workers, gpu.memory_bytes, packed=packed)
        least = replace(deployment, workers=spec.least_workers)
        has_a_pool |= deployment.choose().fits and least.choose().fits
        table.add_row(name, f"{gpu.memory_gib:g}", *_cells(deployment))
        if mode != "fp32" and spec.precision.fallback == "fp32":
            table.add_row("fallback", "", *_cells(replace(deployment, mode="fp32")), style="dim")
        if with_markers:
            table.add_row("+ markers", "", *_cells(replace(deployment, shape=with_markers)))
        if advice := _advice(deployment):
            notes.append(f"{name}: {advice}")
        elif with_markers and (advice := _advice(replace(deployment, shape=with_markers))):
            notes.append(f"{name} + markers: {advice}")
    console.print("", table, "", sep="\n")
    console.print("The peak counts gathered weights and logits too. full:9 recomputes 9 blocks.")
    if any(_NO_FIT in column.cells for column in table.columns):
        console.print("A dash means that no value fits.")
    if with_markers:
        console.print("+ markers holds if the base never trained the data's special tokens.")
    fits = has_a_pool and all(check.fits for check in found)
    verdict = [] if fits else ["The job does not fit."]
    for line in (*notes, "", *(check.text for check in found), *verdict):
        console.print(printable(line), markup=False, highlight=False)
    return fits
