"""`mini` with each kind of head, so that every sampler can be studied on the same backbone."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vla_rl.contracts import Camera, Conventions, EnvSpec, require
from vla_rl.policy import DiffusionPolicy, FlowPolicy, NoiseSchedule, TokenPolicy
from vla_rl_policies.fine_tuning import arm_state
from vla_rl_policies.mini.policy import Architecture, MiniContext, MiniPolicy
from vla_rl_policies.mini.words import split_words

_FREQUENCIES = 4
_STEPS = 4
_LEVELS = 100
_BINS, _BUMPS, _RANGE = 49, 13, 3.0  # tokens span ±3 standard deviations of the demonstrated actions


class _Denoiser(MiniPolicy):
    capturable = True

    def __init__(self, architecture: Architecture, conventions: Conventions) -> None:
        size = architecture.horizon * conventions.action.size
        super().__init__(architecture, conventions, inputs=size + 2 * _FREQUENCIES, outputs=size)
        self.set_steps(_STEPS)

    def _predict(self, context: MiniContext, x: Tensor, time: Tensor) -> Tensor:
        angles = time[:, None] * torch.arange(1, _FREQUENCIES + 1, device=x.device) * (torch.pi / 2)
        return self.head(context, x.flatten(1), angles.sin(), angles.cos()).view_as(x)


class MiniFlow(_Denoiser, FlowPolicy):
    kind = "mini"

    def set_steps(self, steps: int) -> None:
        self.denoising_steps = steps

    def forward(self, context: MiniContext, x: Tensor, time: Tensor) -> Tensor:
        return self._predict(context, x, time)


class MiniDiffusion(_Denoiser, DiffusionPolicy):
    """v-prediction on a cosine schedule: unlike the noise, v still tells the action at the noisiest level."""

    kind = "mini_diffusion"

    def set_steps(self, steps: int) -> None:
        require(steps <= _LEVELS, "policy.denoising_steps", steps, f"at most the {_LEVELS} levels")
        alpha_bars = tuple(math.cos(math.pi / 2 * (level + 1) / (_LEVELS + 1)) ** 2 for level in range(_LEVELS))
        levels = tuple(_LEVELS - 1 - step * _LEVELS // steps for step in range(steps))
        destinations = (*(alpha_bars[level] for level in levels[1:]), 1.0)
        self.schedule = NoiseSchedule(alpha_bars, levels, destinations, prediction="v_prediction")

    def forward(self, context: MiniContext, x: Tensor, level: Tensor) -> Tensor:
        return self._predict(context, x, (level + 1) / _LEVELS)


class MiniToken(MiniPolicy, TokenPolicy):
    """All tokens at once, as in OpenVLA-OFT. Logits are sums of overlapping bumps, so neighbours learn together."""

    kind, bins, action_bound = "mini_token", _BINS, _RANGE
    bumps: Tensor

    def __init__(self, architecture: Architecture, conventions: Conventions) -> None:
        outputs = architecture.horizon * conventions.action.size * _BUMPS
        super().__init__(architecture, conventions, inputs=0, outputs=outputs)
        distances = torch.arange(_BUMPS)[:, None] - torch.linspace(0, _BUMPS - 1, _BINS)
        self.register_buffer("bumps", (-0.5 * distances**2).exp(), persistent=False)

    def set_steps(self, steps: int) -> None:
        require(steps == 1, "policy.denoising_steps", steps, "null for a token head, which takes one pass")

    def forward(self, context: MiniContext, tokens: Tensor) -> Tensor:
        return self.head(context).view(*tokens.shape, _BUMPS) @ self.bumps

    def to_tokens(self, actions: Tensor) -> Tensor:
        return ((actions / _RANGE + 1) / 2 * (_BINS - 1)).round().long().clamp(0, _BINS - 1)

    def from_tokens(self, tokens: Tensor) -> Tensor:
        return (2 * tokens / (_BINS - 1) - 1) * _RANGE


HEADS: dict[str, type[MiniFlow | MiniDiffusion | MiniToken]] = {
    head.kind: head for head in (MiniFlow, MiniDiffusion, MiniToken)
}


def seeded_policy(kind: str, architecture: Architecture, conventions: Conventions) -> MiniPolicy:
    """Untrained, and always the same one."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return HEADS[kind](architecture, conventions)


def new_policy(
    specs: Sequence[EnvSpec], horizon: int = Architecture.horizon, state: tuple[str, ...] | None = None
) -> MiniPolicy:
    """An untrained flow policy for the cameras and words of these suites, and for `state` or else the arm's."""
    spec = specs[0]
    cameras = {role: Camera(role) for role in spec.cameras}
    conventions = Conventions(
        spec.action, cameras, state or arm_state(spec), "positive_x", state_frame=spec.state_frame
    )
    words = sorted({word for each in specs for task in each.tasks for word in split_words(task.instruction)})
    sizes = {role: list(size) for role, size in spec.cameras.items()}
    return seeded_policy(MiniFlow.kind, Architecture(words, sizes, conventions.state_size(spec), horizon), conventions)


def with_new_head(policy: MiniPolicy, kind: str) -> MiniPolicy:
    """The backbone and statistics of `policy` under an untrained head."""
    other = seeded_policy(kind, policy.architecture, policy.conventions)
    kept = {name: tensor for name, tensor in policy.state_dict().items() if not name.startswith("head.")}
    other.load_state_dict(kept, strict=False)
    return other
