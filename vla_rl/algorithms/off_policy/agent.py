"""What an off-policy algorithm acts with: a small actor network and its inputs, mostly on top of a base policy."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.algorithms.off_policy.critics import Critics, new_head
from vla_rl.config.arguments import TARGET, as_argument
from vla_rl.config.groups import is_shipped
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import Array, Camera, Conventions, Conversion, EnvSpec, InputError, Observation
from vla_rl.policy import MANIFEST, Agent, Batch, Memory, PolicyConfig
from vla_rl.sampling.base import Rngs, SamplerConfig
from vla_rl.sampling.deployment import SampledPolicy, deploy
from vla_rl.storage import write_json, write_tensors

_TOOL = {"eef_pos", "eef_quat", "finger_pos"}
# The least scale of each, in N, N·m, and m/s or rad/s. A warm-up without contact shows only the sensor's noise, and
# against that every later contact would look alike.
CONTACT_SCALES = {"eef_force": 2.0, "eef_torque": 0.3, "eef_vel": 0.02}


_KEYPOINTS = 32
_SMALLEST_SCALE = 0.01  # of an input that hardly varied during the warm-up
_INPUT_LIMIT = 10.0  # standard deviations


BASE = "base"
"""The base policy's folder within the agent's."""


KIND = "off_policy"
WEIGHTS = "actor.safetensors"
_AGENTS_KEYS = ("path", "best_of")  # the `policy.*` keys that are not meant for the base


@dataclass(frozen=True)
class EncodedObservation(Batch):
    """All that replay keeps of an observation."""

    vector: Tensor  # [B, F]: a frozen encoder's features, or the state and which instruction it is
    frames: Tensor  # uint8 [B, cameras, H, W, 3]; with a frozen encoder there are no cameras
    base: Tensor  # [B, D]: what the base policy would do, for a residual; else [B, 0]


@dataclass(frozen=True)
class InputSpec:
    """What the networks read. With `frozen` that is the base policy's features, and the last three fields are empty."""

    frozen: bool
    vector_size: int
    cameras: tuple[str, ...] = ()
    frame_size: tuple[int, int] = (0, 0)
    instructions: tuple[str, ...] = ()

    @classmethod
    def own(cls, spec: EnvSpec, image_size: int, task_state: bool = True) -> "InputSpec":
        instructions = tuple(dict.fromkeys(task.instruction for task in spec.tasks))
        height, width = (
            min(max((size[axis] for size in spec.cameras.values()), default=0), image_size) for axis in (0, 1)
        )
        size = own_conventions(spec, task_state).state_size(spec)
        size += len(instructions) if len(instructions) > 1 else 0
        return cls(False, size, tuple(spec.cameras), (height, width), instructions)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "InputSpec":
        tuples: dict[str, Any] = {key: tuple(values[key]) for key in ("cameras", "frame_size", "instructions")}
        return cls(**values | tuples)

    def read(self, observation: Observation, conventions: Conventions, device: torch.device) -> EncodedObservation:
        """Return the state, the instruction and the shrunken frames, for a trained encoder."""
        choices = self.instructions if len(self.instructions) > 1 else ()  # one task may be worded in any way
        named = np.array([[text == known for known in choices] for text in observation.instructions])
        parts = [conventions.state_vector(observation), named] if conventions.state else [named]
        numbers = from_features(torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.float32)).to(device))
        frames = [self._shrink(observation.images[role], device) for role in self.cameras]
        return replace(numbers, frames=torch.stack(frames, dim=1)) if frames else numbers

    def _shrink(self, frames: Array, device: torch.device) -> Tensor:
        pixels = torch.as_tensor(frames, device=device)
        if tuple(pixels.shape[1:3]) == self.frame_size:
            return pixels
        shrunk = functional.interpolate(pixels.permute(0, 3, 1, 2).float(), self.frame_size, mode="area")
        return shrunk.round().byte().permute(0, 2, 3, 1)


