"""The states at which OGPO samples its policy: those of replay's newest episodes, with their contexts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vla_rl.algorithms.off_policy.replay import Experience, Replay, ReplayBuffers
from vla_rl.contracts import InputError
from vla_rl.distributed.group import LearnerGroup
from vla_rl.policy import Batch
from vla_rl.storage import read_tensors, remove

_OWN, _DEMONSTRATED = 0, 1
_Key = tuple[int, int]  # one of those two, and the episode's number


@dataclass(frozen=True)
class _Episode:
    steps: int
    columns: Sequence[Tensor]  # the features, and then the contexts' tensors; none if another rank holds them


class ContextWindow:
    """At most `capacity` steps: those of the demonstrations that have contexts, and then of the newest episodes.

    Every rank knows which steps there are, and holds in host memory those of the episodes that it would play. A place
    is three numbers: whether it is in a demonstration, the episode's number, and the step's.
    """

    def __init__(self, buffers: ReplayBuffers, like: Batch, capacity: int, ranks: LearnerGroup) -> None:
        self._buffers, self._like, self._capacity, self._ranks = buffers, like, capacity, ranks
        self._episodes: dict[_Key, _Episode] = {}
        self._oldest = 0  # the run's episodes before this number have left
        self._pruned = self._needed = 0  # episode numbers: the files before the first are gone

    def __len__(self) -> int:
        return sum(each.steps for each in self._episodes.values())

    def catch_up(self) -> None:
        """Take in the episodes that replay has admitted since the last call, and drop the oldest."""
        online, shown = self._buffers.online, self._buffers.demonstrations
        wanted = [(shown, (_DEMONSTRATED, number)) for number in range(shown.next)] if shown else []
        wanted += [
            (online, (_OWN, number)) for number in reversed(range(max(online.oldest, self._oldest), online.next))
        ]
        room, kept = self._capacity, {}
        for replay, key in wanted:
            episode = self._episodes.get(key) or self._load(replay, key[1])
            if (room := room - episode.steps) < 0:
                break
            kept[key] = episode
        fresh, self._episodes = kept.keys() - self._episodes.keys(), kept
        for key in fresh:  # only now that the oldest have left. A file that stayed mapped would keep its disk space.
            kept[key] = _Episode(kept[key].steps, [each.clone() for each in kept[key].columns])
        self._oldest = min((number for source, number in kept if source == _OWN), default=self._oldest)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Return places `[count, 3]`, the same on all ranks. Every step is equally likely."""
        keys, lengths = torch.tensor(list(self._episodes)), torch.tensor([e.steps for e in self._episodes.values()])
        ends = lengths.cumsum(dim=0)
        rows = torch.randint(int(ends[-1]), (count,), generator=generator)
        episodes = torch.searchsorted(ends, rows, right=True)
        return torch.column_stack([keys[episodes], rows - (ends - lengths)[episodes]])

    def holds(self, places: Tensor) -> Tensor:
        """Return which of `places` this rank holds."""
        return places[:, 1] % self._ranks.size == self._ranks.rank

    def features(self, places: Tensor) -> Tensor:
        """Return `[B, F]`: the features that the critics have learnt these states by."""
        return self._column(0, places)

    def contexts(self, places: Tensor) -> Batch:
        """Return what `Policy.encode` gave, on the host."""
        columns = iter(range(1, 1 + len(list(self._like.tensors()))))
        return self._like.map(lambda _: self._column(next(columns), places))

    def prune(self) -> None:
        """Delete the contexts that had left the window at the last call: the previous checkpoint needs the others."""
        for number in range(self._pruned, self._needed):
            remove(self._buffers.online.contexts_path(number))
        self._pruned, self._needed = self._needed, self._oldest

    def _column(self, column: int, places: Tensor) -> Tensor:
        episodes = self._episodes
        return torch.stack([episodes[source, number].columns[column][step] for source, number, step in places.tolist()])

    def _load(self, replay: Replay, number: int) -> _Episode:
        """An episode whose contexts are lost has no steps here, and the critics still learn from it."""
        try:
            features = Experience.read(replay.path(number)).seen.vector[:-1]
            stored = read_tensors(replay.contexts_path(number), verify=not self._episodes)  # a resumed run's are older
        except InputError:
            return _Episode(0, ())
        if number % self._ranks.size != self._ranks.rank:
            return _Episode(len(features), ())
        return _Episode(len(features), [features, *(stored[str(place)] for place in range(len(stored)))])
