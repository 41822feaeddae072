"""Flow-Noise (ReinFlow; πRL): learned Gaussian noise after every Euler step, with no correction of the drift."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vla_rl.contracts.errors import require
from vla_rl.contracts.ranges import bounded
from vla_rl.policy import Batch, FlowPolicy, Policy
from vla_rl.sampling.base import DenoisingConfig, Rngs, Sample, Scores, require_head
from vla_rl.sampling.fast_head import FastHead
from vla_rl.sampling.flow import FlowSampler
from vla_rl.sampling.normal import draw_normal, normal_scores


@dataclass
class FlowNoiseConfig(DenoisingConfig):
    exploring_keys = "min_std", "max_std"

    min_std: float = bounded(0.08, gt=0)
    max_std: float = 0.16

    def __post_init__(self) -> None:
        require(self.max_std >= self.min_std, "sampler.max_std", self.max_std, "at least sampler.min_std")

    def build(self, policy: Policy) -> "FlowNoise":
        return FlowNoise(self, require_head(policy, FlowPolicy, "flow_noise"))


@dataclass(frozen=True)
class Path(Batch):
    x: Tensor  # [B, K + 1, H, W]. The density of the first is the same under all weights, so no ratio holds it.


def bounded_std(raw: Tensor, low: float, high: float) -> Tensor:
    """log σ runs from log `low` to log `high` as tanh(`raw`) runs from −1 to 1."""
    return (math.log(low) + math.log(high / low) * (raw.tanh() + 1) / 2).exp()


class FlowNoise(FlowSampler):
    """Only the coordinates that count get noise, so the likelihood is that of all the noise there is."""

    def __init__(self, config: FlowNoiseConfig, policy: FlowPolicy) -> None:
        self.config, self.policy, self.head = config, policy, FastHead(policy, config.fast_path)
        self._shape = (policy.denoising_steps, policy.chunk, policy.conventions.action.size)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            hidden = (nn.Linear(policy.feature_size, 128), nn.Tanh(), nn.Linear(128, 64), nn.Tanh())
            output = nn.Linear(64, math.prod(self._shape))
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.network = nn.Sequential(*hidden, output).to(policy.device)

    def own_weights(self) -> dict[str, nn.Parameter]:
        return dict(self.network.named_parameters())

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Rngs, annealed: float) -> Sample:
        draws, stds = draw_normal(self.policy, rngs, self.policy.denoising_steps + 1), self._stds(context)
        path, means = [draws[:, 0]], []
        with self.head.on(context) as head:
            for step in range(self.policy.denoising_steps):
                means.append(self.euler_step(head, path[-1], step))
                path.append(means[-1].clone())
                self.counted(path[-1]).add_(stds[:, step] * self.counted(draws[:, step + 1]))
        trace = Path(torch.stack(path, dim=1))
        return Sample(path[-1], trace, self._scores(trace, torch.stack(means, dim=1), stds).log_probs)

    def score(self, context: Batch, trace: Path) -> Scores:
        starts, steps = trace.x[:, :-1], self.policy.denoising_steps
        times = torch.stack([self.time(step, starts) for step in range(steps)], dim=1)
        means = starts - self.policy.velocities(context, starts, times) / steps
        return self._scores(trace, means, self._stds(context))

    def _scores(self, trace: Path, means: Tensor, stds: Tensor) -> Scores:
        return normal_scores(self.counted(trace.x[:, 1:]), self.counted(means), stds)

    def _stds(self, context: Batch) -> Tensor:
        """`[B, K, C, D]`."""
        raw = self.network(self.policy.features(context).detach()).view(-1, *self._shape)
        return bounded_std(raw, self.config.min_std, self.config.max_std)
