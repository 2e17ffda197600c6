"""Give every rank rank 0's values of some tensors, with few collectives and few calls."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpupin.in_job.training import torch_internals
from gpupin.in_job.training.comparing import in_batches

_BATCH_BYTES, _KEPT_BYTES = 64 << 20, 1 << 20
# torch's kernels for lists of tensors lack some of the other types.
_COMMON_TYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}


class _Parcel:
    """Tensors that travel together, as bytes. It writes through `.data`, so that a retained graph sees no change."""

    def __init__(self, kinds: list[list[Tensor]], device: torch.device) -> None:
        kinds.sort(key=lambda kind: -kind[0].element_size())  # with the widest type first, each stays aligned
        self._kinds = [[tensor.data for tensor in kind] for kind in kinds]
        sizes = [sum(tensor.nbytes for tensor in kind) for kind in kinds]
        self._flat = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        self._views = []
        for kind, part in zip(kinds, self._flat.split(sizes), strict=True):
            pieces = part.view(kind[0].dtype).split([tensor.numel() for tensor in kind])
            self._views.append([piece.view(tensor.shape) for piece, tensor in zip(pieces, kind, strict=True)])

    def broadcast(self, group: Any, source: int = 0) -> None:
        is_source = dist.get_rank() == source
        if is_source:
            _copy(self._views, self._kinds)
        dist.broadcast(self._flat, source, group)
        if not is_source:
            _copy(self._kinds, self._views)


class BufferBroadcast:
    """Buffers are sent after every backward. If they are small, their parcel is kept for as long as they stay put."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self._device = group, device
        self._buffers: Sequence[Tensor] | None = None
        self._parcels: list[_Parcel] | None = None

    def __call__(self, buffers: Sequence[Tensor]) -> None:
        """The caller must give another list whenever a buffer has been replaced or has moved."""
        if buffers is not self._buffers:
            self._buffers, self._parcels = buffers, None
            if sum(buffer.nbytes for buffer in buffers) <= _KEPT_BYTES:
                self._parcels = [_Parcel(kinds, self._device) for kinds in in_batches(buffers, _KEPT_BYTES)]
        if self._parcels is None:
            broadcast(buffers, self._group, self._device)
        for parcel in self._parcels or ():
            parcel.broadcast(self._group)


def broadcast(tensors: Sequence[Tensor], group: Any, device: torch.device, source: int = 0) -> None:
    for kinds in in_batches([tensor for tensor in tensors if tensor.layout == torch.strided], _BATCH_BYTES):
        _Parcel(kinds, device).broadcast(group, source)


def _copy(targets: list[list[Tensor]], sources: list[list[Tensor]]) -> None:
    for some_targets, some_sources in zip(targets, sources, strict=True):
        if some_targets[0].dtype in _COMMON_TYPES:
            torch_internals.copy_all(some_targets, some_sources)
        else:
            for target, source in zip(some_targets, some_sources, strict=True):
                target.copy_(source)
