"""A stand-in for a CUDA extension that has no device guard."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from gpupin.in_job.hooking.torch_compat import cuda_error, tree_leaves

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_ILLEGAL_ACCESS = "an illegal memory access was encountered"


def kernel(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make a function fail as an unguarded kernel does, unless its tensors are on the current device.

    On real GPUs it raises the same error without breaking the context. With no GPUs it only calls.
    """

    @wraps(function)
    def launch(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        import torch

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not tensors or not torch.cuda.is_available():
            return function(*args, **kwargs)
        current = torch.cuda.current_device()
        simulated = "gpupin.in_job.simulator.driver" in sys.modules
        if simulated:
            from gpupin.in_job.simulator import driver, tags
        places = [tags.settled_place(t) if simulated else t.get_device() for t in tensors]
        # A CPU scalar is passed by value.
        reachable = all(p == current or (p < 0 and not t.dim()) for p, t in zip(places, tensors, strict=True))
        if simulated:
            driver.touch(current, "" if reachable else f", with a kernel: on CUDA, {_ILLEGAL_ACCESS}")
        if not reachable:
            raise cuda_error(_ILLEGAL_ACCESS)
        result = function(*args, **kwargs)
        if simulated:  # a compiled function makes its results in C++, which knows of no GPU
            for leaf in tree_leaves(result):
                if isinstance(leaf, torch.Tensor):
                    tags.settle_on(leaf, current)
        return result

    return launch
