"""Flow-SDE (πRL): Euler steps of an SDE with the flow's marginals, so that each step has a likelihood."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from vla_rl.policy import Batch, FlowPolicy, Policy
from vla_rl.policy.frames import upload
from vla_rl.sampling.base import DenoisingConfig, Rngs, Sample, Scores, require_head
from vla_rl.sampling.fast_head import FastHead
from vla_rl.sampling.flow import FlowSampler
from vla_rl.sampling.normal import NoiseConfig, draw_normal, normal_scores


@dataclass
class FlowSDEConfig(DenoisingConfig, NoiseConfig):
    exploring_keys = "noise", "final_noise", "stochastic"

    noise: float = 0.6
    stochastic: Literal["all", "one"] = "all"  # of the denoising steps; the one is drawn for each chunk

    def build(self, policy: Policy) -> "FlowSDE":
        return FlowSDE(self, require_head(policy, FlowPolicy, "flow_sde"))


@dataclass(frozen=True)
class FlowTrace(Batch):
    """The S stochastic steps of each sample."""

    x: Tensor  # [B, S, H, W]: where each began
    x_next: Tensor  # [B, S, C, D]: where it ended, in the coordinates that count
    index: Tensor  # [B, S]: which denoising step it was
    noise: Tensor  # [B]


def transition(x: Tensor, velocity: Tensor, index: Tensor, noise: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The mean `[..., H, W]` and standard deviation `[..., 1, 1]` of step `index` `[...]` at level `noise` `[...]`.

    σ² = a²·t/(1 − t), with the second step's 1 − t at the first, where it is zero. Level 0 is the ODE.
    """
    delta = 1 / steps
    t = (1 - index * delta)[..., None, None]
    sigma_squared = noise[..., None, None] ** 2 * t / (index.clamp(min=1) * delta)[..., None, None]
    predicted_noise = x + (1 - t) * velocity
    mean = x - delta * velocity - delta * sigma_squared / (2 * t) * predicted_noise
    return mean, (sigma_squared * delta).sqrt()


class FlowSDE(FlowSampler):
    def __init__(self, config: FlowSDEConfig, policy: FlowPolicy) -> None:
        self.config, self.policy, self.head = config, policy, FastHead(policy, config.fast_path)
        self._steps = policy.denoising_steps

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Rngs, annealed: float) -> Sample:
        draws, device = draw_normal(self.policy, rngs, self._steps + 1), self.policy.device
        noise = self.config.levels(annealed, len(rngs), device)
        if self.config.stochastic == "all":
            chosen = torch.arange(self._steps, device=device).expand(len(rngs), -1)
        else:
            chosen = upload(torch.tensor([[int(rng.integers(self._steps))] for rng in rngs]), device)

        path, means, stds = [draws[:, 0]], [], []
        with self.head.on(context) as head:
            for step in range(self._steps):
                index = torch.full((len(rngs),), step, device=device)
                velocity = head(path[-1], 1 - index / self._steps).float()
                mean, std = transition(path[-1], velocity, index, noise * (chosen == step).any(dim=1), self._steps)
                path.append(mean + std * draws[:, step + 1])
                means.append(mean)
                stds.append(std)

        def at_chosen(values: list[Tensor]) -> Tensor:
            return torch.stack(values, dim=1)[torch.arange(len(rngs), device=device)[:, None], chosen]

        trace = FlowTrace(at_chosen(path[:-1]), self.counted(at_chosen(path[1:])), chosen, noise)
        scores = normal_scores(trace.x_next, self.counted(at_chosen(means)), at_chosen(stds))
        return Sample(path[-1], trace, scores.log_probs)

    def score(self, context: Batch, trace: FlowTrace) -> Scores:
        velocity = self.policy.velocities(context, trace.x, 1 - trace.index / self._steps)
        mean, std = transition(trace.x, velocity, trace.index, trace.noise[:, None], self._steps)
        return normal_scores(trace.x_next, self.counted(mean), std)
