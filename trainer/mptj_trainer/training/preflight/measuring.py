"""The product on one device, as a job would use it."""

import torch

from mptj_api.protocol.down import Assignment
from mptj_api.spec import Mode, PrecisionSpec, compute_dtype
from mptj_trainer.model import precision
from mptj_trainer.ranks import world
from mptj_trainer.ranks.faults import HARDWARE_CURE, WrongResultError
from mptj_trainer.training.preflight import product

FIRST_LOOK_SECONDS = {"cuda": 1.5, "cpu": 0.005}
"""A GPU needs a sustained load before its power and heat limits slow it."""


def in_every_mode(spec: PrecisionSpec, device: torch.device, seconds: float) -> float:
    """A pod is checked once, so for all that the run may come to. The time is of its first mode."""
    precision.allow_tf32(spec.tf32)
    mode = precision.mode_for(spec, device)
    figure = product.measure(mode, device, seconds, rowwise=spec.fp8_settings.recipe == "rowwise")
    others: set[Mode] = {compute_dtype(mode), spec.fallback_mode or mode}
    for other in sorted(others - {mode}):
        product.measure(other, device, 0)
    return figure


def alone(assignment: Assignment, index: int) -> float:
    """The first look, in a process that belongs to no round."""
    spec = assignment.job_spec()
    device = world.claim_device(assignment.device, index, spec.gpus_per_worker)
    try:
        return in_every_mode(spec.precision, device, FIRST_LOOK_SECONDS[device.type])
    except WrongResultError as error:
        raise WrongResultError(f"Before any round, {error} {HARDWARE_CURE}") from None
