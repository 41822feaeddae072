"""Flow-SDE (πRL): Euler steps of an SDE with the flow's marginals, so that each step has a likelihood."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import InputError
from vla_rl.contracts.errors import require, unknown
from vla_rl.policy import Batch, FlowPolicy, Policy
from vla_rl.sampling.base import Sample, Sampler, SamplerConfig


@dataclass
class FlowSDEConfig(SamplerConfig):
    stochastic: str = "all"  # "all" denoising steps, or "one" that is drawn for each chunk
    noise: float = 0.6
    final_noise: float | None = None  # reached at `algo.anneal_iterations`; null: no annealing

    def __post_init__(self) -> None:
        if self.stochastic not in ("one", "all"):
            raise unknown("sampler.stochastic", self.stochastic, ("one", "all"))
        for key, level in (("noise", self.noise), ("final_noise", self.final_noise)):
            require(level is None or level > 0, f"sampler.{key}", level, "positive")

    def build(self, policy: Policy) -> "FlowSDE":
        if not isinstance(policy, FlowPolicy):
            raise InputError(f"Flow-SDE needs a flow-matching policy, such as mini or pi0, not {policy.label}.")
        return FlowSDE(self, policy)


@dataclass(frozen=True)
class FlowTrace(Batch):
    """The S stochastic steps of each sample."""

    x: Tensor  # [B, S, H, W]: where each began
    x_next: Tensor  # [B, S, C, D]: where it ended, in the coordinates that count
    index: Tensor  # [B, S]: which denoising step it was
    noise: Tensor  # [B]: the level at sampling time, which annealing must not change afterwards


def transition(x: Tensor, velocity: Tensor, index: Tensor, noise: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The mean `[B, H, W]` and standard deviation `[B, 1, 1]` of step `index` `[B]` at level `noise` `[B]`.

    σ² = a²·t/(1 − t), with the second step's 1 − t at the first, where it is zero. Level 0 is the ODE.
    """
    delta = 1 / steps
    t = (1 - index * delta)[:, None, None]
    sigma_squared = noise[:, None, None] ** 2 * t / (index.clamp(min=1) * delta)[:, None, None]
    predicted_noise = x + (1 - t) * velocity
    mean = x - delta * velocity - delta * sigma_squared / (2 * t) * predicted_noise
    return mean, (sigma_squared * delta).sqrt()


def normal_log_density(value: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return -0.5 * ((value - mean) / std) ** 2 - std.log() - 0.5 * math.log(2 * math.pi)


class FlowSDE(Sampler):
    policy: FlowPolicy

    def __init__(self, config: FlowSDEConfig, policy: FlowPolicy) -> None:
        self.config, self.policy = config, policy
        self._steps = policy.denoising_steps
        self._counted = (..., slice(policy.chunk), slice(policy.conventions.action.size))

    @torch.no_grad()
    def act(self, context: Batch, rngs: Sequence[np.random.Generator]) -> Tensor:
        x = self._normal(rngs, 1)[:, 0]
        for step in range(self._steps):
            time = torch.full((len(x),), 1 - step / self._steps, device=x.device)
            x = x - self.policy(context, x, time) / self._steps
        return x

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Sequence[np.random.Generator], annealed: float) -> Sample:
        start, final = self.config.noise, self.config.final_noise or self.config.noise
        draws = self._normal(rngs, self._steps + 1)
        device = draws.device
        noise = torch.full((len(rngs),), start + annealed * (final - start), device=device)
        if self.config.stochastic == "all":
            chosen = torch.arange(self._steps, device=device).expand(len(rngs), -1)
        else:
            chosen = torch.tensor([[int(rng.integers(self._steps))] for rng in rngs], device=device)

        path, means, stds = [draws[:, 0]], [], []
        for step in range(self._steps):
            index = torch.full((len(rngs),), step, device=device)
            mean, std = self._transition(context, path[-1], index, noise * (chosen == step).any(dim=1))
            path.append(mean + std * draws[:, step + 1])
            means.append(mean)
            stds.append(std)

        def at_chosen(values: list[Tensor]) -> Tensor:
            return torch.stack(values, dim=1)[torch.arange(len(rngs), device=device)[:, None], chosen]

        trace = FlowTrace(at_chosen(path[:-1]), at_chosen(path[1:])[self._counted], chosen, noise)
        log_probs = normal_log_density(trace.x_next, at_chosen(means)[self._counted], at_chosen(stds))
        return Sample(path[-1], trace, log_probs)

    def score(self, context: Batch, trace: FlowTrace) -> Tensor:
        scores = []
        for step in range(trace.index.shape[1]):
            mean, std = self._transition(context, trace.x[:, step], trace.index[:, step], trace.noise)
            scores.append(normal_log_density(trace.x_next[:, step], mean[self._counted], std))
        return torch.stack(scores, dim=1)

    def _transition(self, context: Batch, x: Tensor, index: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        velocity = self.policy(context, x, 1 - index / self._steps).float()
        return transition(x, velocity, index, noise, self._steps)

    def _normal(self, rngs: Sequence[np.random.Generator], count: int) -> Tensor:
        shape = (count, self.policy.horizon, self.policy.width)
        draws = np.stack([rng.standard_normal(shape, dtype=np.float32) for rng in rngs])
        return torch.from_numpy(draws).to(self.policy.device)
