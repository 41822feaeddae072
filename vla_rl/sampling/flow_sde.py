"""Flow-SDE (πRL): Euler steps of an SDE with the flow's marginals, so that each step has a likelihood."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vla_rl.contracts.errors import unknown
from vla_rl.policy import Batch, FlowPolicy, Policy
from vla_rl.sampling.base import Rngs, Sample, Scores, require_head
from vla_rl.sampling.flow import FlowSampler
from vla_rl.sampling.normal import NoiseConfig, draw_normal, normal_scores


@dataclass
class FlowSDEConfig(NoiseConfig):
    noise: float = 0.6
    stochastic: str = "all"  # "all" denoising steps, or "one" that is drawn for each chunk

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stochastic not in ("one", "all"):
            raise unknown("sampler.stochastic", self.stochastic, ("one", "all"))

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
    """The mean `[B, H, W]` and standard deviation `[B, 1, 1]` of step `index` `[B]` at level `noise` `[B]`.

    σ² = a²·t/(1 − t), with the second step's 1 − t at the first, where it is zero. Level 0 is the ODE.
    """
    delta = 1 / steps
    t = (1 - index * delta)[:, None, None]
    sigma_squared = noise[:, None, None] ** 2 * t / (index.clamp(min=1) * delta)[:, None, None]
    predicted_noise = x + (1 - t) * velocity
    mean = x - delta * velocity - delta * sigma_squared / (2 * t) * predicted_noise
    return mean, (sigma_squared * delta).sqrt()


class FlowSDE(FlowSampler):
    def __init__(self, config: FlowSDEConfig, policy: FlowPolicy) -> None:
        self.config, self.policy = config, policy
        self._steps = policy.denoising_steps

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Rngs, annealed: float) -> Sample:
        draws, device = draw_normal(self.policy, rngs, self._steps + 1), self.policy.device
        noise = self.config.levels(annealed, len(rngs), device)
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

        trace = FlowTrace(at_chosen(path[:-1]), self.counted(at_chosen(path[1:])), chosen, noise)
        scores = normal_scores(trace.x_next, self.counted(at_chosen(means)), at_chosen(stds))
        return Sample(path[-1], trace, scores.log_probs)

    def score(self, context: Batch, trace: FlowTrace) -> Scores:
        steps = zip(trace.x.unbind(1), trace.index.unbind(1), strict=True)
        means, stds = zip(*(self._transition(context, x, index, trace.noise) for x, index in steps), strict=True)
        return normal_scores(trace.x_next, self.counted(torch.stack(means, dim=1)), torch.stack(stds, dim=1))

    def _transition(self, context: Batch, x: Tensor, index: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        velocity = self.policy(context, x, 1 - index / self._steps).float()
        return transition(x, velocity, index, noise, self._steps)
