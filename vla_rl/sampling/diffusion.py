"""The sampler of diffusion policies, after DPPO (Ren et al., 2024): each denoising step is a Gaussian."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vla_rl.contracts import bounded, require
from vla_rl.policy import Batch, DiffusionPolicy, NoiseSchedule, Policy
from vla_rl.sampling.base import DenoisingConfig, Rngs, Sample, Scores, require_head
from vla_rl.sampling.branches import BranchingSampler
from vla_rl.sampling.fast_head import FastHead, Head
from vla_rl.sampling.gaussian import NoiseConfig, draw_normal, normal_scores

_NOISE_BOUND = 3.0  # standard deviations
# A coordinate that has become this unlikely gives no gradient. The paper's upper bound of 2 is left out: it does
# nothing at its noise of 0.1, and below 0.054 it would silence the likeliest samples.
_LOWEST_LOG_DENSITY = -5.0


@dataclass
class DiffusionSamplerConfig(DenoisingConfig, NoiseConfig):
    """`sampler=diffusion`. `noise` is the least standard deviation of a step, both in sampling and in scoring."""

    exploring_keys = "noise", "final_noise", "eta", "tuned_steps"

    eta: float = bounded(1.0, ge=0, le=1)  # DDIM's η while exploring: 1 is DDPM
    tuned_steps: int | None = bounded(None, ge=1)  # how many of the last denoising steps are scored; null: all

    def build(self, policy: Policy) -> "DiffusionSampler":
        head = require_head(policy, DiffusionPolicy, "diffusion")
        steps = head.denoising_steps
        require((self.tuned_steps or 0) <= steps, "sampler.tuned_steps", self.tuned_steps, f"at most the {steps} steps")
        return DiffusionSampler(self, head)


@dataclass(frozen=True)
class DiffusionTrace(Batch):
    x: Tensor  # [B, S + 1, H, W]: the last S steps of the denoising path
    floor: Tensor  # [B]: the least standard deviation of a step


def transition(
    schedule: NoiseSchedule, step: int, x: Tensor, output: Tensor, eta: float, follow_clip: bool = True
) -> tuple[Tensor, float]:
    """Return the mean and standard deviation of DDIM's step number `step`, from the head's `output` at `x`.

    With `follow_clip`, the noise is estimated again from the clipped action, as DDPM's posterior does.
    """
    here, there = schedule.alpha_bars[schedule.levels[step]], schedule.destinations[step]
    signal, spread = math.sqrt(here), math.sqrt(1 - here)
    if schedule.prediction == "epsilon":
        clean, noise = (x - spread * output) / signal, output
    elif schedule.prediction == "sample":
        clean, noise = output, (x - signal * output) / spread
    else:
        clean, noise = signal * x - spread * output, signal * output + spread * x
    if schedule.clip is not None:
        clean = clean.clamp(-schedule.clip, schedule.clip)
        noise = (x - signal * clean) / spread if follow_clip else noise
    variance = _variance(schedule, step, eta)
    return math.sqrt(there) * clean + math.sqrt(max(1 - there - variance, 0.0)) * noise, math.sqrt(variance)


def _variance(schedule: NoiseSchedule, step: int, eta: float) -> float:
    here, there = schedule.alpha_bars[schedule.levels[step]], schedule.destinations[step]
    return eta**2 * (1 - there) / (1 - here) * (1 - here / there)


class DiffusionSampler(BranchingSampler):
    """Unlike DPPO, one network takes both tuned and other steps, so the result is an ordinary diffusion policy."""

    policy: DiffusionPolicy
    head: FastHead

    def __init__(self, config: DiffusionSamplerConfig, policy: DiffusionPolicy) -> None:
        self.config, self.policy, self.head = config, policy, FastHead(policy, config.fast_path)
        self.steps = policy.denoising_steps
        self._first_tuned = self.steps - (config.tuned_steps or self.steps)
        self._ancestral = policy.schedule.solver == "ddpm"
        self.solver_draws = self.steps + 1 if self._ancestral else 1

    def act(self, context: Batch, rngs: Rngs) -> Tensor:
        return self.denoise(context, draw_normal(self.policy, rngs, self.steps + 1))

    @torch.no_grad()
    def denoise(self, context: Batch, draws: Tensor) -> Tensor:
        """Run the policy's own solver. `draws` `[B, K + 1, H, W]` holds the initial noise, and then each step's."""
        x = draws[:, 0]
        with self.head.on(context) as head:
            for step in range(self.steps):
                mean, std = self.solver_step(x, self._output(head, x, step), step)
                x = mean + std * draws[:, step + 1]
        return x

    @torch.no_grad()
    def steer(self, context: Batch, noise: Tensor) -> Tensor:
        """Denoise by DDIM, which is deterministic, even if the policy's own solver is DDPM."""
        x = noise
        with self.head.on(context) as head:
            for step in range(self.steps):
                output = self._output(head, x, step)
                x, _ = transition(self.policy.schedule, step, x, output, eta=0.0, follow_clip=self._ancestral)
        return x

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Rngs, progress: float) -> Sample:
        draws = draw_normal(self.policy, rngs, self.steps + 1)
        floor = self.config.levels(progress, len(rngs), draws.device)
        path, steps = [draws[:, 0]], []
        with self.head.on(context) as head:
            for step in range(self.steps):
                mean, std = self._transition(head, path[-1], step, floor)
                path.append(mean + std * draws[:, step + 1].clamp(-_NOISE_BOUND, _NOISE_BOUND))
                steps.append((mean, std))
        trace = DiffusionTrace(torch.stack(path[self._first_tuned :], dim=1), floor)
        return Sample(path[-1], trace, self._scores(trace, steps[self._first_tuned :]).log_probs)

    def score(self, context: Batch, trace: DiffusionTrace) -> Scores:
        starts = enumerate(trace.x[:, :-1].unbind(1), start=self._first_tuned)
        head = partial(self.policy, context)
        return self._scores(trace, [self._transition(head, x, step, trace.floor) for step, x in starts])

    def time(self, step: int, x: Tensor) -> Tensor:
        return torch.full((len(x),), self.policy.schedule.levels[step], device=x.device)

    def solver_step(self, x: Tensor, output: Tensor, step: int) -> tuple[Tensor, float]:
        return transition(self.policy.schedule, step, x, output, float(self._ancestral), follow_clip=self._ancestral)

    def exploration_std(self, step: int, progress: float) -> float:
        return max(self.config.level(progress), math.sqrt(_variance(self.policy.schedule, step, self.config.eta)))

    def _scores(self, trace: DiffusionTrace, steps: list[tuple[Tensor, Tensor]]) -> Scores:
        means, stds = (torch.stack(part, dim=1) for part in zip(*steps, strict=True))
        scores = normal_scores(self.counted(trace.x[:, 1:]), self.counted(means), stds)
        return Scores(scores.log_probs.clamp(min=_LOWEST_LOG_DENSITY), scores.entropy)

    def _transition(self, head: Head, x: Tensor, step: int, floor: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = transition(self.policy.schedule, step, x, self._output(head, x, step), self.config.eta)
        return mean, floor.clamp(min=std)[:, None, None]

    def _output(self, head: Head, x: Tensor, step: int) -> Tensor:
        return head(x, self.time(step, x)).float()
