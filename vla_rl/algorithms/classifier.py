"""Training a classifier as HIL-SERL does (Luo et al. 2024): balanced batches, random shifts, cross-entropy."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vla_rl.algorithms.base import Algorithm, StateDict
from vla_rl.algorithms.optimizer import GuardedAdam
from vla_rl.contracts import Observation, RunError, derive_seed
from vla_rl.rewards.classifier import Classifier, ClassifierBatch, ClassifierInputs, ClassifierNetwork
from vla_rl.rewards.labels import ClassifierConfig, Labelled

_MINE_EVERY, _MINED_FROM, _HARD = 100, 4096, 1 / 16  # steps; failure frames scored; the share of them kept
_MISTOLD = 1 / 4  # of a batch's failures
_SHIFT = 1 / 32  # of the frame's side, each way
_WEIGHT_DECAY = 0.05


class Batches:
    """The first half of a batch shows success.

    Some of the rest are successes that are told another task's instruction. The others come equally from all
    failures and from the hard ones, since most frames of an episode are too far from success to teach anything.
    """

    def __init__(self, episodes: Sequence[Labelled], inputs: ClassifierInputs, config: ClassifierConfig) -> None:
        self._episodes, self._inputs, self._half = episodes, inputs, config.batch_size // 2
        self._successes = _places([episode.success for episode in episodes])
        self.hard = self._failures = _places([~episode.success for episode in episodes])
        self._mistold = _MISTOLD if config.exclusive_tasks and len(inputs.instructions) > 1 else 0.0

    def mine(self, classifier: Classifier, rng: np.random.Generator) -> None:
        """The hard failures become those of a random sample that `classifier` takes most for successes."""
        sample = rng.permutation(self._failures)[:_MINED_FROM]
        parts = np.array_split(sample, -(-len(sample) // (2 * self._half)))
        order = np.argsort(-np.concatenate([classifier.probabilities(self._frames(part)) for part in parts]))
        self.hard = sample[order[: math.ceil(_HARD * len(sample))]]

    def draw(self, device: torch.device, rng: np.random.Generator) -> tuple[ClassifierBatch, Tensor]:
        """Return a batch, and its labels `[B]`."""
        half, tasks = self._half, len(self._inputs.instructions)
        mistold, plain, hard = rng.multinomial(half, [self._mistold, *[(1 - self._mistold) / 2] * 2])
        drawn = ((self._successes, half + mistold), (self._failures, plain), (self.hard, hard))
        batch = self._inputs.batch(self._frames(np.concatenate([rng.choice(*each) for each in drawn])), device)
        onward = np.zeros(2 * half, np.int64)
        onward[half : half + mistold] = 1 + rng.choice(tasks - 1, mistold)
        told = (batch.tasks + torch.from_numpy(onward).to(device)) % tasks
        labels = (torch.arange(2 * half, device=device) < half).float()
        return replace(batch, frames=shifted(batch.frames, rng), tasks=told), labels

    def _frames(self, places: np.ndarray) -> Observation:
        return Observation.concat([self._episodes[number].frames.take([time]) for number, time in places])


def shifted(frames: Tensor, rng: np.random.Generator) -> Tensor:
    """Each picture of `[B, cameras, S, S, 3]` moved by its own few pixels, with its edges repeated."""
    pictures, size = frames.flatten(0, 1), frames.shape[2]
    reach = max(round(_SHIFT * size), 1)
    edged = (torch.arange(-reach, size + reach, device=frames.device)).clamp(0, size - 1)
    padded = pictures.index_select(1, edged).index_select(2, edged)
    corners = rng.integers(2 * reach + 1, size=(len(pictures), 2)).tolist()
    crops = [picture[y : y + size, x : x + size] for picture, (y, x) in zip(padded, corners, strict=True)]
    return torch.stack(crops).view(frames.shape)


class ClassifierTraining(Algorithm):
    """An iteration is one step. It trains `network`, and leaves it in evaluation mode after each."""

    def __init__(
        self,
        network: ClassifierNetwork,
        episodes: Sequence[Labelled],
        inputs: ClassifierInputs,
        config: ClassifierConfig,
        seed: int,
    ) -> None:
        self._network, self._inputs, self._config, self._seed = network, inputs, config, seed
        self._device, self._batches = network.state_mean.device, Batches(episodes, inputs, config)
        if inputs.state:
            fields = [np.concatenate([episode.frames.state[name] for episode in episodes]) for name in inputs.state]
            network.standardise(torch.tensor(np.concatenate(fields, axis=1), dtype=torch.float32, device=self._device))
        self._optimizer = GuardedAdam(dict(network.named_parameters()), math.inf, _WEIGHT_DECAY)
        network.eval()

    def update(self, data: None, iteration: int) -> dict[str, float]:
        config, rng = self._config, np.random.default_rng(derive_seed("batches", self._seed, iteration))
        if iteration and iteration % _MINE_EVERY == 0:
            self._batches.mine(Classifier(self._inputs, self._network), rng)
        batch, labels = self._batches.draw(self._device, rng)
        loss = functional.binary_cross_entropy_with_logits(self._network.train()(batch), labels)
        self._network.eval()
        loss.backward()
        rate = config.learning_rate * (1 + math.cos(math.pi * iteration / config.steps)) / 2
        if self._optimizer.step(loss.item(), rate) is None:
            raise RunError("The classifier's loss is not finite. Lower classifier.learning_rate, or check the state.")
        return {"loss": loss.item()}

    def weights(self) -> Mapping[str, Tensor]:
        return self._network.state_dict()

    def state_dict(self) -> StateDict:
        mined = {"hard": torch.tensor(self._batches.hard)}
        return {"optimizer": self._optimizer.state_dict(), "batches": mined}

    def load_state_dict(self, state: StateDict) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._batches.hard = state["batches"]["hard"].numpy().copy()


def _places(flags: Sequence[np.ndarray]) -> np.ndarray:
    """(episode, time) `[N, 2]` of the flagged frames."""
    return np.array([(number, time) for number, each in enumerate(flags) for time in np.flatnonzero(each)])
