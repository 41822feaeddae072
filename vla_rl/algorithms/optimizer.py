"""AdamW that skips steps which are not finite, and gradient accumulation over micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from vla_rl.contracts import RunError
from vla_rl.distributed.group import LearnerGroup
from vla_rl.distributed.parallel import Replicated, Sharded


class GuardedAdam:
    """AdamW on named `weights`, with a clipped gradient. Its state is plain named tensors."""

    def __init__(self, weights: Mapping[str, nn.Parameter], max_grad_norm: float, weight_decay: float = 0.0) -> None:
        self._names, self._weights = list(weights), list(weights.values())
        self._max_grad_norm = max_grad_norm
        self._adam = torch.optim.AdamW(self._weights, betas=(0.9, 0.95), weight_decay=weight_decay, fused=True)

    def step(self, loss: float, learning_rate: float) -> float | None:
        """Apply and clear the gradients of `loss`. Returns their norm, or None if either was not finite."""
        norm = self._gradient_norm()
        nn.utils.clip_grads_with_norm_(self._weights, self._max_grad_norm, norm)
        finite = bool((norm + loss).isfinite())
        if finite:
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
        self.zero_grad()
        return float(norm) if finite else None

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def move(self, device: torch.device) -> None:
        """Move the moments to `device`. For a `step` they must be on the weights' device."""
        for moments in self._adam.state.values():
            moments |= {key: tensor.to(device) for key, tensor in moments.items()}

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{self._names[index]}/{key}": tensor
            for index, moments in self._adam.state_dict()["state"].items()
            for key, tensor in moments.items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            weight, key = name.rsplit("/", 1)
            index = self._names.index(weight)
            # Fused Adam pairs numbers by their place in memory, and files forget channels_last. The step is copied
            # too, since a file that stays mapped keeps its space once it is deleted.
            like = self._weights[index] if tensor.ndim else tensor
            state.setdefault(index, {})[key] = torch.empty_like(like).copy_(tensor)
        self._adam.load_state_dict({**self._adam.state_dict(), "state": state})

    def _gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([weight.grad for weight in self._weights if weight.grad is not None])


class _SingleRank:
    """Stands in for `Replicated` and `Sharded` where there is nothing to share."""

    def __init__(self, module: nn.Module, weights: Mapping[str, nn.Parameter]) -> None:
        self.module, self.weights = module, weights

    def scoring(self) -> AbstractContextManager[None]:
        return nullcontext()

    def micro_batches(self, rows: Tensor, size: int) -> Iterator[Tensor]:
        yield from rows.split(size)

    def global_norm(self, norm: Tensor) -> Tensor:
        return norm


class PolicyOptimizer(GuardedAdam):
    """Trains a policy on one rank or several: within `updating`, call `accumulate` and then `step`.

    Args:
        module: holds all that is trained. Its `forward` returns a tuple of tensors, with the batch as their first axis.
        weights: the trained parameters of `module`, by the names under which their state is stored.
        ranks: every one must make the same calls.
        example: returns any inputs of `module`. A rank with no rows of its own passes those, to keep in step.
    """

    def __init__(
        self,
        module: nn.Module,
        weights: Mapping[str, nn.Parameter],
        ranks: LearnerGroup,
        example: Callable[[], tuple[Any, ...]],
        max_grad_norm: float,
        weight_decay: float = 0.0,
    ) -> None:
        self._ranks, self._example = ranks, example() if ranks.size > 1 else ()
        self.parallel: _SingleRank | Replicated | Sharded
        if ranks.size == 1:
            self.parallel = _SingleRank(module, weights)
        else:
            self.parallel = (Sharded if ranks.sharded else Replicated)(module, weights, ranks, self._example)
        super().__init__(self.parallel.weights, max_grad_norm, weight_decay)

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Enter it around the steps of an update. Afterwards the policy has their result, on every rank."""
        with self.parallel.scoring():
            if self._ranks.offload:
                self.move(self._weights[0].device)
            yield
            self._offload()

    def forward(self, rows: Tensor, inputs: Callable[[Tensor], tuple[Any, ...]]) -> tuple[Tensor, ...]:
        """Return the module's outputs for `inputs(rows)`. With no rows, they are empty."""
        if len(rows):
            return self.parallel.module(*inputs(rows))
        return tuple(output[:0] for output in self.parallel.module(*self._example))

    def accumulate(
        self, rows: Tensor, micro_batch: int, terms: Callable[[Tensor], tuple[Tensor, Mapping[str, Tensor]]]
    ) -> tuple[float, dict[str, float]]:
        """Add up the gradient of one minibatch, of which `rows` are this rank's, `micro_batch` rows at a time.

        `terms(some_rows)` calls `forward` once, and returns those rows' scalar shares of the loss and of each metric.
        Returns the loss and the metrics, summed over all micro-batches and ranks.
        """
        sums: dict[str | None, Any] = defaultdict(float)  # they stay on the device, so that no pass waits for it
        for part in self.parallel.micro_batches(rows, micro_batch):
            loss, metrics = terms(part)
            (loss * self._ranks.size).backward()  # DDP and FSDP average over the ranks, and we want the sum
            for name, share in ((None, loss), *metrics.items()):
                sums[name] += share.detach().double()
        own = dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))
        by_rank = self._ranks.all_gather(own)
        totals = {name: sum(each.get(name, 0.0) for each in by_rank) for name in own}
        return totals[None], {name: total for name, total in totals.items() if name is not None}

    def copy_weights(self) -> dict[str, Tensor]:
        """Return a copy on the host of this rank's trained weights, for `using`."""
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.parallel.weights.items()}

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Within it and `parallel.scoring`, the module has these earlier weights."""
        present = self.copy_weights()
        try:
            self._put(weights)
            yield
        finally:
            self._put(present)

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        super().load_state_dict(tensors)
        self._offload()

    @torch.no_grad()
    def _put(self, weights: Mapping[str, Tensor]) -> None:
        for name, values in weights.items():
            self.parallel.weights[name].copy_(values)

    def _offload(self) -> None:
        if self._ranks.offload:
            self.move(torch.device("cpu"))
            torch.cuda.empty_cache()  # simulators in other processes cannot use what PyTorch keeps

    def _gradient_norm(self) -> Tensor:
        return self.parallel.global_norm(super()._gradient_norm())


def not_finite(network: str) -> RunError:
    return RunError(
        f"Every {network} loss of this iteration was NaN or infinite, so its weights were left as they were. "
        "Check the simulator's rewards and state, the policy's normalisation statistics, and any loss of your own."
    )
