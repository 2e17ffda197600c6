"""The operators that add up over the samples, so that the parts of a batch can be added afterwards."""

import math
from dataclasses import dataclass

from torch import Tensor

from gpupin.in_job.rowwise import rules
from gpupin.in_job.rowwise.layouts import SQUEEZED, Layout, MixedError, common
from gpupin.in_job.rowwise.operators import Call

_NONE, _MEAN = 0, 1  # at::Reduction
_ADDING = {"sum", "nansum", "mean", "count_nonzero", "any", "norm", "linalg_vector_norm"}
NAMES = (
    _ADDING | rules.LOSSES | {"mm", "bmm", "mv", "dot", "multi_margin_loss", "multilabel_margin_loss_forward"}
)


@dataclass
class Reduction:
    """The first output is `(sum of values / count) ** (1 / power)`. That of `any` says whether a sum is positive."""

    layout: Layout  # of the values
    size: int  # how many values went into each element
    count: float | Tensor | None = None  # None for a plain sum
    power: float = 1


def over_samples(call: Call) -> Reduction | None:
    """None if the call is no such reduction. It raises `MixedError` for one that cannot be added up."""
    name, arguments = call.operator.name, call.arguments
    if name not in NAMES or arguments.get("reduction") == _NONE:
        return None
    if all(layout.dim is None for _, layout in call.batched):
        return None
    if name in rules.PRODUCTS:
        return _product(call)
    values = arguments["self"]
    if "nll" in name:
        count = call.outputs[1] if arguments["reduction"] == _MEAN else None
        return Reduction(rules.labels_layout(call), arguments["target"].numel(), count)
    if "margin_loss" in name and name != "soft_margin_loss":
        layout, size = common([layout for _, layout in call.batched]), len(values) if values.ndim > 1 else 1
        if layout.dim != 0 or values.ndim < 2:
            raise MixedError("takes the samples for classes")
        return Reduction(layout, size, size if arguments["reduction"] == _MEAN else None)
    if name in rules.LOSSES:
        layout = rules.broadcast(call.batched, values.shape)
        return Reduction(layout, values.numel(), values.numel() if arguments["reduction"] == _MEAN else None)
    layout, dims = call.batched[0][1], call.dims(values)
    if layout.dim not in dims and not (layout.dim == SQUEEZED and call.outputs[0].numel() == 1):
        return None
    size = math.prod(values.shape[dim] for dim in dims if values.ndim)
    power = arguments.get("ord", arguments.get("p", 1))
    if power is None:
        power = 2
    if not 0 < power < math.inf:
        raise MixedError("takes an extreme over the samples")
    return Reduction(layout, size, size if name == "mean" else None, power)


def _product(call: Call) -> Reduction | None:
    left, right = (value for value in call.arguments.values() if isinstance(value, Tensor))
    layouts = call.layout_of(left), call.layout_of(right)
    summed = left.ndim - 1, max(right.ndim - 2, 0)
    if layouts[0] is None or layouts[1] is None or (layouts[0].dim, layouts[1].dim) != summed:
        return None
    return Reduction(common([layouts[0].along(0), layouts[1].along(0)]), left.shape[-1])