def least_scales(conventions: Conventions, spec: EnvSpec) -> list[float]:
    """Return the least scale of each number of the state, with which a trained encoder's vector begins."""
    sizes = {name: replace(conventions, state=(name,)).state_size(spec) for name in conventions.state}
    return [CONTACT_SCALES.get(name, 0.0) for name, size in sizes.items() for _ in range(size)]


def from_features(features: Tensor) -> EncodedObservation:
    rows = len(features)
    return EncodedObservation(
        features, features.new_zeros((rows, 0, 0, 0, 3), dtype=torch.uint8), features.new_zeros((rows, 0))
    )


def own_conventions(spec: EnvSpec, task_state: bool = True) -> Conventions:
    """Every camera and all the state, but for the arm's joints where the tool's pose and fingers are given."""
    cameras, state = {role: Camera(role) for role in spec.cameras}, tuple(spec.state)
    if set(state) >= _TOOL:
        others = [name for name in state if name not in {*_TOOL, "joint_pos", "gripper_pos"}]
        state = (*Conventions.state, *others) if task_state else Conventions.state
    return Conventions(spec.action, cameras, state, "positive_x", state_frame=spec.state_frame)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Networks that are built within start from weights that `seed` decides."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class CameraEncoder(nn.Module):
    """One camera: three convolutions, and where each channel of the last responds (a spatial softmax)."""

    size = 2 * _KEYPOINTS

    def __init__(self) -> None:
        super().__init__()
        self.maps = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, _KEYPOINTS, 1),
        ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        for layer in self.maps[::2]:
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, frames: Tensor) -> Tensor:
        """uint8 `[B, H, W, 3]` to `[B, size]`."""
        maps = self.maps(frames.permute(0, 3, 1, 2).float().mul_(1 / 64).sub_(2.0))
        grid = torch.cartesian_prod(*(torch.linspace(-3, 3, n, device=maps.device) for n in maps.shape[2:]))
        return (grid.T @ maps.permute(0, 2, 3, 1).flatten(1, 2).softmax(dim=1)).flatten(1)


class Encoder(nn.Module):
    """Shared by the actor and the critics, and trained by the critics alone."""

    mean: Tensor
    scale: Tensor
    least_scale: Tensor

    def __init__(self, inputs: InputSpec, base_size: int) -> None:
        super().__init__()
        self.eyes = nn.ModuleList(CameraEncoder() for _ in inputs.cameras)
        self.vector_size = inputs.vector_size
        self.size = inputs.vector_size + base_size + CameraEncoder.size * len(self.eyes)
        self.register_buffer("mean", torch.zeros(inputs.vector_size + base_size))
        self.register_buffer("scale", torch.ones(inputs.vector_size + base_size))
        self.register_buffer("least_scale", torch.full_like(self.scale, _SMALLEST_SCALE), persistent=False)

    def require_scales(self, least: list[float]) -> None:
        """Keep the scales of the first inputs at or above `least`."""
        self.least_scale[: len(least)].clamp_(min=self.scale.new_tensor(least))

    def fit(self, vectors: Tensor, bases: Tensor) -> None:
        numbers = torch.cat([vectors, bases], dim=1)
        self.mean.copy_(numbers.mean(dim=0))
        self.scale.copy_(numbers.std(dim=0, correction=0)).clamp_(min=self.least_scale)

    def forward(self, encoded: EncodedObservation) -> Tensor:
        """Features `[B, size]`."""
        numbers = (torch.cat([encoded.vector, encoded.base], dim=1) - self.mean) / self.scale
        seen = [eye(encoded.frames[:, camera]) for camera, eye in enumerate(self.eyes)]
        return torch.cat([numbers.clamp(-_INPUT_LIMIT, _INPUT_LIMIT), *seen], dim=1)


@dataclass
class _Settings:
    policy: PolicyConfig
    sampler: SamplerConfig


@dataclass
class _Path:
    policy: PolicyConfig


