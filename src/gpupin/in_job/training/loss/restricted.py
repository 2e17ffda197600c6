"""Rows that are not quite one process's, and are still right for some uses: offsets, and the gradients of a mean."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from gpupin.in_job.rowwise import indexing
from gpupin.in_job.rowwise.layouts import Layout, MixedError
from gpupin.in_job.rowwise.operators import LIKE, Call, tensors_in
from gpupin.in_job.training.loss import rows
from gpupin.in_job.training.loss.kinds import Kind, Rows

_KEEPS_POSITIVE_FACTORS = rows.KEEPS_FACTORS | {"abs", "linalg_vector_norm", "amax"}
_EPSILON = 1e-5  # so small a number only guards a division


def kinds_after(call: Call, sources: list[Rows]) -> Sequence[Kind | None]:
    """It is `rows.kinds_after`, for any rows."""
    tensor, layout = call.batched[0]
    if any(source.is_relative for source in sources):
        return _after_relative(call, sources)
    if any(source.is_offset for source in sources):
        return _after_offsets(call, sources)
    is_of_lengths = tensor.ndim == 1 and layout.is_spread and _is_whole_number(call.outputs[0])
    if call.operator.name == "cumsum" and is_of_lengths and not layout.owners.is_single:
        return [rows.derived(Layout(0, layout.owners.unordered()), sources, is_offset=True)]
    return rows.kinds_after(call, sources)


def _is_whole_number(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _after_offsets(call: Call, sources: list[Rows]) -> Sequence[Kind | None]:
    results = rows.kinds_after(call, sources)
    offsets = [tensor for (tensor, _), source in zip(call.batched, sources, strict=True) if source.is_offset]
    indices = tensors_in([call.arguments.get("indices"), call.arguments.get("index")])
    if call.operator.name in indexing.NAMES and all(
        any(each is index for index in indices) for each in offsets
    ):
        return results
    if not _is_whole_number(call.outputs[0]) or not all(isinstance(result, Rows) for result in results):
        raise MixedError("uses a running sum over this rank's samples as a value")
    return [dataclasses.replace(result, is_offset=True) for result in results if isinstance(result, Rows)]


def _after_relative(call: Call, sources: list[Rows]) -> Sequence[Kind | None]:
    """Attacks on a model take the sign or the direction of a gradient, which its factor does not change."""
    name, plain = call.operator.name, [dataclasses.replace(source, is_relative=False) for source in sources]
    are_relative = [source.is_relative for source in sources]
    if name in ("sign", "sgn", *LIKE) or (name == "div" and are_relative == [True, True]):
        return rows.kinds_after(call, plain)
    numbers = [abs(value) for value in call.arguments.values() if type(value) is float]
    is_small = len(sources) == 1 and max(numbers, default=1) <= _EPSILON
    is_guard = name in ("add", "clamp", "clamp_min") and is_small
    is_product = are_relative.count(True) == 1 and (name == "mul" or (name == "div" and are_relative[0]))
    if is_guard or is_product or name in _KEEPS_POSITIVE_FACTORS:
        results = rows.kinds_after(call, plain)
        if all(isinstance(result, Rows) for result in results):
            return [dataclasses.replace(each, is_relative=True) for each in results if isinstance(each, Rows)]
    raise MixedError("uses the gradient of this rank's own mean. The gradient of a sum is each sample's own")
