"""Which modules FSDP may gather one at a time, found by watching one pass.

FSDP gathers a module's weights when it is called, and again when a gradient reaches its output. Policies also read
weights of modules that they do not call, and take keys from layers whose output they drop, so no list of classes does.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vla_rl.contracts import InputError

_LARGEST_SHARE = 1 / 8  # of the trained weights, in a unit that could be split further


def find_units(root: nn.Module, inputs: tuple[Any, ...]) -> list[nn.Module]:
    """Return the modules to shard, inner ones first. The last is `root`, with all other weights."""
    watch = _Watch(root)
    with ExitStack() as hooks, torch.enable_grad(), watch:
        for module in root.modules():
            hooks.enter_context(module.register_forward_pre_hook(watch.enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(watch.leave))
        reached = _graph_of(root(*inputs))
    holders = defaultdict(set)
    for module in root.modules():
        for weight in module.parameters(recurse=False):
            holders[weight].add(module)

    def stands_alone(module: nn.Module) -> bool:
        inner, calls = set(module.modules()), watch.outputs[module]
        if not calls or any(reached.isdisjoint(outputs) for outputs in calls):
            return False
        return all(holders[each] <= inner and module in watch.around.get(each, inner) for each in _trained(module))

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for module in filter(_trained, parent.children()):
            alone = stands_alone(module)
            if not alone or _size(module) > _LARGEST_SHARE * _size(root):
                yield from within(module)
            if alone:
                yield module

    return list(dict.fromkeys([*within(root), root]))


class _Watch(TorchDispatchMode):
    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self._own, self._calls = set(root.parameters()), list[nn.Module]()
        self.around: dict[Tensor, set[nn.Module]] = {}  # by weight, the modules that were running at its every use
        self.outputs: dict[nn.Module, list[set[Any]]] = defaultdict(list)  # of each call, their gradient functions

    def enter(self, module: nn.Module, _: Any) -> None:
        self._calls.append(module)

    def leave(self, module: nn.Module, _: Any, output: Any) -> None:
        self._calls.pop()
        self.outputs[module].append({each.grad_fn for each in tree_leaves(output) if isinstance(each, Tensor)})

    def __torch_dispatch__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, nn.Parameter) and each.requires_grad:
                if each not in self._own:
                    raise InputError(
                        "FSDP trains a copy of the policy, and this copy still reads a weight of the original, "
                        "as a closure would. Use runtime.parallel=ddp."
                    )
                self.around[each] = self.around.get(each, set(self._calls)) & set(self._calls)
        return function(*args, **(kwargs or {}))


def _graph_of(outputs: Iterable[Tensor]) -> set[Any]:
    reached, waiting = set(), [each.grad_fn for each in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [following for following, _ in node.next_functions]
    return reached


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in _trained(module))
