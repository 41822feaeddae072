"""Gradient checkpointing for modules in eval mode, where that of LeRobot and transformers is off."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """The result of `function`, whose activations the backward pass computes again instead of keeping them."""
    if not torch.is_grad_enabled():
        return function(*inputs, **options)
    return checkpoint(function, *inputs, use_reentrant=False, **options)


def recompute(layers: Iterable[nn.Module]) -> None:
    """Make every later call of these layers `recomputed`."""
    for layer in layers:
        layer.forward = partial(recomputed, layer.forward)
