"""Where indexing leaves the samples.

An index that was computed from the samples, such as `mask.nonzero()`, is taken to point at its own sample's rows. The
values of any other index are read, because `arange(len(x))` keeps the samples apart and `randperm(len(x))` does not.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gpupin.in_job.rowwise.layouts import Layout, MixedError, among, common, reshaped
from gpupin.in_job.rowwise.operators import Call

# It is given an index and the length of the dimension. None stands for 0, 1, ..., length - 1.
Reader = Callable[[Tensor, int], list[int] | None]

_READS = {"index", "_unsafe_index", "index_select", "masked_select", "gather"}
_WRITES = {
    "index_put",
    "_index_put_impl",
    "index_add",
    "index_copy",
    "index_fill",
    "index_reduce",
    "masked_scatter",
}
_SCATTERS = {"scatter", "scatter_add", "scatter_reduce"}
NAMES = _READS | _WRITES | _SCATTERS


def read(index: Tensor, length: int) -> list[int] | None:
    """It waits for the GPU."""
    values: list[int] = index.flatten().tolist()
    return None if values == list(range(length)) else [value % length for value in values]


def indexed(call: Call, read_index: Reader) -> Layout:
    name = call.operator.name
    if not any(layout.is_spread for _, layout in call.batched) and not fills_a_table(call):
        return common([layout for _, layout in call.batched])
    if name == "gather" or name in _SCATTERS:
        return _element_by_element(call)
    return _taken(call, read_index) if name in _READS else _written(call)


def fills_a_table(call: Call) -> bool:
    """Whether samples are written into a tensor that held none, at indices that the data gives.

    That is taken to give each row to one sample, as when the nodes of graphs are pooled. It is wrong of a table with a
    row for each class, which only the caller can tell: the length of such a table does not follow the batch's.
    """
    name, arguments = call.operator.name, call.arguments
    if name in _READS or name == "masked_scatter" or call.layout_of(arguments["self"]):
        return False
    if name in _SCATTERS:
        return any(layout.dim == call.dims(arguments["self"])[0] for _, layout in call.batched)
    indices = _indices(call)
    masks = [index for index in indices.values() if index.dtype == torch.bool]
    return not masks and any(
        layout.is_spread and _is_over_index(call, tensor, layout) for tensor, layout in call.batched
    )


def _indices(call: Call) -> dict[int, Tensor]:
    """The index that works on each dimension. A mask may work on several."""
    arguments = call.arguments
    if "mask" in arguments:
        return dict.fromkeys(range(max(arguments["self"].ndim, arguments["mask"].ndim)), arguments["mask"])
    if "index" in arguments:
        return {call.dims(arguments["self"])[0]: arguments["index"]}
    found, dim = {}, 0
    for index in arguments["indices"]:
        width = index.ndim if index is not None and _is_mask(index) else 1
        if index is not None:
            found.update(dict.fromkeys(range(dim, dim + width), index))
        dim += width
    return found


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _span(call: Call, indices: dict[int, Tensor]) -> tuple[int, int]:
    """The first of the dimensions that the indices make, and how many they make."""
    start = min(indices) if max(indices) - min(indices) + 1 == len(indices) else 0
    if "index" in call.arguments:
        return start, 1
    return start, max(1 if _is_mask(index) else index.ndim for index in indices.values())


def _taken(call: Call, read_index: Reader) -> Layout:
    source, indices = call.arguments["self"], _indices(call)
    start, width = _span(call, indices)
    by_data = [
        Layout(start, layout.owners.unordered())
        if _is_mask(index)
        else layout.moved(start + width - index.ndim)
        for index in indices.values()
        if (layout := call.layout_of(index))
    ]
    layout = call.layout_of(source)
    if layout is None or layout.dim is None or not layout.is_spread:
        # The source is a table that is looked up.
        return common([*by_data, *([layout] if layout else [])])
    if "mask" in call.arguments:
        return Layout(0, layout.owners.unordered())
    if layout.dim not in indices:
        dim = layout.dim - sum(each < layout.dim for each in indices)
        return common([layout.along(dim + width if start <= dim else dim), *by_data])
    index = indices[layout.dim]
    if _is_mask(index):
        return Layout(start, layout.owners.unordered())
    if of_index := call.layout_of(index):
        if not of_index.is_spread:
            return Layout(start, layout.owners.unordered()) if index.ndim else of_index
        return of_index.moved(start + width - index.ndim)
    return common([_by_position(call, layout, index, read_index).moved(start + width - index.ndim), *by_data])


def _by_position(call: Call, layout: Layout, index: Tensor, read_index: Reader) -> Layout:
    """The layout of an index that the script has made, which has the owners of the rows that it points at."""
    assert layout.dim is not None
    length, owners = call.arguments["self"].shape[layout.dim], layout.owners
    values = read_index(index, length) if index.numel() else []
    if values is None:
        return reshaped(Layout(0, owners), (length,), index.shape)
    is_sorted = values == sorted(values)
    if owners.repeat and values:
        if not index.ndim:
            return Layout(None, owners.at(values))
        if index.ndim > 1 or len(_indices(call)) == 1 or not is_sorted:
            return reshaped(Layout(0, owners.at(values)), (len(values),), index.shape)
    # Sorted rows beside another index are matches that were found outside torch. A permutation loses nothing.
    if (is_sorted and len(_indices(call)) > 1) or sorted(values) == list(range(length)) or not values:
        return Layout(0, owners.unordered())
    raise MixedError("picks samples by their positions in the rank's share")


def _is_over_index(call: Call, tensor: Tensor, layout: Layout) -> bool:
    """Whether these samples lie along the indices, and not along a dimension that is written whole."""
    indices = _indices(call)
    if any(tensor is index for index in indices.values()):
        return True
    start, width = _span(call, indices)
    ndim = call.arguments["self"].ndim - len(indices) + width
    return layout.dim is not None and start <= layout.dim + ndim - tensor.ndim < start + width


def _written(call: Call) -> Layout:
    target, indices = call.arguments["self"], _indices(call)
    if layout := call.layout_of(target):
        for tensor, other in call.batched[1:]:
            is_own = tensor is indices.get(layout.dim or 0) or layout.dim in indices
            if not is_own and other.is_spread and _is_over_index(call, tensor, other):
                raise MixedError("writes each sample's values to all samples")
        if layout.is_spread:
            return layout.moved(call.outputs[0].ndim - target.ndim)
        return call.batched[-1][1]._replace(dim=min(indices))
    for dim, index in indices.items():
        if _is_mask(index) and (layout := call.layout_of(index)):
            return layout.moved(target.ndim - index.ndim if "mask" in call.arguments else dim)
    tensor, layout = next(pair for pair in reversed(call.batched) if pair[1].is_spread)
    # An assignment drops the leading dimension of a single row, so the indices tell where that goes.
    if fills_a_table(call) if layout.owners.is_single else _is_over_index(call, tensor, layout):
        return Layout(min(indices), among(layout.owners for _, layout in call.batched))
    return layout.moved(target.ndim - tensor.ndim)


def _element_by_element(call: Call) -> Layout:
    """`gather` and the scatters, whose index has as many dimensions as their data."""
    source, index = call.arguments["self"], call.arguments["index"]
    (dim,) = call.dims(source)
    spread = [layout for _, layout in call.batched if layout.is_spread]
    layout, of_index = call.layout_of(source), call.layout_of(index)
    if all(each.dim != dim for each in spread):
        layout = common(spread)
        if call.outputs[0].shape[layout.dim or 0] != index.shape[layout.dim or 0] or any(
            tensor.shape[layout.dim or 0] != index.shape[layout.dim or 0] for tensor, _ in call.batched
        ):
            raise MixedError("picks samples by their positions in the rank's share")
        return layout
    if of_index is None:
        raise MixedError("picks samples by their positions in the rank's share")
    if call.operator.name == "gather":
        return of_index if layout is None or layout.dim == dim else common([layout, of_index])
    return layout or Layout(dim, among(each.owners for each in spread))
