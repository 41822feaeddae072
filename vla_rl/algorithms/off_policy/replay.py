"""The newest episodes, as a ring of rows from which n-step transitions are drawn in constant time."""

import os
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.experience import Experience, Targets, frames_offset, targets_of
from vla_rl.algorithms.off_policy.inputs import Percept
from vla_rl.contracts import InputError
from vla_rl.policy import Batch
from vla_rl.storage import damaged, remove, without_advice


@dataclass(frozen=True)
class Transitions(Batch):
    percept: Percept
    choice: Tensor  # [B, A]
    reward: Tensor  # [B]: discounted, over the next n steps or up to the episode's end
    discount: Tensor  # [B]: of the value at `later`; zero if the episode terminated by then
    later: Percept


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

    def path(self, number: int) -> Path:
        return self.folder / f"{number:08d}.safetensors"

    def store(self, number: int, episode: Experience) -> None:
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

    def numbers(self) -> tuple[Tensor, Tensor]:
        """The vector and the base's action of every observation."""
        places = torch.arange(self._tail, self._head) % self._capacity
        return self._rows.vector[places], self._rows.base[places]

    def draw(self, size: int, generator: torch.Generator) -> Transitions:
        """Every step is equally likely."""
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
        return Transitions(self._percept(places), rows.choice, rows.reward, rows.discount, self._percept(later))

    def _percept(self, places: Tensor) -> Percept:
        vector, base = (column.index_select(0, places) for column in (self._rows.vector, self._rows.base))
        frames = self._read(places) if self._on_disk else self._frames.index_select(0, places)
        return Percept(vector, frames, base)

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
