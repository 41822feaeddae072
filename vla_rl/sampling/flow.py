"""The samplers of flow policies: Flow-SDE (πRL) and Flow-Noise (ReinFlow; πRL).

The head predicts the velocity v = ε − action at x_t = t·ε + (1 − t)·action. A deployed policy integrates the ODE from
noise at t = 1 to actions at t = 0, in K Euler steps of δ = 1/K:

    x_{t−δ} = x_t − δ·v(x_t, t)

These steps are deterministic, so they have no likelihood. Both methods make each step a Gaussian while exploring, and
treat the denoising path as the action whose likelihood RL needs.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from vla_rl.contracts import bounded, require
from vla_rl.policy import Batch, FlowPolicy, Overlaps, Policy, upload
from vla_rl.sampling.base import DenoisingConfig, Rngs, Sample, Sampler, Scores, require_head
from vla_rl.sampling.branches import BranchingSampler
from vla_rl.sampling.fast_head import FastHead, Head
from vla_rl.sampling.gaussian import NoiseConfig, draw_normal, normal_scores
from vla_rl.sampling.rtc import RTCGuidance


class FlowSampler(Sampler):
    """What both methods share: deployment by the ODE's Euler steps."""

    policy: FlowPolicy
    head: FastHead

    def __init__(self, policy: FlowPolicy, fast_path: str) -> None:
        self.policy, self.head = policy, FastHead(policy, fast_path)
        # Guidance overshoots ninefold in a lone denoising step, with no later step to take that back.
        self.takes_overlaps = policy.denoising_steps > 1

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
        """Integrate the ODE with real-time chunking's guidance towards each row's overlap."""
        guide, steps = RTCGuidance.towards(overlaps, self.policy, context), self.policy.denoising_steps
        x = draw_normal(self.policy, rngs, 1)[:, 0]
        with self.head.on(context) as head:
            for step in range(steps):
                velocity = head(x, self.time(step, x)).float()
                x = x - guide.correct(velocity, x, 1 - step / steps) / steps
        return x

    def euler_step(self, head: Head, x: Tensor, step: int) -> Tensor:
        return x - head(x, self.time(step, x)).float() / self.policy.denoising_steps

    def time(self, step: int, x: Tensor) -> Tensor:
        """Return t `[B]` at the start of denoising step number `step`."""
        return torch.full((len(x),), 1 - step / self.policy.denoising_steps, device=x.device)


@dataclass
class FlowSDEConfig(DenoisingConfig, NoiseConfig):
    """`sampler=flow_sde`."""

    exploring_keys = "noise", "final_noise", "stochastic"

    noise: float = 0.6  # the noise level a
    stochastic: Literal["all", "one"] = "all"  # which denoising steps add noise; "one" is drawn for each chunk

    def build(self, policy: Policy) -> "FlowSDE":
        return FlowSDE(self, require_head(policy, FlowPolicy, "flow_sde"))


@dataclass(frozen=True)
class FlowSDETrace(Batch):
    """The S stochastic steps of each sample."""

    x: Tensor  # [B, S, H, W]: x_t, where each step began
    x_next: Tensor  # [B, S, C, D]: x_{t-δ}, in the coordinates that are executed
    index: Tensor  # [B, S]: which denoising step it was
    noise: Tensor  # [B]: the noise level a


