"""`mini`: a frozen backbone that sees, and a head that acts."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from vla_rl.contracts import Conventions, Conversion, EnvSpec, Observation
from vla_rl.policy import MANIFEST, Batch, Motion, Policy, frames_on, upload
from vla_rl.storage import write_json, write_tensors
from vla_rl_policies.mini.backbone import LANDMARKS, SIGHT, Backbone
from vla_rl_policies.mini.words import UNKNOWN, Vocabulary
from vla_rl_policies.statistics import Samples

_log = logging.getLogger("vla_rl")

WEIGHTS = "model.safetensors"
_STATE_BOUND = 5.0
_LEAST_STATE_SCALE = 1e-3
# Augmentation for `sft`, in the features' own units, chosen on `val`.
_SIGHT_NOISE = (0.05, 0.05, 0.05, 0.3, 0.3)
_POSE_NOISE, _FINGER_NOISE, _WORD_DROPOUT = 0.5, 0.05, 0.3
_FEW_EXAMPLES = 100


@dataclass(frozen=True)
class Architecture:
    words: list[str]
    image_sizes: dict[str, list[int]]  # (height, width) by camera role
    state_size: int
    horizon: int = 4
    hidden: int = 256


@dataclass(frozen=True)
class MiniContext(Batch):
    features: Tensor  # [B, F]: what the backbone sees, and the normalised state
    words: Tensor  # [B, V]: which words the instruction holds


class Head(nn.Module):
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
    """All but the meaning of the head's `outputs`, and of the `inputs` that it takes besides the context."""

    kind: str
    action_bound = math.inf  # on what the head can give
    state_mean: Tensor
    state_scale: Tensor
    action_mean: Tensor
    action_scale: Tensor
    has_action_statistics: Tensor

    def __init__(self, architecture: Architecture, conventions: Conventions, inputs: int, outputs: int) -> None:
        super().__init__()
        self.architecture, self.conventions, self.label = architecture, conventions, self.kind
        self.horizon, self.width = architecture.horizon, conventions.action.size
        self.chunk = max(architecture.horizon // 2, 1)
        self.vocabulary = Vocabulary(architecture.words)
        seen = LANDMARKS * SIGHT + architecture.state_size
        self.feature_size = seen + len(self.vocabulary)
        self.backbone = Backbone(len(conventions.cameras), architecture.state_size, len(self.vocabulary))
        self.head = Head(seen + inputs, len(self.vocabulary), outputs, architecture.hidden)
        for name, size in (("state", architecture.state_size), ("action", self.width)):
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_scale", torch.ones(size))
        self.register_buffer("has_action_statistics", torch.tensor(False))
        self.conversion = Conversion()  # from its own numbers to the environment's
        self._range = Conversion()  # stands in for action statistics
        self._warns_of_words = True
        self._state_noise = _POSE_NOISE
        self.backbone.requires_grad_(False)
        self.eval()

    @abstractmethod
    def set_steps(self, steps: int) -> None:
        """How many passes of the head give one chunk."""

    def act_in(self, spec: EnvSpec) -> None:
        """Refuse `spec` unless the actions convert to its numbers. Without statistics, ±1 are the range's ends."""
        self.conversion, self._range = self.conventions.conversion(spec), Conversion()
        middle, half = self.conventions.action.scale
        if not self.has_action_statistics and (middle.any() or (half != 1).any()):
            self._range = Conversion(tuple(range(self.width)), tuple(half.tolist()), tuple(middle.tolist()))
        if unknown := self.vocabulary.unknown([task.instruction for task in spec.tasks]):
            self.caveats, self._warns_of_words = (*self.caveats, _never_seen(unknown)), False

    def look(self, observation: Observation) -> tuple[Tensor, MiniContext]:
        """The backbone's estimate `[B, LANDMARKS, SIGHT]`, and the context without it."""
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
            _log.warning(_never_seen(unknown))
        sight, context = self.look(observation)
        return replace(context, features=torch.cat([sight.flatten(1), context.features], dim=1))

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
        """Blur most what a few demonstrations would let the head memorise: the arm's pose, and the words.

        Any other state may be all that tells the goal, so its blur shrinks as the examples grow many.
        """
        size, has_arm = self.architecture.state_size, self.conventions.state[:3] == Conventions.state
        arm = [*[_POSE_NOISE] * 6, *[_FINGER_NOISE] * 2][:size] if has_arm else []
        others = [self._state_noise] * (size - len(arm))
        noise = torch.tensor([*_SIGHT_NOISE * LANDMARKS, *arm, *others])
        features = context.features + noise * torch.randn(context.features.shape, generator=generator)
        kept = torch.rand(context.words.shape, generator=generator) > _WORD_DROPOUT
        return MiniContext(features, context.words * kept)

    def fit_state_statistics(self, observations: Iterable[Observation]) -> None:
        states = np.concatenate([self.conventions.state_vector(each) for each in observations])
        samples = Samples("state", (), states.astype(np.float64), _LEAST_STATE_SCALE, _STATE_BOUND)
        _take(samples, np.ones(states.shape[1], bool), self.state_mean, self.state_scale)

    def widen_state_statistics(self, motions: Sequence[Motion], spec: EnvSpec) -> None:
        """Measure again each coordinate of which a demonstrated value would be clamped."""
        states = Samples.of_states(motions, self.conventions, spec, _STATE_BOUND)
        clamped = states.clamped(self.state_mean.numpy(), self.state_scale.numpy()).any(axis=0)
        _take(states, clamped, self.state_mean, self.state_scale)

    def fit_statistics(self, motions: Sequence[Motion], spec: EnvSpec) -> None:
        """Measure those that are absent or do not fit, and say which."""
        taught = [self.conversion.inverse(motion.actions) for motion in motions]
        self._state_noise = _POSE_NOISE * min(_FEW_EXAMPLES / sum(map(len, taught)), 1.0)
        actions = Samples.of_actions(taught, self.conventions, self.action_bound)
        states = Samples.of_states(motions, self.conventions, spec, _STATE_BOUND)
        if not self.has_action_statistics:
            _take(actions, np.ones(self.width, bool), self.action_mean, self.action_scale)
            self.has_action_statistics.fill_(True)
            self._range = Conversion()
        for samples, mean, scale in (
            (actions, self.action_mean, self.action_scale),
            (states, self.state_mean, self.state_scale),
        ):
            stored = mean.numpy(), scale.numpy()
            self.caveats += samples.caveats(*stored) + samples.outliers()
            _take(samples, samples.misfits(*stored), mean, scale)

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


def _take(samples: Samples, chosen: np.ndarray, mean: Tensor, scale: Tensor) -> None:
    """Overwrite the `chosen` coordinates with what is measured."""
    measured = samples.measure()
    for stored, name in ((mean, "mean"), (scale, "std")):
        stored[torch.from_numpy(chosen)] = torch.from_numpy(measured[name][chosen]).float()


def _never_seen(words: Sequence[str]) -> str:
    return f"This mini policy has never seen the words: {', '.join(words)}. It ignores them until `sft` teaches them."
