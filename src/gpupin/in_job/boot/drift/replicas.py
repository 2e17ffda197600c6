"""What a rank can see, with no collective, of how its training is shared with the other ranks.

Under DistributedDataParallel the weights must stay equal. Without it they may be meant to differ, as the shards of
FSDP, ZeRO, and tensor or pipeline parallelism do. But all of those exchange tensors at every step, and ranks that
have forgotten to average exchange at most a few numbers for their logs.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpupin.in_job.hooking import torch_compat
from gpupin.in_job.hooking.patching import around

_FEW = 8  # a tensor with no more values than this is taken for a metric


class Owner(NamedTuple):
    """Whose a parameter is."""

    name: str
    group: str | None = None  # the ranks over which a DDP wrapper averages it, if one does


class Replicas:
    def __init__(self) -> None:
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._exchanged = 0  # the tensors that were given to torch.distributed and are no metrics
        self._explained = 0  # the collectives that are known to have carried no such tensor

        @around(sys.modules["torch"].nn.parallel.DistributedDataParallel, "__init__")
        def remember(original: Any, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self.wrappers.add(args[0])

        torch_compat.show_collectives(self._see_collective)

    def _see_collective(self, tensors: Sequence[Any]) -> None:
        if any(tensor.is_floating_point() and tensor.numel() > _FEW for tensor in tensors):
            self._exchanged += 1
        else:
            self._explained += 1

    def traffic(self) -> tuple[int, int]:
        """A count that `has_exchanged` compares with a later one."""
        # DDP's own collectives, and DTensor's, never pass through Python. They show only in the groups' counters.
        return self._exchanged, torch_compat.count_collectives() - self._explained

    def has_exchanged(self, since: tuple[int, int]) -> bool:
        """Whether the ranks may have exchanged gradients, weights or activations, other than through DDP."""
        seen, unseen = self.traffic()
        return seen > since[0] or (unseen > since[1] and not self.wrappers)

    def needs_watching(self) -> bool:
        return bool(self.wrappers) or not _uses_library()

    def owners(self, parameters: Sequence[Any]) -> list[Owner | None]:
        """None stands for a parameter that must not be compared."""
        known: dict[int, Owner | None] = {}
        for wrapper in list(self.wrappers):
            group, model = torch_compat.ranks_of_wrapper(wrapper), wrapper.module
            for name, parameter in model.named_parameters():
                averaged = torch_compat.always_averages(wrapper, name)
                known[id(parameter)] = Owner(f"{type(model).__name__}.{name}", group) if averaged else None
        if _uses_library():
            return [known.get(id(parameter)) for parameter in parameters]
        if any(id(parameter) not in known for parameter in parameters):
            known = {**_find_in_models(), **known}
        # Beside DDP, a tensor of no model is a master copy, or one that each rank fits to its own data.
        return [
            known.get(
                id(parameter), None if self.wrappers else Owner(f"a tensor of shape {list(parameter.shape)}")
            )
            for parameter in parameters
        ]


def _uses_library() -> bool:
    """`gpupin.parallel` and `shard` have checks of their own, for all parameters but those of a DDP wrapper."""
    return "gpupin.in_job.training" in sys.modules


def _find_in_models() -> dict[int, Owner | None]:
    """Name the parameters of all models. Nothing leads from a parameter to its model, so this searches the heap."""
    module_class = sys.modules["torch"].nn.Module
    modules = [found for found in gc.get_objects() if issubclass(type(found), module_class)]
    modules = list(filter(torch_compat.is_built, modules))
    inner = {id(child) for module in modules for child in module.children()}
    return {
        id(parameter): Owner(f"{type(model).__name__}.{name}")
        for model in modules
        if id(model) not in inner
        for name, parameter in model.named_parameters()
    }
