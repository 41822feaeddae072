"""AdamW that refuses non-finite steps and whose state is plain named tensors."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from vla_rl.contracts import RunError


class GuardedAdam:
    def __init__(self, weights: Mapping[str, nn.Parameter], max_grad_norm: float, weight_decay: float = 0.0) -> None:
        self._names, self._weights = list(weights), list(weights.values())
        self._max_grad_norm = max_grad_norm
        self._adam = torch.optim.AdamW(self._weights, betas=(0.9, 0.95), weight_decay=weight_decay, fused=True)

    def step(
        self, loss: float, learning_rate: float, whole: Callable[[Tensor], Tensor] = lambda norm: norm
    ) -> float | None:
        """Apply and clear the gradients of `loss`. Returns their norm, or None if nothing was changed.

        Where the weights are shards, `whole` turns the norm of their gradient into that of everyone's.
        """
        norm = whole(nn.utils.get_total_norm([weight.grad for weight in self._weights if weight.grad is not None]))
        nn.utils.clip_grads_with_norm_(self._weights, self._max_grad_norm, norm)
        finite = bool((norm + loss).isfinite())
        if finite:
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
        self.discard()
        return float(norm) if finite else None

    def discard(self) -> None:
        self._adam.zero_grad()

    def move(self, device: torch.device) -> None:
        """The moments. They must be on the weights' device for a `step`."""
        for moments in self._adam.state.values():
            moments |= {key: tensor.to(device) for key, tensor in moments.items()}

    def state(self) -> dict[str, Tensor]:
        return {
            f"{self._names[index]}/{key}": tensor
            for index, moments in self._adam.state_dict()["state"].items()
            for key, tensor in moments.items()
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            weight, key = name.rsplit("/", 1)
            index = self._names.index(weight)
            # Fused Adam pairs numbers by their place in memory, and files forget channels_last. The step is copied
            # too, since a file that stays mapped keeps its space once it is deleted.
            like = self._weights[index] if tensor.ndim else tensor
            state.setdefault(index, {})[key] = torch.empty_like(like).copy_(tensor)
        self._adam.load_state_dict({**self._adam.state_dict(), "state": state})


def not_finite(network: str) -> RunError:
    return RunError(
        f"Every {network} loss of this iteration was NaN or infinite, so its weights were left as they were. "
        "Check the simulator's rewards and state, and the policy's normalisation statistics."
    )
