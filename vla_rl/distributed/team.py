"""The learners of a run, as each of them sees the others."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vla_rl.contracts import InputError, RunError

T = TypeVar("T")


class TeamLost(RunError):
    """Another learner has ended or is silent, so nothing more can be done together."""


@dataclass(frozen=True)
class Team:
    """All learners must make the same calls in the same order, and all get the same answers.

    Alone, it needs no process group.
    """

    rank: int = 0
    size: int = 1
    on_node: int = 1  # learners that share this machine's memory and cores
    sharded: bool = False
    offload: bool = False

    def gather(self, value: T) -> list[T]:
        """Everyone's, by rank."""
        values = [value] * self.size
        if self.size > 1:
            with self.talking():
                dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        """The first learner's."""
        values = [value]
        if self.size > 1:
            with self.talking():
                dist.broadcast_object_list(values, src=0)
        return values[0]

    def sum(self, value: Any) -> Any:
        """Of numbers, or of small tensors on the host."""
        first, *others = self.gather(value)
        return sum(others, first)

    def join(self, values: Tensor) -> Tensor:
        return torch.cat(self.gather(values))

    def sum_gradients(self, weights: Iterable[nn.Parameter]) -> None:
        if self.size > 1:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            flat = torch.cat([each.flatten() for each in gradients])
            with self.talking():
                dist.all_reduce(flat)
            for gradient, total in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(total.view_as(gradient))

    def agree(self, work: Callable[[], T]) -> T:
        """One's own result of `work`, in which nobody talks. If it fails for any learner, it fails for all."""
        if self.size == 1:
            return work()
        try:
            result = work()
        except (InputError, RunError) as error:
            self.gather(error)
            raise
        for rank, found in enumerate(self.gather(None)):
            if isinstance(found, Exception):
                raise (InputError if isinstance(found, InputError) else RunError)(f"Learner {rank}: {found}")
        return result

    def minibatches(self, episode: Tensor, epochs: int, per_epoch: int, shuffler: torch.Generator) -> Iterator[Tensor]:
        """One's own rows, perhaps none, of each minibatch that a lone learner would draw from everyone's.

        `episode` `[N]` orders the rows among all.
        """
        everyones = self.gather(episode)
        rows = torch.cat(everyones).argsort(stable=True) - sum(map(len, everyones[: self.rank]))
        for _ in range(epochs):
            for drawn in rows[torch.randperm(len(rows), generator=shuffler)].tensor_split(min(per_epoch, len(rows))):
                yield drawn[(drawn >= 0) & (drawn < len(episode))]

    @contextmanager
    def talking(self) -> Iterator[None]:
        """Around whatever may wait for the others."""
        try:
            yield
        except RuntimeError as error:  # gloo has no class of its own
            if self.size == 1 or not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
                raise
            raise TeamLost(
                f"Learner {self.rank} cannot reach another, which may have ended or been silent for runtime.timeout_s. "
                "Its own output may say why. run.resume=true continues from the last checkpoint. "
                f"(PyTorch: {' '.join(str(error).split())[:600]})"
            ) from error


ALONE = Team()
