"""A scheduler of diffusers as a `NoiseSchedule`."""

from typing import Any

from vla_rl.policy import NoiseSchedule


def noise_schedule(scheduler: Any, solver: str, steps: int) -> NoiseSchedule:
    """`scheduler` is a `DDPMScheduler` or `DDIMScheduler`. Both space their levels alike, and end at ᾱ = 1."""
    scheduler.set_timesteps(steps)
    alpha_bars, levels = tuple(scheduler.alphas_cumprod.tolist()), tuple(scheduler.timesteps.tolist())
    settings = scheduler.config
    return NoiseSchedule(
        alpha_bars,
        levels,
        destinations=(*(alpha_bars[level] for level in levels[1:]), 1.0),
        solver=solver,
        prediction=settings.prediction_type,
        clip=settings.clip_sample_range if settings.clip_sample else None,
    )
