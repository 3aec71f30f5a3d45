"""What a plan learns of a model from its config: its sizes, and how its layers treat a row."""

import tempfile
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from mptj_api.sizing import search
from mptj_api.sizing.hardware import Gpu
from mptj_api.sizing.memory import Deployment
from mptj_api.sizing.shape import Shape
from mptj_api.spec import JobSpec
from mptj_api.spec.presets import BYTE_TOKENIZER, PRESETS, preset_config
from mptj_cli.plan import cases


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
    if not (chats_mix and cases.may_pack_chats(spec)):
        return spec
    console.print(f"{ONE_CHAT_A_ROW_NOTE} Documents alone are still packed.", highlight=False)
    return spec.but(data=spec.data.but(packing=False))


def with_row_layers(spec: JobSpec, shape: Shape, pools: dict[str, Gpu]) -> Shape:
    """Examine the model's layers as a round would, but only if some plan rests on them."""
    jobs = cases.by_pool(spec, shape, pools).values()
    shown = (each for job in jobs for each in (job, *cases.variants(job).values()))
    if spec.model.preset or not any(map(_rests_on_layers, shown)):
        return shape
    from mptj_trainer.output.identity import new_origin
    from mptj_trainer.self_check.splitting import find_row_layers

    with tempfile.TemporaryDirectory() as scratch:
        origin = new_origin(spec, Path(scratch))
        tokenizer = origin.tokenizer()
        return find_row_layers(origin, tokenizer).applied_to(shape, origin.empty_model(tokenizer))


def _rests_on_layers(job: Deployment) -> bool:
    """Whether a plan that is shown rests on the model's layers, or a cure may."""
    if not cases.fits(job):
        return True
    fewest = replace(job, workers=search.fewest_workers(job) or job.workers)
    return any(search.fastest(size).rests_on_layers for size in (*cases.ends(job), fewest))
