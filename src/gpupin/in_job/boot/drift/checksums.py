"""Cheap checksums of a rank's weights and gradients, which the keeper can compare within rounding."""

from __future__ import annotations

import math
import operator
import random
import sys
from collections.abc import Sequence
from typing import Any

from gpupin.in_job.hooking import torch_compat

_VALUES = 64  # of each tensor
_PARAMETERS = 10  # at each check. All their checksums must fit in one message
# A plain sum would miss changes that cancel, as those of a softmax layer's bias always do.
_WEIGHTS = [math.cos(2.4 * number) for number in range(_VALUES)]


def is_plain(tensor: Any) -> bool:
    """Whether it is an ordinary tensor of floats, which a DTensor, a fake or a sparse tensor is not."""
    torch = sys.modules["torch"]
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return bool(ordinary and tensor.is_floating_point() and not tensor.is_meta)


def sample(tensor: Any) -> Any:
    """Some evenly spaced values, as a view where that is possible. It is None if the tensor has none to read."""
    if tensor is None or not is_plain(tensor) or not torch_compat.holds_values(tensor):
        return None
    stride = tensor.numel() // _VALUES | 1  # odd, so that it does not follow one column
    return tensor.detach().flatten()[: stride * _VALUES : stride]


def checksum(values: Any) -> list[float] | None:
    """A weighted sum of a sample, and its norm as the scale. This waits for the GPU."""
    if values is None:
        return None
    numbers = values.tolist()
    norm = math.sqrt(sum(map(operator.mul, numbers, numbers)))
    return [sum(map(operator.mul, numbers, _WEIGHTS)), norm] if math.isfinite(norm) else None


def landmarks(sizes: Sequence[int]) -> list[int]:
    """The parameters that every check includes: the first, the last and the two largest."""
    largest = sorted(range(len(sizes)), key=sizes.__getitem__)[-2:]
    return sorted({0, len(sizes) - 1, *largest})


def chosen(total: int, always: Sequence[int], step: int) -> list[int]:
    """The parameters for one check. The others change from check to check, alike on all ranks."""
    if total <= _PARAMETERS:
        return list(range(total))
    return sorted({*always, *random.Random(step).sample(range(total), _PARAMETERS - len(always))})
