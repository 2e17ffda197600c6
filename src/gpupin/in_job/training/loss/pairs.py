"""Tables of every sample with every other, of which only the diagonal may be used, as DETR does with its overlaps."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpupin.in_job.rowwise.layouts import Layout, MixedError, common
from gpupin.in_job.rowwise.operators import Operator
from gpupin.in_job.training.loss import rows, sites
from gpupin.in_job.training.loss.kinds import Kind, Own, Rows

_COPIES = {"_to_copy", "clone", "detach", "alias"}


@dataclasses.dataclass(eq=False)
class Pairs(Own):
    dims: tuple[int, ...] = ()  # the two that hold the samples, counted from the end
    diagonal: Any = None  # its Rows, along dimension 0


def kind_after(
    operator: Operator, arguments: dict[str, Any], given: Sequence[tuple[Tensor, Kind]]
) -> Kind | None:
    """`given` are the arguments that have a kind. It is None if the result is neither such a table nor its diagonal."""
    if operator.is_pointwise or operator.name in _COPIES:
        return _element_by_element(operator, given)
    (tensor, table), *others = given
    if others or not isinstance(table, Pairs):
        return None
    if operator.name in ("diagonal", "diagonal_copy") and tensor.ndim == 2:
        return None if arguments["offset"] else rows.derived(table.diagonal.layout, [table.diagonal])
    if operator.name not in ("select", "slice"):
        return None
    dim = arguments["dim"] % tensor.ndim - tensor.ndim
    if operator.name == "slice":
        kept = range(tensor.shape[dim])[arguments["start"] : arguments["end"] : arguments["step"]]
        return table if dim not in table.dims or len(kept) == tensor.shape[dim] else None
    if dim in table.dims:
        return None
    return dataclasses.replace(table, dims=tuple(each + (each < dim) for each in table.dims))


def _element_by_element(operator: Operator, given: Sequence[tuple[Tensor, Kind]]) -> Pairs | None:
    dims: set[int] = set()
    sources: list[Rows] = []
    for tensor, kind in given:
        if isinstance(kind, Pairs):
            dims.update(kind.dims)
            sources.append(kind.diagonal)
        elif isinstance(kind, Rows) and kind.layout.is_spread:
            dims.add((kind.layout.dim or 0) - tensor.ndim)
            sources.append(kind)
        else:
            return None
    if len(dims) != 2:
        return None
    try:
        layout: Layout = common([source.layout.along(0) for source in sources])
    except MixedError:
        return None
    new = Pairs(sites.here(), f"`{operator.name}` pairs every sample with every other")
    first = next((kind for _, kind in given if isinstance(kind, Pairs)), new)
    return dataclasses.replace(first, dims=tuple(sorted(dims)), diagonal=rows.derived(layout, sources))
