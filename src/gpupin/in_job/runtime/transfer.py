"""`gpupin.to_device`"""

import sys
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import dlpack

from gpupin.in_job.runtime.device import own_device
from gpupin.in_job.runtime.nested import map_leaves

_DLPACK_CUDA = (2, 13)  # device memory, and managed memory


def to_device(batch: Any, device: torch.device | str | int | None = None) -> Any:
    """Put the tensors and arrays in a batch on this rank's device, or the one given, from any thread.

    Containers keep their types. NumPy, DLPack and CUDA arrays become tensors, without a copy if they are there
    already. Everything else passes through.
    """
    target = own_device() if device is None else torch.device(device)
    return map_leaves(lambda leaf: _moved(leaf, target), batch)


def _moved(leaf: Any, device: torch.device) -> Any:
    value = _as_tensor(leaf)
    if isinstance(value, PackedSequence):
        return value.to(device)  # type: ignore[arg-type]
    if not isinstance(value, torch.Tensor):
        return leaf
    # Only a copy from pinned memory gains by not blocking, and torch keeps that memory alive for it.
    return value.to(device, non_blocking=device.type == "cuda" and value.is_cpu)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, type)):
        return value
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        if value.dtype.kind not in "biufc" or value.dtype.char in "gG":  # text, dates, objects, long doubles
            return value
        if type(value).__name__ == "MaskedArray":  # a tensor would lose the mask
            return value
        value = value.view(value.dtype.str)  # torch knows each type by only one of NumPy's names for it
        odd_strides = any(stride < 0 or stride % value.itemsize for stride in value.strides)
        if odd_strides or not (value.flags.writeable and value.dtype.isnative):
            value = numpy.array(value, value.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(value)
    if hasattr(value, "__dlpack__"):
        kind, ordinal = value.__dlpack_device__()
        # Producers refuse, or order against the wrong stream, unless their GPU is current.
        with torch.cuda.device(ordinal if kind in _DLPACK_CUDA else -1):
            return dlpack.from_dlpack(value)
    if repr(type(value)) == "<class 'PyCapsule'>" and '"dltensor' in repr(value):
        return dlpack.from_dlpack(value)
    if interface := getattr(value, "__cuda_array_interface__", None):
        tensor = torch.as_tensor(value)
        if interface.get("stream") is not None:  # the producer's work there may not be done
            torch.cuda.synchronize(tensor.device)
        return tensor
    return value
