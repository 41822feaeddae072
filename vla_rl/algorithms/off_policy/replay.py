"""Replay: episodes as files, and the newest of them as a ring from which n-step transitions are drawn."""

import json
import logging
import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.agent import EncodedObservation
from vla_rl.algorithms.off_policy.config import OffPolicyConfig
from vla_rl.contracts import InputError
from vla_rl.policy import Batch, concatenate
from vla_rl.storage import (
    damaged,
    read_json,
    read_tensors,
    remove,
    replacing,
    without_advice,
    write_json,
    write_tensors,
)

# The names of the file's tensors.
_SEEN = ("vector", "frames", "base")
_BY_STEP = ("choices", "executed", "intervened")
_FACTS = ("actions", "success", "terminated")
_OPTIONAL = ("proposed", "role", "affine", "rewards")
_HEADER_LENGTH_BYTES = 8


_INDEX = "index.json"
_OVERSAMPLING = 4  # a person's step is drawn at most about so many times more, for each draw of an ordinary step


@dataclass(frozen=True)
class Experience:
    """One episode of T steps, which replay stores as a safetensors file."""

    seen: EncodedObservation  # [T + 1]: before each step, and the true last one
    choices: Tensor  # [T, A]: what the critics learn about
    executed: Tensor  # [T, C, D]: the actions that were really executed; zero past the episode's end
    intervened: Tensor  # [T]: whether a person chose any of them
    actions: int  # how many there were
    success: bool
    terminated: bool  # false if it was cut short, and so has a future
    proposed: Tensor | None = None  # [T, A]: the agent's own choices, if a person overruled any
    role: int | None = None  # a `guard.Role`
    affine: Tensor | None = None  # [P]: a residual's
    rewards: Tensor | None = None  # [T]; None: the only reward is 1, for the last step of a success
    contexts: Batch | None = None  # [T]: each step's `AgentInput.kept`. They have a file of their own.

    def __len__(self) -> int:
        return len(self.choices)

    @property
    def unaided(self) -> bool:
        """Whether it is a success of the agent's own."""
        return self.success and not self.intervened.any()

    @property
    def earned(self) -> float:
        """The reward that the agent earned by itself: all of it up to the first takeover."""
        return float(self.unaided if self.rewards is None else self.rewards[: self.unaided_steps].sum())

    @property
    def unaided_steps(self) -> int:
        """How many steps come before the first takeover."""
        return int((self.intervened.cumsum(dim=0) == 0).sum())

    def write(self, path: Path) -> None:
        values = {name: getattr(self, name) for name in (*_BY_STEP, *_FACTS, *_OPTIONAL)}
        tensors = {name: torch.as_tensor(value) for name, value in values.items() if value is not None}
        write_tensors(path, tensors | {name: getattr(self.seen, name) for name in _SEEN})

    @classmethod
    def read(cls, path: Path) -> "Experience":
        stored = read_tensors(path)
        if missing := [name for name in (*_SEEN, *_BY_STEP, *_FACTS) if name not in stored]:
            raise damaged(path, f"it lacks {', '.join(missing)}")
        found = {name: stored[name] for name in (*_BY_STEP, *_FACTS, *_OPTIONAL) if name in stored}
        values: dict[str, Any] = {name: each if each.ndim else each.item() for name, each in found.items()}
        return cls(EncodedObservation(*(stored[name] for name in _SEEN)), **values)


def frames_offset(path: Path) -> int:
    """The byte of a stored episode at which its first frame begins."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        return _HEADER_LENGTH_BYTES + length + json.loads(file.read(length))["frames"]["data_offsets"][0]


def n_step(steps: int, success: bool, terminated: bool, gamma: float, n: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each step's n-step target: its steps ahead, the discounted success until then, and the value's weight."""
    left = torch.arange(steps, 0, -1)
    hops, ends = left.clamp(max=n), left <= n
    return hops, gamma ** (hops - 1.0) * (ends & success), gamma ** hops.float() * ~(ends & terminated)


