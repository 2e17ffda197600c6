"""The C functions beneath torch.cuda.comm, with which DataParallel copies tensors between one process's GPUs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpupin.in_job.hooking.patching import replace
from gpupin.in_job.simulator.base import C, refusing

Tensors = Sequence[Tensor]


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


def _require_gpus(tensors: Tensors, role: str) -> None:
    which = "output tensor" if role == "output" else "tensor"
    for index, tensor in enumerate(tensors):
        _require(
            tensor.is_cuda,
            f"Expected all {role} tensors to be CUDA tensors, but {which} at index {index} has device "
            f"'{tensor.device}'",
        )


def _resized(tensor: Tensor, dim: int, size: int) -> list[int]:
    shape = list(tensor.shape)
    shape[dim] = size
    return shape


def _copy_to(tensor: Tensor, ordinal: int) -> Tensor:
    _require(ordinal >= 0, f"Expected non-negative device index, but got {ordinal}")
    return tensor.to(ordinal, non_blocking=True)


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [_copy_to(tensor, ordinal) for ordinal in devices]


def _broadcast_out(tensor: Tensor, outputs: Tensors) -> list[Tensor]:
    _require_gpus(outputs, "output")
    for index, output in enumerate(outputs):
        _require(
            output.shape == tensor.shape,
            f"Expected all output tensors to have same shape as the source tensor {list(tensor.shape)}, "
            f"but output tensor at index {index} has shape {list(output.shape)}",
        )
    return [output.copy_(tensor, non_blocking=True) for output in outputs]


def _broadcast_coalesced(tensors: Tensors, devices: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    on_first = all(tensor.get_device() == devices[0] for tensor in tensors)
    _require(on_first, f"All tensors must be on devices[0]: {devices[0]}")
    return [list(tensors), *([_copy_to(t.detach(), ordinal) for t in tensors] for ordinal in devices[1:])]


def _scatter(tensor: Tensor, devices: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Tensor]:
    _require(devices, "Expected at least one device to scatter to")
    if sizes is None:
        pieces = tensor.chunk(len(devices), dim)
    else:
        _require(
            len(sizes) == len(devices),
            "Expected devices and chunk_sizes to be of same length, but got "
            f"len(devices) = {len(devices)} and len(chunk_sizes) = {len(sizes)}",
        )
        pieces = tensor.split_with_sizes(sizes, dim)
    pairs = zip(pieces, devices, strict=False)
    return [piece if ordinal == piece.get_device() else _copy_to(piece, ordinal) for piece, ordinal in pairs]


def _scatter_out(tensor: Tensor, outputs: Tensors, dim: int, streams: Any) -> list[Tensor]:
    _require(outputs, "Expected at least one output tensor to scatter to")
    _require_gpus(outputs, "output")
    whole, dim = tensor.size(dim), dim % tensor.dim()
    for index, output in enumerate(outputs):
        _require(
            output.dim() == tensor.dim() and _resized(output, dim, whole) == list(tensor.shape),
            f"Output tensor at index {index} has incorrect shape: {list(output.shape)}. Expected same shape "
            f"except for scatter dim {dim} as the source tensor: {list(tensor.shape)}",
        )
    sizes = [output.size(dim) for output in outputs]
    _require(
        sum(sizes) == whole,
        f"Total size for output tensors along scatter dim {dim} does not match the source tensor size at dim "
        f"{dim}. Expected {whole}, but got total size {sum(sizes)}",
    )
    pairs = zip(outputs, tensor.split_with_sizes(sizes, dim), strict=True)
    return [output.copy_(piece, non_blocking=True) for output, piece in pairs]


def _gathered_shape(tensors: Tensors, dim: int) -> list[int]:
    _require(tensors, "Expected at least one tensor to gather from")
    _require_gpus(tensors, "input")
    first = tensors[0]
    for index, tensor in enumerate(tensors):
        _require(
            tensor.dim() == first.dim(),
            "Expected all input tensors to have the same number of dimensions, but tensor at index "
            f"{index}has {tensor.dim()} dimensions, (expected {first.dim()})",
        )
        expected = _resized(first, dim, tensor.size(dim))
        _require(
            list(tensor.shape) == expected,
            f"Input tensor at index {index} has invalid shape {list(tensor.shape)}, but expected {expected}",
        )
    return _resized(first, dim, sum(tensor.size(dim) for tensor in tensors))


def _gather(tensors: Tensors, dim: int, destination: int | None) -> Tensor:
    _gathered_shape(tensors, dim)
    device = "cpu" if destination == -1 else "cuda" if destination is None else f"cuda:{destination}"
    return torch.cat([tensor.to(device, tensors[0].dtype) for tensor in tensors], dim)


def _gather_out(tensors: Tensors, output: Tensor, dim: int) -> Tensor:
    shape = _gathered_shape(tensors, dim)
    _require(
        list(output.shape) == shape,
        f"Expected out tensor to have shape {shape}, but got {list(output.shape)}",
    )
    return output.copy_(_gather(tensors, dim, output.get_device()))


def install() -> None:
    for function in (
        _broadcast,
        _broadcast_out,
        _broadcast_coalesced,
        _scatter,
        _scatter_out,
        _gather,
        _gather_out,
    ):
        setattr(C, function.__name__, function)
    # torch.cuda.comm does without NCCL if this says no.
    replace(torch.cuda.nccl, "is_available", lambda tensors: False)
    for name in (
        "all_reduce",
        "reduce",
        "broadcast",
        "all_gather",
        "reduce_scatter",
        "unique_id",
        "init_rank",
    ):
        setattr(C, f"_nccl_{name}", refusing(f"torch.cuda.nccl.{name}"))
