"""The samplers of flow policies: Flow-SDE (πRL) and Flow-Noise (ReinFlow; πRL). Both deploy by plain Euler steps."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from vla_rl.contracts import bounded, require
from vla_rl.policy import Batch, FlowPolicy, Overlaps, Policy, upload
from vla_rl.sampling.base import DenoisingConfig, Rngs, Sample, Sampler, Scores, require_head
from vla_rl.sampling.fast_head import FastHead, Head
from vla_rl.sampling.gaussian import NoiseConfig, draw_normal, normal_scores
from vla_rl.sampling.rtc import Guide


class FlowSampler(Sampler):
    policy: FlowPolicy
    head: FastHead

    def act(self, context: Batch, rngs: Rngs) -> Tensor:
        return self.steer(context, draw_normal(self.policy, rngs, 1)[:, 0])

    @torch.no_grad()
    def steer(self, context: Batch, noise: Tensor) -> Tensor:
        x = noise
        with self.head.on(context) as head:
            for step in range(self.policy.denoising_steps):
                x = self.euler_step(head, x, step)
        return x

    @torch.no_grad()
    def continue_from(self, context: Batch, rngs: Rngs, overlaps: Overlaps) -> Tensor:
        """`act`, with each row drawn towards its overlap if it has one."""
        guide, steps = Guide.towards(overlaps, self.policy, context), self.policy.denoising_steps
        x = draw_normal(self.policy, rngs, 1)[:, 0]
        with self.head.on(context) as head:
            for step in range(steps):
                velocity = head(x, self.time(step, x)).float()
                x = x - guide.correct(velocity, x, 1 - step / steps) / steps
        return x

    def euler_step(self, head: Head, x: Tensor, step: int) -> Tensor:
        return x - head(x, self.time(step, x)).float() / self.policy.denoising_steps

    def time(self, step: int, x: Tensor) -> Tensor:
        """`[B]`: where `step` begins."""
        return torch.full((len(x),), 1 - step / self.policy.denoising_steps, device=x.device)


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
    def explore(self, context: Batch, rngs: Rngs, progress: float) -> Sample:
        draws, device = draw_normal(self.policy, rngs, self._steps + 1), self.policy.device
        noise = self.config.levels(progress, len(rngs), device)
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
class FlowNoiseTrace(Batch):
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
    def explore(self, context: Batch, rngs: Rngs, progress: float) -> Sample:
        draws, stds = draw_normal(self.policy, rngs, self.policy.denoising_steps + 1), self._stds(context)
        path, means = [draws[:, 0]], []
        with self.head.on(context) as head:
            for step in range(self.policy.denoising_steps):
                means.append(self.euler_step(head, path[-1], step))
                path.append(means[-1].clone())
                self.counted(path[-1]).add_(stds[:, step] * self.counted(draws[:, step + 1]))
        trace = FlowNoiseTrace(torch.stack(path, dim=1))
        return Sample(path[-1], trace, self._scores(trace, torch.stack(means, dim=1), stds).log_probs)

    def score(self, context: Batch, trace: FlowNoiseTrace) -> Scores:
        starts, steps = trace.x[:, :-1], self.policy.denoising_steps
        times = torch.stack([self.time(step, starts) for step in range(steps)], dim=1)
        means = starts - self.policy.velocities(context, starts, times) / steps
        return self._scores(trace, means, self._stds(context))

    def _scores(self, trace: FlowNoiseTrace, means: Tensor, stds: Tensor) -> Scores:
        return normal_scores(self.counted(trace.x[:, 1:]), self.counted(means), stds)

    def _stds(self, context: Batch) -> Tensor:
        """`[B, K, C, D]`."""
        raw = self.network(self.policy.features(context).detach()).view(-1, *self._shape)
        return bounded_std(raw, self.config.min_std, self.config.max_std)