def discounted_sums(rewards: Tensor, gamma: float, n: int) -> Tensor:
    """Return `[T]`: for each step, the discounted sum of its reward and the n - 1 that follow, if there are any."""
    to_go = accumulate(reversed(rewards.tolist()), lambda following, reward: reward + gamma * following)
    sums = torch.tensor(list(to_go)[::-1], dtype=torch.float64)
    return (sums - gamma**n * torch.cat([sums, sums.new_zeros(n)])[n:]).float()


@dataclass(frozen=True)
class Targets:
    """What each of an episode's T steps teaches the critics."""

    choices: Tensor  # [T, A]
    hops: Tensor  # [T], as are the others. 0 for a step that is left out.
    rewards: Tensor
    discounts: Tensor
    guided: Tensor  # whether it holds a person's action


def targets_of(episode: Experience, gamma: float, n: int, learns_from_people: bool) -> Targets:
    """Return the episode's targets. A takeover is a failed ending, so that the agent does not earn the person's result.

    That holds for the steps before it, and for the choice that was overruled in its first step. The person's other
    steps go on to what they led to, and are left out unless the agent `learns_from_people`.
    """
    choices, by_person = episode.choices.clone(), episode.intervened
    takeovers = by_person & ~torch.cat([by_person.new_zeros(1), by_person[:-1]])
    overruled = takeovers & (episode.proposed is not None or not learns_from_people)
    if episode.proposed is not None:
        choices[overruled] = episode.proposed[overruled]

    starts = takeovers.nonzero()[:, 0].tolist()
    cuts = sorted({0, *starts, *(overruled.nonzero()[:, 0] + 1).tolist(), len(episode)})
    pieces = []
    for first, stop in pairwise(cuts):
        failed = stop in starts or bool(overruled[first])
        success, terminated = episode.success and not failed, episode.terminated or failed
        hops, rewards, discounts = n_step(stop - first, success, terminated, gamma, n)
        if episode.rewards is not None:
            rewards = discounted_sums(
                _dense_rewards(episode.rewards, first, stop, failed, bool(overruled[first]), gamma), gamma, n
            )
        pieces.append((hops, rewards, discounts))
    hops, rewards, discounts = (torch.cat(part) for part in zip(*pieces, strict=True))
    guided = by_person & ~overruled
    if not learns_from_people:
        hops[guided], guided = 0, torch.zeros_like(guided)
    return Targets(choices, hops, rewards, discounts, guided)


def _dense_rewards(rewards: Tensor, first: int, stop: int, failed: bool, overruled: bool, gamma: float) -> Tensor:
    """Return the rewards of the steps from `first` to `stop`."""
    own = torch.zeros(1) if overruled else rewards[first:stop].clone()  # the person's action earned that one
    if failed:
        own[-1] += takeover_cost(rewards, gamma)
    return own


def takeover_cost(rewards: Tensor, gamma: float) -> float:
    """Return the episode's worst reward for ever, if that is negative. Else an ending would be a way out of costs."""
    return min(float(rewards.min()), 0.0) * (1 / (1 - gamma) if gamma < 1 else len(rewards))


@dataclass(frozen=True)
class Transitions(Batch):
    """A batch of n-step transitions."""

    encoded: EncodedObservation
    choice: Tensor  # [B, A]
    reward: Tensor  # [B]: discounted, over the next n steps or up to the episode's end
    discount: Tensor  # [B]: of the value at `later`; zero if the episode terminated by then
    later: EncodedObservation
    change: Tensor  # [B, F]: of `encoded.vector` in this one step; NaN in one that ends an episode or is overruled


@dataclass(frozen=True)
class _Rows(Batch):
    """One for each observation."""

    vector: Tensor
    base: Tensor
    choice: Tensor
    reward: Tensor
    discount: Tensor
    hop: Tensor  # rows to `later`; zero for an episode's last, and for a step that is left out
    place: Tensor  # [N, 2]: its episode's number, and the byte of that file at which its frames begin


