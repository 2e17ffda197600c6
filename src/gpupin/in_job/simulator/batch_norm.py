"""CPU kernels for the operators behind SyncBatchNorm, which torch has only for CUDA."""

from typing import Any

import torch
from torch import Tensor

# torch unregisters a kernel when its Library is freed, so the Library is kept here.
_libraries: list[Any] = []


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.dim() - 2))


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    weights = (counts / total).view(-1, 1)
    mean = (weights * means).sum(0)
    variance = (weights * (invstds.pow(-2) - eps + (means - mean).square())).sum(0)
    # As in the CUDA kernel, the running statistics are updated outside autograd.
    if running_mean is not None:
        running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
    if running_var is not None:
        running_var.data.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats(x: Tensor, means: Tensor, *more: Any) -> tuple[Tensor, Tensor]:
    invstds, running_mean, running_var, momentum, eps, count = more
    counts = means.new_full((len(means),), count)
    return batch_norm_gather_stats_with_counts(
        x, means, invstds, running_mean, running_var, momentum, eps, counts
    )


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    result = (x - _per_channel(mean, x)) * _per_channel(invstd if weight is None else invstd * weight, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(
    gradient: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = _wide(gradient).sum(_all_but_channels(x))
    centred = (_wide(gradient) * (x - _per_channel(mean, x))).sum(_all_but_channels(x))
    dtype = total.dtype if weight is None else weight.dtype
    return total, centred, (centred * invstd).to(dtype), total.to(dtype, copy=True)


def batch_norm_backward_elemt(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    size = counts.sum()
    slope = _per_channel(invstd.square() * centred / size, x)
    result = gradient - _per_channel(total / size, x) - (x - _per_channel(mean, x)) * slope
    return (result * _per_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def install() -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    forward = (
        batch_norm_stats,
        batch_norm_gather_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
    )
    backward = (batch_norm_backward_reduce, batch_norm_backward_elemt)
    for kernel in (*forward, *backward):
        library.impl(kernel.__name__, kernel, "CPU")
