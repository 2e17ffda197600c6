"""CUDA autocast for simulated tensors. The lists of operators come from the header that torch ships."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpupin.in_job.simulator import compat
from gpupin.in_job.simulator.base import C
from gpupin.in_job.simulator.tags import place, unobserved

KEY = C.DispatchKey.AutocastCUDA

_POLICIES = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")
_UNSAFE = "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
# torch unregisters a kernel when its Library is freed, so the Library is kept here.
_libraries: list[Any] = []


def _eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and place(value) >= 0
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _eligible(value) else value


def _kernel(op: Any, policy: str) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with unobserved(), C._ExcludeDispatchKeyGuard(C.DispatchKeySet(KEY)):
            if policy == "BANNED":
                if _eligible(args[0]):
                    raise RuntimeError(_UNSAFE)
                return op(*args, **kwargs)
            if policy == "FP32_SET_OPT_DTYPE":
                position = [argument.name for argument in op._schema.arguments].index("dtype")
                if _eligible(args[0]) and len(args) <= position and kwargs.get("dtype") is None:
                    kwargs["dtype"] = torch.float32
                return op(*args, **kwargs)
            widest = policy == "PROMOTE" and any(_eligible(a) and a.dtype == torch.float32 for a in args)
            dtype = torch.float32 if policy == "FP32" or widest else torch.get_autocast_dtype("cuda")
            cast_args = _cast(list(args), dtype)
            return op(*cast_args, **{name: _cast(value, dtype) for name, value in kwargs.items()})

    return run


def install() -> None:
    header = compat.autocast_header().read_text().replace("\\\n", " ")
    operators = [("binary_cross_entropy", "", "BANNED")]
    for policy in _POLICIES:
        (listing,) = re.findall(rf"#define AT_FORALL_{policy}\(_\)(.*)", header)
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listing):
            operators.append((name, overload, policy))
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        # torch warns when one of its own kernels is replaced.
        warnings.simplefilter("ignore")
        for name, overload, policy in operators:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(op, _kernel(op, policy), "AutocastCUDA")
