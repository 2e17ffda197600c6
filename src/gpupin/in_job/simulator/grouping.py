"""Grouping tensors by device for foreach operators, which torch does in C++, where all are on the CPU.

Optimizers and gradient clipping move their scalars to each group's device, so the device must be right.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from gpupin.in_job.hooking.patching import around
from gpupin.in_job.simulator.base import C
from gpupin.in_job.simulator.driver import CPU, DEVICES, UNKNOWN
from gpupin.in_job.simulator.tags import common_place, storage_of, unobserved

_MISMATCH = (
    "Tensors of the same index must be on the same device and the same dtype except `step` tensors that can be "
    "CPU and float32/64 notwithstanding"
)


def _is_step(tensor: Any) -> bool:
    return tensor is not None and tensor.numel() == 1 and tensor.dtype in (torch.float32, torch.float64)


def _place_of_row(row: Sequence[Any]) -> int:
    first: int = storage_of(row[0])._place
    for tensor in row[1:]:
        found = first if tensor is None else storage_of(tensor)._place
        if found != first and UNKNOWN not in (found, first) and not (found == CPU and _is_step(tensor)):
            raise RuntimeError(_MISMATCH)
    return max(first, CPU)


def _rows_by_place(members: Sequence[Sequence[Any]]) -> dict[int, Sequence[int]]:
    # Usually all tensors are on one GPU, but for an optimizer's step counts, which come last.
    place = common_place(members[:-1] if len(members) > 1 else members)
    if place is not None and place >= 0:
        last = common_place(members[-1])
        if last in (None, place) or (last == CPU and all(map(_is_step, members[-1]))):
            return {place: range(len(members[0]))}
    rows = defaultdict(list)
    for number, row in enumerate(zip(*filter(None, members), strict=True)):
        rows[_place_of_row(row)].append(number)
    return dict(rows)


def _group(original: Any, lists: Sequence[Sequence[Any]], with_indices: bool = False) -> Any:
    regrouped = {}
    with unobserved():
        for (device, dtype), (members, indices) in original(lists, with_indices).items():
            rows_by_place = _rows_by_place(members)
            for place, rows in rows_by_place.items():
                group = members, indices
                if len(rows_by_place) > 1:
                    group = [_picked(tensors, rows) for tensors in members], _picked(indices, rows)
                regrouped[DEVICES[place] if place >= 0 else device, dtype] = group
    return regrouped


def _picked(values: Sequence[Any], rows: Sequence[int]) -> list[Any]:
    return [values[row] for row in rows] if values else []


def install() -> None:
    around(C, "_group_tensors_by_device_and_dtype")(_group)
