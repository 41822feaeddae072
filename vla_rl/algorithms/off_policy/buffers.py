"""A run's two replays, its own episodes and the demonstrations, and batches that mix them."""

import logging
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.algorithms.off_policy.experience import Experience
from vla_rl.algorithms.off_policy.replay import Replay, Transitions
from vla_rl.contracts import InputError
from vla_rl.policy.batch import concatenate
from vla_rl.storage import read_json, replacing, without_advice, write_json

_INDEX = "index.json"
_OVERSAMPLING = 4  # a person's step is drawn at most about so many times more, for each draw of an ordinary step


class ReplayBuffers:
    """Constructing it writes nothing, and it takes no memory until something is admitted."""

    def __init__(self, config: OffPolicyConfig, folder: Path, learns_from_people: bool) -> None:
        self._config, self._learns_from_people = config, learns_from_people
        self.online = self._replay_of(folder / "episodes", config.replay_steps)
        self.demonstrations: Replay | None = None
        self._folder = folder / "demonstrations"

    def demonstrated_rows(self) -> int | None:
        """How many observations the stored demonstrations have, if they are stored and whole."""
        if not self._folder.is_dir():
            return None
        try:
            index = read_json(self._folder / _INDEX, "episodes", "rows")
            faults = self._replay_of(self._folder, 0).faults(range(index["episodes"]))
        except InputError as error:
            faults = [without_advice(error)]
        if faults:
            logging.getLogger("vla_rl").warning("Note: %s The demonstrations are read from data.path again.", faults[0])
            return None
        return index["rows"]

    def demonstrated_actions(self) -> Tensor:
        """`[N, D]`, of the stored demonstrations."""
        stored, count = self._replay_of(self._folder, 0), read_json(self._folder / _INDEX, "episodes")["episodes"]
        return torch.cat([Experience.read(stored.path(number)).executed[:, 0] for number in range(count)])

    def store_demonstrations(self, episodes: Iterable[Experience], rows: int) -> None:
        with replacing(self._folder) as aside:
            writing, count = self._replay_of(aside, 0), 0
            for count, episode in enumerate(episodes, start=1):
                writing.store(count - 1, episode)
            write_json(aside / _INDEX, {"episodes": count, "rows": rows})

    def admit_demonstrations(self) -> None:
        if self.demonstrations is None and self._folder.is_dir():
            index = read_json(self._folder / _INDEX, "episodes", "rows")
            self.demonstrations = self._replay_of(self._folder, index["rows"])
            self.demonstrations.restore(0, index["episodes"])

    def draw(self, size: int, generator: torch.Generator) -> Transitions:
        """Up to half from what people did: demonstrations and interventions alike (RLPD, HIL-SERL).

        Demonstrations fill that half. Interventions take a share of it that grows with their number.
        """
        shown, guided = self.demonstrations.steps if self.demonstrations else 0, self.online.guided
        if not shown + guided:
            return self.online.draw(size, generator)
        parts = [self.online.draw(size - size // 2, generator)]
        pool = max(shown + guided, self.online.steps / _OVERSAMPLING)
        from_guided = int((torch.rand(size // 2, generator=generator) * pool < guided).sum())
        if from_guided:
            parts.append(self.online.draw_guided(from_guided, generator))
        if from_guided < size // 2:
            parts.append((self.demonstrations or self.online).draw(size // 2 - from_guided, generator))
        return concatenate(parts)

    def numbers(self) -> tuple[Tensor, Tensor]:
        vectors, bases = zip(*(each.numbers() for each in (self.online, self.demonstrations) if each), strict=True)
        return torch.cat(vectors), torch.cat(bases)

    def _replay_of(self, folder: Path, rows: int) -> Replay:
        config = self._config
        return Replay(folder, rows, config.discount, config.n_step, config.replay_on_disk, self._learns_from_people)
