"""Starting weights that are the same in every process."""

import torch
from torch import Tensor, nn

from vla_rl.contracts import derive_seed
from vla_rl.policy import require_room


def fill_seeded(model: nn.Module, device: torch.device) -> None:
    """Fill the parameters that are still on the meta device. Each keeps the dtype that it has there."""
    require_room(model, device)
    empty = {name: weight for name, weight in model.named_parameters() if weight.is_meta}
    drawn = {name: _draw(name, weight.shape).to(device, weight.dtype) for name, weight in empty.items()}
    model.load_state_dict(drawn, strict=False, assign=True)


def _draw(name: str, shape: torch.Size) -> Tensor:
    """Norms start as the identity, and matrices with the variance of PyTorch's default."""
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith("weight")))
    generator = torch.Generator().manual_seed(derive_seed("weights", name))
    return torch.empty(shape).normal_(std=(3 * shape[1:].numel()) ** -0.5, generator=generator)