@dataclass(frozen=True)
class FrozenPolicy:
    """The base policy beneath an agent, and how to load it again."""

    agent: Agent
    settings: dict[str, Any]  # what its saved folder does not say: the sampler's keys, and those of a user's class

    @classmethod
    def load(cls, policy: PolicyConfig, sampler: SamplerConfig, spec: EnvSpec, device: torch.device) -> "FrozenPolicy":
        settings = to_values(_Settings(policy, sampler))
        settings["policy"]["path"] = None
        if is_shipped("policy", settings["policy"][TARGET]):
            del settings["policy"]
        return cls(deploy(policy.load(spec, device), sampler), settings)

    @classmethod
    def reload(
        cls, folder: Path, settings: dict[str, Any], outer: PolicyConfig, spec: EnvSpec, device: torch.device
    ) -> "FrozenPolicy":
        """`outer` are the settings of the agent above it, which are meant for the base."""
        given = {key: value for key, value in asdict(outer).items() if value is not None and key not in _AGENTS_KEYS}
        arguments = [as_argument("policy.path", folder), *(f"policy.{key}={value}" for key, value in given.items())]
        by_kind = {} if "policy" in settings else to_values(load_settings(_Path, arguments))
        stored = load_settings(_Settings, arguments, settings | by_kind)
        return cls.load(stored.policy, stored.sampler, spec, device)


@dataclass(frozen=True)
class AgentSpec:
    """All that defines an agent, besides its base policy and its weights."""

    conventions: Conventions
    inputs: InputSpec
    hidden: int
    acting: dict[str, Any]  # what the algorithm's own agent adds, such as bounds


@dataclass(frozen=True)
class Circumstances:
    """What training knows of B episodes besides their observations. A deployed agent knows none of it."""

    time_left: Tensor | None = None  # [B]: as a share of the step limit
    by_actor: Tensor | None = None  # [B]: whether the actor plays it, and not the base
    affine: Tensor | None = None  # [B, P]: a residual's


DEPLOYED = Circumstances()


@dataclass(frozen=True)
class AgentInput:
    """An observation as an agent has prepared it for `choose` and `execute`."""

    encoded: EncodedObservation
    context: Batch | None  # the base's, if it has had to encode the observation
    queues: Sequence[Any] = ()  # what a residual keeps of each episode
    affine: Tensor | None = None  # [B, P]: a residual's, while it explores
    kept: Batch | None = None  # what `Policy.encode` gave, if the policy itself learns from this observation


class ActorNetwork(nn.Module):
    """All of an agent that learns, and all that `ActorCritic` needs of it."""

    trained: Tensor
    critics: Critics  # their slow copies, only where the agent can choose among chunks by them

    def __init__(self, encoder: Encoder, hidden: int, choices: int, outputs: int) -> None:
        super().__init__()
        self.choices = choices
        self.encoder, self.head = encoder, new_head(encoder.size, hidden, outputs)
        self.register_buffer("trained", torch.tensor(False))


