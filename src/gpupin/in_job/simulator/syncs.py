"""The calls that make the host wait for a stream, which `torch.cuda.set_sync_debug_mode` warns of or refuses.

As on CUDA, `torch.cuda.synchronize()` and `Event.synchronize()` are not reported.
"""

import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gpupin.in_job.simulator import timeline
from gpupin.in_job.simulator.base import Arguments, C, Keywords
from gpupin.in_job.simulator.driver import CPU, process, thread
from gpupin.in_job.simulator.rules import Operator
from gpupin.in_job.simulator.tags import storage_of

_OFF, _WARN, _ERROR = range(3)
_MESSAGE = "called a synchronizing CUDA operation"
_HERE = os.path.dirname(__file__) + os.sep
# The host needs a value from the GPU for these: to return it, to size the result, or to check for an error.
_READING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
    "_linalg_check_errors",
}


class _Thread(threading.local):
    muted = False


_thread = _Thread()


@contextmanager
def muted() -> Iterator[None]:
    """Report nothing, around code that reads values on the CPU where its CUDA counterpart does not."""
    outer, _thread.muted = _thread.muted, True
    try:
        yield
    finally:
        _thread.muted = outer


def wait_for(ordinal: int, stream_id: int | None = None) -> None:
    """Wait for a stream of this GPU, by default the current one."""
    if _thread.muted:
        return
    if process.sync_debug_mode != _OFF:
        _report()
    timeline.wait_until(
        timeline.idle_at(ordinal, thread.streams.get(ordinal, 0) if stream_id is None else stream_id)
    )


def _report() -> None:
    if process.sync_debug_mode == _ERROR:
        raise RuntimeError(_MESSAGE)
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_HERE):
        level, frame = level + 1, frame.f_back
    warnings.warn(_MESSAGE, stacklevel=level)


def before(operator: Operator, args: Arguments, kwargs: Keywords, place: int) -> None:
    """Wait if the operator synchronizes. Its result will be on `place`."""
    if _synchronizes(operator, dict(zip(operator.arguments, args, strict=False), **kwargs), place):
        wait_for(max([place, *(_place(argument) for argument in args if isinstance(argument, Tensor))]))


def _synchronizes(operator: Operator, given: Keywords, place: int) -> bool:
    if operator.family == "_to_copy":
        return not given.get("non_blocking") and _crosses(given["self"], place)
    if operator.family == "copy":
        return not given.get("non_blocking") and _crosses(given["src"], _place(given["self"]))
    if place < 0:
        return False
    if operator.is_indexing:
        return _indexing_synchronizes(given)
    if operator.name == "repeat_interleave":
        return given.get("output_size") is None
    return operator.name in _READING


def _place(tensor: Tensor) -> int:
    return int(storage_of(tensor)._place)


def _crosses(source: Any, target: int) -> bool:
    """Whether a copy goes between the host and a GPU. A copy from one GPU to another does not block."""
    if not isinstance(source, Tensor) or source.is_meta or not source.numel():
        return False
    low, high = sorted((_place(source), target))
    return low == CPU and high >= 0


def _indexing_synchronizes(given: Keywords) -> bool:
    indices = [index for index in given["indices"] if index is not None]
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    if len(masks) == len(indices) == 1 and "values" in given and not given.get("accumulate"):
        # One value from the host goes to `masked_fill_`, which need not count the mask's elements.
        is_number = isinstance((thread.call or [None])[-1], (int, float))
        if is_number or (given["values"].numel() == 1 and _place(given["values"]) == CPU):
            return False
    return bool(masks) or any(_place(index) == CPU for index in indices)


@cache
def _say_that_it_is_a_prototype() -> None:
    warnings.warn(
        "Synchronization debug mode is a prototype feature and does not yet detect all synchronizing operations",
        stacklevel=3,
    )


def _set_mode(mode: int) -> None:
    _say_that_it_is_a_prototype()
    if mode not in (_OFF, _WARN, _ERROR):
        raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
    process.sync_debug_mode = mode
    process.watches_syncs = mode != _OFF or bool(process.busy_until)


def install() -> None:
    C._cuda_set_sync_debug_mode = _set_mode
    C._cuda_get_sync_debug_mode = lambda: process.sync_debug_mode
