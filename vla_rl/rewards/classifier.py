"""A success classifier: what it reads of an observation, its network, and the folder that stores it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vla_rl.contracts import Array, EnvSpec, InputError, Observation, unknown
from vla_rl.rewards.base import SuccessDetector
from vla_rl.storage import (
    check_tensors,
    damaged,
    read_json,
    read_tensors,
    replacing,
    user_path,
    write_json,
    write_tensors,
)

NO_INSTRUCTION = ""  # the instruction of labels that state none


_CHANNELS, _GRID, _SEEN, _TASK, _HIDDEN = 32, 4, 64, 32, 128
_LEAST_SPREAD = 1e-3  # metres or radians: what hardly moved in the labels is not magnified without bound


FOLDER = "classifier"  # in a run's folder
_DESCRIPTION, _WEIGHTS = "classifier.json", "model.safetensors"
_AT_ONCE = 128


@dataclass(frozen=True)
class ClassifierBatch:
    frames: Tensor  # uint8 [B, cameras, S, S, 3]
    state: Tensor  # [B, n]
    tasks: Tensor  # [B]: places in `ClassifierInputs.instructions`


@dataclass(frozen=True)
class ClassifierInputs:
    """What a classifier reads, and the instructions that it knows."""

    cameras: Sequence[str]
    image_size: int
    state: Mapping[str, int]
    instructions: Sequence[str]

    def check(self, spec: EnvSpec) -> None:
        """Refuse an environment that lacks something of this, or that has a task which the labels did not show."""
        problems = [
            f"it looks through the camera '{role}', and there is only {', '.join(spec.cameras) or 'state'}"
            for role in self.cameras
            if role not in spec.cameras
        ]
        for name, size in self.state.items():
            if spec.state.get(name) != size:
                found = f"has size {spec.state[name]}" if name in spec.state else "is missing"
                problems.append(f"it reads the state field '{name}' of size {size}, which {found}")
        asked = list(dict.fromkeys(task.instruction for task in spec.tasks))
        if self._has_no_instruction and len(asked) > 1:
            problems.append(f"its labels had no instruction.txt, so it cannot tell {len(asked)} tasks apart")
        elif not self._has_no_instruction and (new := [text for text in asked if text not in self.instructions]):
            problems.append(f"it does not know {_quoted(new)}, only {_quoted(self.instructions)}")
        if problems:
            raise InputError(
                f"The classifier at reward.path does not fit {spec.simulator}/{spec.suite}: {'; '.join(problems)}. "
                "Choose other sim.tasks, or train one for this environment with `vla-rl classifier`."
            )

    def shrink(self, seen: Observation) -> Observation:
        """Return no more of the observation than a classifier reads, on the host."""
        images = {role: resized(seen.images[role], self.image_size) for role in self.cameras}
        return Observation(images, {name: seen.state[name] for name in self.state}, seen.instructions).on_host()

    def batch(self, observation: Observation, device: torch.device) -> ClassifierBatch:
        frames = [resized(observation.images[role], self.image_size).to(device) for role in self.cameras]
        fields = [np.zeros((len(observation), 0)), *(observation.state[name] for name in self.state)]
        return ClassifierBatch(
            torch.stack(frames, dim=1),
            torch.tensor(np.concatenate(fields, axis=1), dtype=torch.float32, device=device),
            torch.tensor([self._place(text) for text in observation.instructions], device=device),
        )

    @property
    def _has_no_instruction(self) -> bool:
        return list(self.instructions) == [NO_INSTRUCTION]

    def _place(self, instruction: str) -> int:
        if self._has_no_instruction:
            return 0
        if instruction not in self.instructions:
            raise unknown("instruction for the classifier", instruction, self.instructions)
        return self.instructions.index(instruction)


def resized(frames: Array, size: int) -> Tensor:
    """Resize uint8 `[B, H, W, 3]` to `[B, size, size, 3]`, on its own device. Labels and live frames both pass here."""
    frames = torch.from_numpy(frames.copy()) if isinstance(frames, np.ndarray) else frames
    if frames.shape[1:3] == (size, size):
        return frames
    planes = functional.interpolate(frames.permute(0, 3, 1, 2).float(), (size, size), mode="bilinear", antialias=True)
    return planes.round().to(torch.uint8).permute(0, 2, 3, 1).contiguous()


def _quoted(texts: Sequence[str]) -> str:
    return ", ".join(f"'{text}'" for text in texts[:6]) + (f" and {len(texts) - 6} more" if len(texts) > 6 else "")


def _convolution(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class _CameraEncoder(nn.Module):
    """One camera. The task scales and shifts the channels halfway (FiLM, Perez et al. 2018)."""

    def __init__(self) -> None:
        super().__init__()
        self.early = nn.Sequential(_convolution(3, 16, 4), _convolution(16, _CHANNELS, 3))
        self.film = nn.Linear(_TASK, 2 * _CHANNELS)
        self.late = nn.Sequential(
            _convolution(_CHANNELS, _CHANNELS, 3),
            _convolution(_CHANNELS, _CHANNELS, 3),
            nn.AdaptiveMaxPool2d(_GRID),
            nn.Flatten(),
            nn.Linear(_CHANNELS * _GRID**2, _SEEN),
            nn.ReLU(),
        )

    def forward(self, frames: Tensor, task: Tensor) -> Tensor:
        maps = self.early(frames.permute(0, 3, 1, 2).float() / 127.5 - 1)
        scale, shift = self.film(task)[..., None, None].chunk(2, dim=1)
        return self.late(maps * (1 + scale) + shift)


class ClassifierNetwork(nn.Module):
    state_mean: Tensor
    state_spread: Tensor

    def __init__(self, inputs: ClassifierInputs, seed: int = 0) -> None:
        super().__init__()
        state = sum(inputs.state.values())
        self.register_buffer("state_mean", torch.zeros(state))
        self.register_buffer("state_spread", torch.ones(state))
        with torch.random.fork_rng(devices=[]):  # loading a classifier must not change a run's random numbers
            torch.default_generator.manual_seed(seed)
            self.tasks = nn.Embedding(len(inputs.instructions), _TASK)
            self.eyes = nn.ModuleList(_CameraEncoder() for _ in inputs.cameras)
            self.head = nn.Sequential(
                nn.Linear(len(inputs.cameras) * _SEEN + state + _TASK, _HIDDEN),
                nn.ReLU(),
                nn.Linear(_HIDDEN, _HIDDEN),
                nn.ReLU(),
                nn.Linear(_HIDDEN, 1),
            )

    def standardise(self, state: Tensor) -> None:
        """Normalise later states by the mean and the deviation of `state` `[N, n]`."""
        self.state_mean.copy_(state.mean(dim=0))
        self.state_spread.copy_((state - self.state_mean).square().mean(dim=0).sqrt().clamp(min=_LEAST_SPREAD))

    def forward(self, batch: ClassifierBatch) -> Tensor:
        """Return the logits `[B]` of success."""
        task = self.tasks(batch.tasks)
        seen = [eye(batch.frames[:, camera], task) for camera, eye in enumerate(self.eyes)]
        state = (batch.state - self.state_mean) / self.state_spread
        return self.head(torch.cat([*seen, state, task], dim=1))[:, 0]


@dataclass(frozen=True)
class Classifier(SuccessDetector):
    inputs: ClassifierInputs
    network: ClassifierNetwork  # in evaluation mode, so that a verdict does not depend on the rest of its batch
    threshold: float = 0.5

    @torch.no_grad()
    def probabilities(self, observation: Observation) -> np.ndarray:
        """Return `[B]` in float64, since float32 rounds a confident answer to 1. Frames may have any size."""
        rows, device = range(len(observation)), self.network.state_mean.device
        parts = (observation.take(rows[start : start + _AT_ONCE]) for start in rows[::_AT_ONCE])
        logits = torch.cat([self.network(self.inputs.batch(part, device)) for part in parts])
        return logits.cpu().double().sigmoid().numpy()

    def verdicts(self, observation: Observation) -> np.ndarray:
        return self.probabilities(observation) > self.threshold

    def save(self, folder: Path) -> None:
        with replacing(folder) as aside:
            write_json(aside / _DESCRIPTION, {"threshold": self.threshold, "inputs": asdict(self.inputs)})
            write_tensors(aside / _WEIGHTS, self.network.state_dict())

    @classmethod
    def load(cls, path: str, device: torch.device, threshold: float | None = None) -> "Classifier":
        """Load it from its own folder or its run's. `threshold` replaces the stored one."""
        given = user_path(path)
        folder = next((each for each in (given, given / FOLDER) if (each / _DESCRIPTION).is_file()), None)
        if folder is None:
            found = f"holds no {_DESCRIPTION}" if given.is_dir() else "is not a folder"
            raise InputError(f"reward.path={given} {found}. Name the run.dir of `vla-rl classifier`.")
        values = read_json(folder / _DESCRIPTION, "threshold", "inputs")
        try:
            inputs, stored = ClassifierInputs(**values["inputs"]), float(values["threshold"])
            network = ClassifierNetwork(inputs)
        except (AttributeError, TypeError, ValueError) as error:
            raise damaged(folder / _DESCRIPTION, error) from error
        if not 0 < stored < 1:
            raise damaged(folder / _DESCRIPTION, f"its threshold {stored} is not between 0 and 1")
        weights = read_tensors(folder / _WEIGHTS)
        check_tensors(folder / _WEIGHTS, weights, network.state_dict())
        network.load_state_dict(weights)
        return cls(inputs, network.to(device).eval(), stored if threshold is None else threshold)
