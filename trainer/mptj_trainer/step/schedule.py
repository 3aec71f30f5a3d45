"""The learning rate of a step."""

import math

from mptj_api.spec import TrainingSpec


def learning_rate(training: TrainingSpec, step: int, total_steps: int) -> float:
    """Return the rate of a step, counted from 1. It peaks at the last warm-up step."""
    warmup = training.warmup_steps or round((training.warmup_ratio or 0) * total_steps)
    if step <= warmup:
        return training.learning_rate * step / warmup
    if training.schedule == "constant":
        return training.learning_rate
    end, start = training.decay_steps or total_steps, float(max(warmup, 1))
    if training.schedule == "wsd":
        start = max(start, end * (1 - training.cooldown_ratio))
    fallen = 0.0 if step <= start else 1.0 if step >= end else (step - start) / (end - start)
    left = (1 + math.cos(math.pi * fallen)) / 2 if training.schedule == "cosine" else 1 - fallen
    floor = training.min_learning_rate_ratio
    return training.learning_rate * (floor + (1 - floor) * left)
