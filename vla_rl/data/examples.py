"""Random batches of supervised examples, from demonstrations of any size within a memory budget."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice

import numpy as np
import torch
from torch import Tensor

from vla_rl.contracts import Observation
from vla_rl.contracts.episode import derive_seed
from vla_rl.data.demonstration import Demonstration
from vla_rl.policy import Batch, Policy

_PYTHON_BYTES = 2048  # about what the objects around one observation's arrays take


@dataclass(frozen=True)
class Examples(Batch):
    encoded: Batch
    actions: Tensor  # [N, H, D], in the environment's units, from `policy.lead` actions before the observation
    demonstrated: Tensor  # [N, H]: false beyond the episode's ends, where the nearest action is repeated


@dataclass(frozen=True)
class _Moment:
    """An example before it is encoded."""

    observation: Observation
    demonstration: Demonstration
    time: int


class Supply(ABC):
    """Examples on the host. `how` tells people where they come from."""

    how: str

    @abstractmethod
    def draw(self, size: int, generator: torch.Generator) -> Examples: ...


class Encoded(Supply):
    """Every example, encoded once."""

    how = "encoded once and kept in memory"

    def __init__(self, examples: Examples) -> None:
        self.examples = examples

    def draw(self, size: int, generator: torch.Generator) -> Examples:
        return self.examples[torch.randint(len(self.examples), (size,), generator=generator)]


class Shuffled(Supply):
    """A buffer of pictures, encoded as they are drawn. If there is a `stream`, it refills each drawn place."""

    def __init__(self, policy: Policy, buffer: list[_Moment], stream: Iterator[_Moment] | None, at_once: int) -> None:
        self._policy, self._buffer, self._stream, self._at_once = policy, buffer, stream, at_once
        episodes = len({id(moment.demonstration) for moment in buffer})
        streamed = f"streamed through a shuffle buffer of {len(buffer)}, which is about {episodes} episodes"
        self.how = streamed if stream else "encoded as they are drawn"

    def draw(self, size: int, generator: torch.Generator) -> Examples:
        places = torch.randint(len(self._buffer), (size,), generator=generator).tolist()
        return _join(_encode(self._policy, map(self._take, places), self._at_once), size)

    def _take(self, place: int) -> _Moment:
        moment = self._buffer[place]
        if self._stream is not None:
            self._buffer[place] = next(self._stream)
        return moment


def supply_examples(
    policy: Policy, demonstrations: Sequence[Demonstration], budget: int, draws: int, at_once: int, seed: int
) -> Supply:
    """One example per demonstrated action, of which `draws` will be needed. Keeps at most `budget` bytes."""
    total, in_order = sum(map(len, demonstrations)), _moments(demonstrations, policy.history)
    first = next(in_order)
    probe = next(_encode(policy, [first], 1))
    if total * probe.nbytes <= budget and total <= draws:
        return Encoded(_join(chain([probe], _encode(policy, in_order, at_once)), total))
    room = max(budget // (first.observation.nbytes + _PYTHON_BYTES * policy.history), 1)
    if total <= room:
        return Shuffled(policy, [first, *in_order], None, at_once)
    orders = (np.random.default_rng(derive_seed("epoch", seed, n)).permutation(len(demonstrations)) for n in count())
    stream = _moments((demonstrations[number] for order in orders for number in order), policy.history)
    return Shuffled(policy, list(islice(stream, room)), stream, at_once)


def _moments(demonstrations: Iterable[Demonstration], history: int) -> Iterator[_Moment]:
    for each in demonstrations:
        for time, observation in enumerate(each.with_history(history)):
            yield _Moment(observation, each, time)


def _encode(policy: Policy, moments: Iterable[_Moment], at_once: int) -> Iterator[Examples]:
    waiting, offsets = iter(moments), np.arange(policy.horizon) - policy.lead
    while group := list(islice(waiting, at_once)):
        actions = [each.demonstration.actions.take(each.time + offsets, axis=0, mode="clip") for each in group]
        times = np.array([[each.time] for each in group]) + offsets
        inside = (times >= 0) & (times < np.array([[len(each.demonstration)] for each in group]))
        with torch.no_grad():
            encoded = policy.encode(Observation.concat([each.observation for each in group]))
        yield Examples(encoded, torch.from_numpy(np.stack(actions)), torch.from_numpy(inside))


def _join(parts: Iterator[Examples], total: int) -> Examples:
    first = next(parts)
    joined, filled = first.allocate(total), 0
    for part in chain([first], parts):
        joined[filled : filled + len(part)] = part
        filled += len(part)
    return joined
