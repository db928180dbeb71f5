"""The learning rate, as a function of the step alone, so that a resume has nothing to restore."""

import math

from ...config.schema import Trainer


def learning_rate(trainer: Trainer, step: int) -> float:
    """For the update that leads to `step`, counted from 1."""
    if step <= trainer.warmup_steps:
        return trainer.lr * step / trainer.warmup_steps
    progress = (step - 1 - trainer.warmup_steps) / (trainer.steps - trainer.warmup_steps)
    factors = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return trainer.lr * factors[trainer.lr_schedule]