def transition(x: Tensor, velocity: Tensor, index: Tensor, noise: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """Return the mean `[..., H, W]` and standard deviation `[..., 1, 1]` of one step of `FlowSDE`.

    `index` `[...]` numbers the step, and `noise` `[...]` is its level a. Level 0 gives the ODE's step. At the first
    step 1 − t is zero, so σ takes the second step's 1 − t there.
    """
    delta = 1 / steps
    t = (1 - index * delta)[..., None, None]
    sigma_squared = noise[..., None, None] ** 2 * t / (index.clamp(min=1) * delta)[..., None, None]
    predicted_noise = x + (1 - t) * velocity
    mean = x - delta * velocity - delta * sigma_squared / (2 * t) * predicted_noise
    return mean, (sigma_squared * delta).sqrt()


class FlowSDE(FlowSampler, BranchingSampler):
    """Flow-SDE (πRL): replace the ODE by an SDE with the same marginals, and take Euler-Maruyama steps.

        σ_t² = a²·t / (1 − t)
        ε̂ = x_t + (1 − t)·v  (the predicted noise; the score is −ε̂ / t)
        x_{t−δ} = x_t − δ·(v + σ_t² / (2t)·ε̂) + σ_t·√δ·z,  z ~ N(0, I)

    It adds no weights. With `stochastic=one`, πRL's mixed ODE-SDE sampling, one random step follows the SDE and the
    others the ODE, so that an update calls the head once and not K times.
    """

    def __init__(self, config: FlowSDEConfig, policy: FlowPolicy) -> None:
        super().__init__(policy, config.fast_path)
        self.config = config
        self.steps = policy.denoising_steps

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Rngs, progress: float) -> Sample:
        device = self.policy.device
        draws = draw_normal(self.policy, rngs, self.steps + 1)  # x_1, and then each step's z
        noise = self.config.levels(progress, len(rngs), device)
        if self.config.stochastic == "all":
            chosen = torch.arange(self.steps, device=device).expand(len(rngs), -1)
        else:
            chosen = upload(torch.tensor([[int(rng.integers(self.steps))] for rng in rngs]), device)

        path, means, stds = [draws[:, 0]], [], []
        with self.head.on(context) as head:
            for step in range(self.steps):
                index = torch.full((len(rngs),), step, device=device)
                velocity = head(path[-1], 1 - index / self.steps).float()
                level = torch.where((chosen == step).any(dim=1), noise, 0.0)  # the other steps follow the ODE
                mean, std = transition(path[-1], velocity, index, level, self.steps)
                path.append(mean + std * draws[:, step + 1])
                means.append(mean)
                stds.append(std)

        def at_chosen(values: list[Tensor]) -> Tensor:
            return torch.stack(values, dim=1)[torch.arange(len(rngs), device=device)[:, None], chosen]

        trace = FlowSDETrace(at_chosen(path[:-1]), self.counted(at_chosen(path[1:])), chosen, noise)
        scores = normal_scores(trace.x_next, self.counted(at_chosen(means)), at_chosen(stds))
        return Sample(path[-1], trace, scores.log_probs)

    def score(self, context: Batch, trace: FlowSDETrace) -> Scores:
        velocity = self.policy.velocities(context, trace.x, 1 - trace.index / self.steps)
        mean, std = transition(trace.x, velocity, trace.index, trace.noise[:, None], self.steps)
        return normal_scores(trace.x_next, self.counted(mean), std)

    def solver_step(self, x: Tensor, output: Tensor, step: int) -> tuple[Tensor, float]:
        return x - output / self.steps, 0.0

    def exploration_std(self, step: int, progress: float) -> float:
        return self.config.level(progress) * math.sqrt((1 - step / self.steps) / max(step, 1))  # σ_t·√δ


@dataclass
class FlowNoiseConfig(DenoisingConfig):
    """`sampler=flow_noise`. The learnt standard deviation stays between `min_std` and `max_std`."""

    exploring_keys = "min_std", "max_std"

    min_std: float = bounded(0.08, gt=0)
    max_std: float = 0.16

    def __post_init__(self) -> None:
        require(self.max_std >= self.min_std, "sampler.max_std", self.max_std, "at least sampler.min_std")

    def build(self, policy: Policy) -> "FlowNoise":
        return FlowNoise(self, require_head(policy, FlowPolicy, "flow_noise"))


@dataclass(frozen=True)
class FlowNoiseTrace(Batch):
    x: Tensor  # [B, K + 1, H, W]: the whole path, from the initial noise to the actions


def bounded_std(raw: Tensor, low: float, high: float) -> Tensor:
    """Map a network's output to σ: log σ runs from log `low` to log `high` as tanh(`raw`) runs from −1 to 1."""
    return (math.log(low) + math.log(high / low) * (raw.tanh() + 1) / 2).exp()


class FlowNoise(FlowSampler):
    """Flow-Noise (ReinFlow; πRL): add Gaussian noise of a learnt size to each Euler step.

        x_{t−δ} = x_t − δ·v(x_t, t) + σ_θ·z,  z ~ N(0, I)
        log p(path) = log N(x_1; 0, I) + Σ_t log N(x_{t−δ}; x_t − δ·v, σ_θ²)

    The first term does not depend on the weights, so it cancels in every ratio and is left out. A small network
    predicts σ_θ for every step and coordinate from the policy's features. It is trained with the policy, and dropped at
    deployment. Only executed coordinates get noise, so the likelihood covers all the noise that is added.
    """

    def __init__(self, config: FlowNoiseConfig, policy: FlowPolicy) -> None:
        super().__init__(policy, config.fast_path)
        self.config = config
        self._shape = (policy.denoising_steps, policy.chunk, policy.conventions.action.size)
        with torch.random.fork_rng(devices=[]):  # the same start on every rank, whatever was drawn before
            torch.default_generator.manual_seed(0)
            hidden = (nn.Linear(policy.feature_size, 128), nn.Tanh(), nn.Linear(128, 64), nn.Tanh())
            output = nn.Linear(64, math.prod(self._shape))
        nn.init.zeros_(output.weight)  # σ starts at the geometric mean of its bounds
        nn.init.zeros_(output.bias)
        self.network = nn.Sequential(*hidden, output).to(policy.device)

    def own_weights(self) -> dict[str, nn.Parameter]:
        return dict(self.network.named_parameters())

    @torch.no_grad()
    def explore(self, context: Batch, rngs: Rngs, progress: float) -> Sample:
        draws = draw_normal(self.policy, rngs, self.policy.denoising_steps + 1)  # x_1, and then each step's z
        stds = self._stds(context)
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
        """Return σ_θ `[B, K, C, D]`."""
        raw = self.network(self.policy.features(context).detach()).view(-1, *self._shape)
        return bounded_std(raw, self.config.min_std, self.config.max_std)
