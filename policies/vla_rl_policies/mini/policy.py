"""The `mini` policy: a frozen backbone under a small head, which may be a flow, a diffusion or a token head."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.contracts import Camera, Conventions, Conversion, EnvSpec, Observation, require
from vla_rl.policy import (
    MANIFEST,
    Batch,
    DiffusionPolicy,
    FlowPolicy,
    Motion,
    NoiseSchedule,
    Policy,
    TokenPolicy,
    frames_on,
    upload,
)
from vla_rl.storage import write_json, write_tensors
from vla_rl_policies.config import arm_state
from vla_rl_policies.mini.backbone import LANDMARKS, POSE_SIZE, UNKNOWN, MiniBackbone, Vocabulary, split_words
from vla_rl_policies.statistics import FeatureSamples

_log = logging.getLogger("vla_rl")

WEIGHTS = "model.safetensors"
_STATE_BOUND = 5.0
_MIN_STATE_SCALE = 1e-3
# Augmentation for `sft`, in the features' own units, chosen on `val`.
_LANDMARK_NOISE = (0.05, 0.05, 0.05, 0.3, 0.3)
_POSE_NOISE, _FINGER_NOISE, _WORD_DROPOUT = 0.5, 0.05, 0.3
_FEW_EXAMPLES = 100

_FREQUENCIES = 4
_STEPS = 4
_LEVELS = 100
_BINS, _BUMPS, _RANGE = 49, 13, 3.0  # tokens span ±3 standard deviations of the demonstrated actions


@dataclass(frozen=True)
class MiniArchitecture:
    words: list[str]
    image_sizes: dict[str, list[int]]  # (height, width) by camera role
    state_size: int
    horizon: int = 4
    hidden: int = 256


@dataclass(frozen=True)
class MiniContext(Batch):
    features: Tensor  # [B, F]: what the backbone sees, and the normalised state
    words: Tensor  # [B, V]: which words the instruction holds


class MiniHead(nn.Module):
    def __init__(self, inputs: int, words: int, outputs: int, hidden: int) -> None:
        super().__init__()
        self.inputs = nn.Linear(inputs, hidden)
        # Starting from zero, a word matters only once the data shows that it does.
        self.words = nn.Parameter(torch.zeros(words, hidden))
        self.layers = nn.Sequential(
            nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU()
        )
        self.outputs = nn.Linear(hidden, outputs)

    def forward(self, context: MiniContext, *others: Tensor) -> Tensor:
        inputs = torch.cat([context.features, *others], dim=1)
        return self.outputs(self.layers(self.inputs(inputs) + 0.1 * context.words @ self.words))


class MiniPolicy(Policy):
    """What the three heads share. A subclass gives the sizes of the head's extra `inputs` and of its `outputs`."""

    kind: str
    action_bound = math.inf  # the largest normalised action that the head can give
    state_mean: Tensor
    state_scale: Tensor
    action_mean: Tensor
    action_scale: Tensor
    has_action_statistics: Tensor

    def __init__(self, architecture: MiniArchitecture, conventions: Conventions, inputs: int, outputs: int) -> None:
        super().__init__()
        self.architecture, self.conventions, self.label = architecture, conventions, self.kind
        self.horizon, self.width = architecture.horizon, conventions.action.size
        self.chunk = max(architecture.horizon // 2, 1)
        self.vocabulary = Vocabulary(architecture.words)
        seen = LANDMARKS * POSE_SIZE + architecture.state_size
        self.feature_size = seen + len(self.vocabulary)
        self.backbone = MiniBackbone(len(conventions.cameras), architecture.state_size, len(self.vocabulary))
        self.head = MiniHead(seen + inputs, len(self.vocabulary), outputs, architecture.hidden)
        for name, size in (("state", architecture.state_size), ("action", self.width)):
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_scale", torch.ones(size))
        self.register_buffer("has_action_statistics", torch.tensor(False))
        self.conversion = Conversion()  # from its own numbers to the environment's
        self._range = Conversion()  # maps ±1 to the action range, as long as there are no action statistics
        self._warns_of_words = True
        self._state_noise = _POSE_NOISE
        self.backbone.requires_grad_(False)
        self.eval()

    @abstractmethod
    def set_steps(self, steps: int) -> None:
        """Set the number of passes of the head that give one chunk."""

    def adapt_to(self, spec: EnvSpec) -> None:
        """Set up the conversion of actions to those of `spec`, or raise if there is none."""
        self.conversion, self._range = self.conventions.conversion(spec), Conversion()
        middle, half = self.conventions.action.scale
        if not self.has_action_statistics and (middle.any() or (half != 1).any()):
            self._range = Conversion(tuple(range(self.width)), tuple(half.tolist()), tuple(middle.tolist()))
        if unknown := self.vocabulary.unknown([task.instruction for task in spec.tasks]):
            self.caveats, self._warns_of_words = (*self.caveats, _unknown_words_warning(unknown)), False

    def run_backbone(self, observation: Observation) -> tuple[Tensor, MiniContext]:
        """Return the estimated poses `[B, LANDMARKS, POSE_SIZE]`, and a context of the state and words alone."""
        device = self.device
        frames = list(frames_on(observation, self.conventions, device).values())
        state = upload(torch.from_numpy(self.conventions.state_vector(observation)), device)
        state = self.normalise_state(state).clamp(-_STATE_BOUND, _STATE_BOUND)
        sentences, rows = (upload(part, device) for part in self.vocabulary.encode(observation.instructions))
        words = torch.zeros(len(sentences), len(self.vocabulary), device=device).scatter_(1, sentences, 1.0)
        words[:, : UNKNOWN + 1] = 0.0
        return self.backbone(frames, state, sentences, rows), MiniContext(state, words[rows])

    @torch.no_grad()
    def encode(self, observation: Observation) -> MiniContext:
        if self._warns_of_words and (unknown := self.vocabulary.unknown(list(set(observation.instructions)))):
            self._warns_of_words = False
            _log.warning(_unknown_words_warning(unknown))
        poses, context = self.run_backbone(observation)
        return replace(context, features=torch.cat([poses.flatten(1), context.features], dim=1))

    def pictures(self, observation: Observation) -> dict[str, Tensor]:
        frames = self.conventions.frames(observation)
        return {key: torch.as_tensor(each).permute(0, 3, 1, 2) / 255 for key, each in frames.items()}

    def normalise_state(self, state: Tensor) -> Tensor:
        return (state - self.state_mean.to(state.device)) / self.state_scale.to(state.device)

    def features(self, context: MiniContext) -> Tensor:
        return torch.cat([context.features, context.words], dim=1)

    def to_env(self, actions: Tensor, context: MiniContext) -> Tensor:
        return self.conversion(self._range(actions * self.action_scale + self.action_mean))

    def from_env(self, actions: Tensor, context: MiniContext) -> Tensor:
        return (self._range.inverse(self.conversion.inverse(actions)) - self.action_mean) / self.action_scale

    def augment(self, context: MiniContext, generator: torch.Generator) -> MiniContext:
        """Add most noise to what the head could memorise from a few demonstrations: the arm's pose and the words.

        Other state fields may be the only sign of the goal, so their noise shrinks as the examples grow in number.
        """
        size, has_arm = self.architecture.state_size, self.conventions.state[:3] == Conventions.state
        arm = [*[_POSE_NOISE] * 6, *[_FINGER_NOISE] * 2][:size] if has_arm else []
        others = [self._state_noise] * (size - len(arm))
        noise = torch.tensor([*_LANDMARK_NOISE * LANDMARKS, *arm, *others])
        features = context.features + noise * torch.randn(context.features.shape, generator=generator)
        kept = torch.rand(context.words.shape, generator=generator) > _WORD_DROPOUT
        return MiniContext(features, context.words * kept)

    def fit_state_statistics(self, observations: Iterable[Observation]) -> None:
        states = np.concatenate([self.conventions.state_vector(each) for each in observations])
        samples = FeatureSamples("state", (), states.astype(np.float64), _MIN_STATE_SCALE, _STATE_BOUND)
        _overwrite_statistics(samples, np.ones(states.shape[1], bool), self.state_mean, self.state_scale)

    def widen_state_statistics(self, motions: Sequence[Motion], spec: EnvSpec) -> None:
        """Measure again each state coordinate in which a demonstrated value would be clamped."""
        states = FeatureSamples.of_states(motions, self.conventions, spec, _STATE_BOUND)
        clamped = states.clamped(self.state_mean.numpy(), self.state_scale.numpy()).any(axis=0)
        _overwrite_statistics(states, clamped, self.state_mean, self.state_scale)

    def fit_statistics(self, motions: Sequence[Motion], spec: EnvSpec) -> None:
        """Measure the statistics that are absent or do not fit the demonstrations, with a caveat for the latter."""
        demonstrated = [self.conversion.inverse(motion.actions) for motion in motions]
        self._state_noise = _POSE_NOISE * min(_FEW_EXAMPLES / sum(map(len, demonstrated)), 1.0)
        actions = FeatureSamples.of_actions(demonstrated, self.conventions, self.action_bound)
        states = FeatureSamples.of_states(motions, self.conventions, spec, _STATE_BOUND)
        if not self.has_action_statistics:
            _overwrite_statistics(actions, np.ones(self.width, bool), self.action_mean, self.action_scale)
            self.has_action_statistics.fill_(True)
            self._range = Conversion()
        for samples, mean, scale in (
            (actions, self.action_mean, self.action_scale),
            (states, self.state_mean, self.state_scale),
        ):
            stored = mean.numpy(), scale.numpy()
            self.caveats += samples.caveats(*stored) + samples.outliers()
            _overwrite_statistics(samples, samples.misfits(*stored), mean, scale)

    def save(self, folder: Path) -> None:
        write_tensors(folder / WEIGHTS, self.state_dict())
        manifest = {
            "kind": self.kind,
            "chunk": self.chunk,
            "denoising_steps": getattr(self, "denoising_steps", 1),
            "conventions": self.conventions.to_dict(),
            "architecture": asdict(self.architecture),
        }
        write_json(folder / MANIFEST, manifest)


def _overwrite_statistics(samples: FeatureSamples, chosen: np.ndarray, mean: Tensor, scale: Tensor) -> None:
    """Set `mean` and `scale` to those of `samples`, in the coordinates where `chosen` is true."""
    measured = samples.measure()
    for stored, name in ((mean, "mean"), (scale, "std")):
        stored[torch.from_numpy(chosen)] = torch.from_numpy(measured[name][chosen]).float()


def _unknown_words_warning(words: Sequence[str]) -> str:
    return f"This mini policy has never seen the words: {', '.join(words)}. It ignores them until `sft` teaches them."


class _Denoiser(MiniPolicy):
    """What the flow and the diffusion head share: an MLP over the context, the noisy actions and the time."""

    capturable = True

    def __init__(self, architecture: MiniArchitecture, conventions: Conventions) -> None:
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

    def __init__(self, architecture: MiniArchitecture, conventions: Conventions) -> None:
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


def seeded_policy(kind: str, architecture: MiniArchitecture, conventions: Conventions) -> MiniPolicy:
    """An untrained policy with the head `kind`, whose weights are the same on every call."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return HEADS[kind](architecture, conventions)


def new_policy(
    specs: Sequence[EnvSpec], horizon: int = MiniArchitecture.horizon, state: tuple[str, ...] | None = None
) -> MiniPolicy:
    """An untrained flow policy for the cameras and words of `specs`. `state` defaults to the arm's fields."""
    spec = specs[0]
    cameras = {role: Camera(role) for role in spec.cameras}
    conventions = Conventions(
        spec.action, cameras, state or arm_state(spec), "positive_x", state_frame=spec.state_frame
    )
    words = sorted({word for each in specs for task in each.tasks for word in split_words(task.instruction)})
    sizes = {role: list(size) for role, size in spec.cameras.items()}
    return seeded_policy(
        MiniFlow.kind, MiniArchitecture(words, sizes, conventions.state_size(spec), horizon), conventions
    )


def with_new_head(policy: MiniPolicy, kind: str) -> MiniPolicy:
    """A policy with the backbone and statistics of `policy`, and an untrained head of this `kind`."""
    other = seeded_policy(kind, policy.architecture, policy.conventions)
    kept = {name: tensor for name, tensor in policy.state_dict().items() if not name.startswith("head.")}
    other.load_state_dict(kept, strict=False)
    return other