class Replay:
    """Episodes are files in `folder`, by number. `store` saves one, and `admit` lets the next one be drawn.

    It holds at most `capacity` observations, dropping its oldest episodes whole. An episode of T steps has T + 1.
    """

    def __init__(
        self, folder: Path, capacity: int, gamma: float, n: int, on_disk: bool, learns_from_people: bool = True
    ) -> None:
        self._learns_from_people = learns_from_people
        self.folder, self._capacity, self._gamma, self._n, self._on_disk = folder, capacity, gamma, n, on_disk
        self.oldest = self.next = 0  # episode numbers
        self.steps = 0  # of the episodes that it holds
        self._lengths: deque[int] = deque()  # 0 for an episode that was lost
        self._tail = self._head = 0  # rows ever dropped and admitted: one's place in the ring is this modulo capacity
        self._guided = torch.zeros(0, dtype=torch.long)  # likewise, the rows of steps that hold a person's action
        self._pruned = self._needed = 0  # episode numbers: the files before the first are gone
        self.largest_return = 0.0  # the largest discounted sum of dense rewards, by size, in any episode admitted

    def path(self, number: int) -> Path:
        return self.folder / f"{number:08d}.safetensors"

    def contexts_path(self, number: int) -> Path:
        return self.folder / "contexts" / self.path(number).name

    def store(self, number: int, episode: Experience) -> None:
        if episode.contexts is not None:  # first, since an episode whose own file exists is not played again
            tensors = {str(place): tensor for place, tensor in enumerate(episode.contexts.tensors())}
            write_tensors(self.contexts_path(number), tensors)
        episode.write(self.path(number))

    def admit(self) -> Experience:
        path, episode = self.path(self.next), Experience.read(self.path(self.next))
        targets = targets_of(episode, self._gamma, self._n, self._learns_from_people)
        seen, count, rows = episode.seen, len(episode) + 1, self._rows_of(episode, targets, frames_offset(path))
        if not self._head:
            self._rows, self._frame_shape = rows.allocate(self._capacity), seen.frames.shape[1:]
            self._frames = torch.empty((0 if self._on_disk else self._capacity, *self._frame_shape), dtype=torch.uint8)

        while self._head + count - self._tail > self._capacity:
            if dropped := self._lengths.popleft():
                self._tail, self.steps = self._tail + dropped + 1, self.steps - dropped
            self.oldest += 1
        numbers = self._head + torch.arange(count)
        self._rows[numbers % self._capacity] = rows
        if not self._on_disk:
            self._frames[numbers % self._capacity] = seen.frames
        self._guided = torch.cat([self._guided[self._guided >= self._tail], numbers[:-1][targets.guided]])
        self._lengths.append(len(episode))
        if episode.rewards is not None:
            returns = discounted_sums(episode.rewards, self._gamma, len(episode))
            self.largest_return = max(self.largest_return, float(returns.abs().max()))
        self._head, self.steps, self.next = self._head + count, self.steps + len(episode), self.next + 1
        return episode

    def restore(self, oldest: int, next_number: int) -> None:
        """Admit the episodes that a replay of this folder once held, but for those that are damaged."""
        self.oldest = self.next = self._needed = oldest
        while self.next < next_number:
            try:
                self.admit()
            except InputError:  # `faults` has named it
                self._lengths.append(0)
                self.next += 1

    def faults(self, numbers: Iterable[int]) -> list[str]:
        """What is wrong with each of these episodes that is missing or damaged."""
        found = []
        for number in numbers:
            try:
                Experience.read(self.path(number))
            except InputError as error:
                found.append(without_advice(error))
        return found

    def discard_damaged(self, numbers: Iterable[int]) -> None:
        """So that those of them that an interrupted run left damaged are played again."""
        for number in numbers:
            if self.path(number).exists() and self.faults([number]):
                remove(self.path(number))

    def prune(self, oldest: int | None = None) -> None:
        """Delete the episodes that were dropped before the last call: the previous checkpoint needs the others.

        `oldest` is that of another replay of this folder.
        """
        for number in range(self._pruned, self._needed):
            remove(self.path(number))
        self._pruned, self._needed = self._needed, self.oldest if oldest is None else oldest

    @property
    def guided(self) -> int:
        """How many of the steps hold a person's action."""
        return len(self._guided)

    def numbers(self) -> tuple[Tensor, Tensor, Tensor]:
        """The vector and the base's action of every observation, and the choice of every step."""
        places = torch.arange(self._tail, self._head) % self._capacity
        return self._rows.vector[places], self._rows.base[places], self._rows.choice[places[self._rows.hop[places] > 0]]

    def draw(self, size: int, generator: torch.Generator) -> Transitions:
        """Draw a batch, in which every step is equally likely."""
        found = torch.zeros(0, dtype=torch.long)
        while len(found) < size:
            places = torch.randint(self._tail, self._head, (2 * size,), generator=generator) % self._capacity
            found = torch.cat([found, places[self._rows.hop[places] > 0]])
        return self._transitions(found[:size])

    def draw_guided(self, size: int, generator: torch.Generator) -> Transitions:
        chosen = torch.randint(len(self._guided), (size,), generator=generator)
        return self._transitions(self._guided[chosen] % self._capacity)

    def newest(self, steps: int) -> Transitions:
        """The first `steps` of the episode that was admitted last."""
        first = self._head - 1 - self._lengths[-1]
        return self._transitions(torch.arange(first, first + steps) % self._capacity)

    def _rows_of(self, episode: Experience, targets: Targets, offset: int) -> _Rows:
        seen, count = episode.seen, len(episode) + 1
        by_step = targets.choices, targets.hops, targets.rewards, targets.discounts
        choice, hop, reward, discount = (torch.cat([part, torch.zeros_like(part[:1])]) for part in by_step)
        place = torch.full((count,), self.next), offset + seen.frames[0].numel() * torch.arange(count)
        return _Rows(seen.vector, seen.base, choice, reward, discount, hop, torch.stack(place, dim=1))

    def _transitions(self, places: Tensor) -> Transitions:
        rows = self._rows.map(lambda column: column.index_select(0, places))
        later = (places + rows.hop) % self._capacity
        change = self._rows.vector.index_select(0, (places + 1) % self._capacity) - rows.vector
        change[(rows.hop == 1) & (rows.discount == 0)] = torch.nan
        return Transitions(self._encoded(places), rows.choice, rows.reward, rows.discount, self._encoded(later), change)

    def _encoded(self, places: Tensor) -> EncodedObservation:
        vector, base = (column.index_select(0, places) for column in (self._rows.vector, self._rows.base))
        frames = self._read(places) if self._on_disk else self._frames.index_select(0, places)
        return EncodedObservation(vector, frames, base)

    def _read(self, places: Tensor) -> Tensor:
        frames = torch.empty((len(places), *self._frame_shape), dtype=torch.uint8)
        for frame, (number, start) in zip(frames.numpy(), self._rows.place[places].tolist(), strict=True):
            if not frame.size:
                break
            try:
                with self.path(number).open("rb", buffering=0) as file:
                    whole = os.preadv(file.fileno(), [frame], start) == frame.size
            except OSError as error:
                raise damaged(self.path(number), error) from error
            if not whole:
                raise damaged(self.path(number), "it ends within a frame")
        return frames


class ReplayBuffers:
    """A run's own episodes and its demonstrations. It writes nothing and takes no memory until it is given some."""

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
        """Draw a batch. Up to half is what people did: demonstrations and interventions alike (RLPD, HIL-SERL).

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

    def numbers(self) -> tuple[Tensor, ...]:
        parts = zip(*(each.numbers() for each in (self.online, self.demonstrations) if each), strict=True)
        return tuple(torch.cat(part) for part in parts)

    def _replay_of(self, folder: Path, rows: int) -> Replay:
        config = self._config
        return Replay(folder, rows, config.discount, config.n_step, config.replay_on_disk, self._learns_from_people)