class OffPolicyAgent(Agent):
    """observation -> `observe` -> input -> `network` -> choice `[B, choices]` in [-1, 1] -> `execute` -> chunk"""

    algorithm: ClassVar[str]
    learns_from_people: ClassVar[bool] = True  # whether a person's action is a choice that it could have made
    sees_time_left: ClassVar[bool] = False  # if its critics do, the step limit is a true ending
    chunk = 1
    best_of = 1  # the chunks that it samples, of which it executes the one that its critics value most

    def __init__(
        self, agent_spec: AgentSpec, base: FrozenPolicy | None, choices: int, outputs: int, base_size: int = 0
    ) -> None:
        super().__init__()
        self.agent_spec, self.conventions, self.choices = agent_spec, agent_spec.conventions, choices
        self.network = ActorNetwork(Encoder(agent_spec.inputs, base_size), agent_spec.hidden, choices, outputs)
        self.label, self._source = self.algorithm, base
        self.conversion = Conversion()  # to the numbers of another environment than the one it learnt in
        self.watchdog: Callable[[], None] | None = None  # raises if acting must stop
        if base is not None:
            self.base = base.agent
            self.conventions = self.conventions.trained_in(self.base.conventions)
            self.label = f"{self.algorithm} over {self.base.label}"
            self.history, self.caveats = self.base.history, self.base.caveats

    @torch.no_grad()
    def act(self, observation: Observation, memories: Sequence[Memory]) -> np.ndarray:
        self.require_fit_to_act()
        given = self.observe(observation, memories)
        return self.conversion(self.execute(given, self.choose(given.encoded, None)))

    @torch.no_grad()
    def observe(
        self, observation: Observation, memories: Sequence[Memory], known: Circumstances = DEPLOYED
    ) -> AgentInput:
        """Call it once for each observation of an episode, in order."""
        inputs = self.agent_spec.inputs
        if not inputs.frozen:
            return AgentInput(inputs.read(observation, self.conventions, self.device), None)
        context = self.open_base.look(observation)
        return AgentInput(from_features(self.open_base.policy.features(context)), context)

    def explore(self, given: AgentInput, rngs: Rngs, noise_scales: Sequence[float], by_actor: Tensor | None) -> Tensor:
        """Return the choice `[B, choices]` while exploring. Each row has its generator, and a factor on its noise."""
        pairs = zip(noise_scales, rngs, strict=True)
        noise = np.stack([scale * rng.standard_normal(self.choices, np.float32) for scale, rng in pairs])
        return self.choose(given.encoded, torch.from_numpy(noise).to(self.device), by_actor)

    @abstractmethod
    def choose(self, encoded: EncodedObservation, noise: Tensor | None, by_actor: Tensor | None = None) -> Tensor:
        """Return the network's choice `[B, choices]` as deployed or, given `noise` of that shape, while exploring.

        A row that is not `by_actor` `[B]` leaves the network out, if there is a base.
        """

    @abstractmethod
    def execute(self, given: AgentInput, choice: Tensor) -> np.ndarray:
        """Return the environment's actions `[B, C, D]` for `choice`."""

    def as_choice(self, choice: Tensor, executed: Tensor) -> Tensor:
        """Return the choice that the critics learn about, given the actions `[B, C, D]` that were `executed`."""
        return executed[:, 0]

    @property
    def changed(self) -> bool:
        """Whether it is deployed otherwise than before it had learnt."""
        return bool(self.network.trained)

    def choose_among(self, chunks: int) -> None:
        """Set `best_of`. A black box is refused, since asking it twice about one observation may confuse it."""
        if chunks > 1 and not isinstance(self.base, SampledPolicy):
            raise InputError(f"best_of={chunks} samples the base many times, and {self.base.label} is a black box.")
        self.best_of = chunks

    def adapt_to(self, demonstrated: Tensor) -> None:
        """See the demonstrations' actions `[N, D]`, before anything is played."""

    @contextmanager
    def offline(self) -> Iterator[None]:
        """Within, `observe` is given recorded observations, which do not come in real time."""
        yield

    def require_fit_to_act(self) -> None:
        if self.watchdog is not None:
            self.watchdog()

    @property
    def open_base(self) -> SampledPolicy:
        assert isinstance(self.base, SampledPolicy), "a black box is refused where its network is needed"
        return self.base

    @property
    def device(self) -> torch.device:
        return self.network.trained.device

    def given(self) -> Mapping[str, Tensor]:
        """Not the network: how its random start rounds depends on the processor, and a checkpoint holds it whole."""
        return {} if self._source is None else self.base.state_dict()

    def learned(self) -> Mapping[str, Tensor]:
        return self.network.state_dict()

    def save(self, folder: Path) -> None:
        if self._source is not None:
            (folder / BASE).mkdir()
            self.base.save(folder / BASE)
        self._save_network(folder)

    def _save_network(self, folder: Path) -> None:
        write_tensors(folder / WEIGHTS, self.learned())
        base = self._source and self._source.settings
        described = asdict(self.agent_spec)
        described["senses"] = described.pop("inputs")  # its name in format version 1
        write_json(folder / MANIFEST, {"kind": KIND, "algorithm": self.algorithm, **described, "base": base})
