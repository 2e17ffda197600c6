"""Compare the ranks' tensors, and make them equal."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from gpupin.base.errors import GpupinError
from gpupin.in_job.runtime.lockstep import Lockstep, SyncPoint, digest
from gpupin.in_job.training import torch_internals

SAME_MODELS_FIX = "build, grow, freeze and thaw the model alike on every rank"

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_JOINED_BYTES = 1 << 20
_ROUNDING = 1e-6  # a relative error. GPUs of different models may round a step differently


def has_plain_values(parameter: Tensor) -> bool:
    """Whether it can be summed and compared, which a quantized, offloaded or sharded parameter cannot."""
    plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided and not parameter.is_meta
    return plain and parameter.is_floating_point() and parameter.element_size() > 1


def names(models: Sequence[nn.Module]) -> dict[int, str]:
    """The names of the models' parameters and buffers, by their ids."""
    return {
        id(tensor): f"{type(model).__name__}.{name}"
        for model in models
        for name, tensor in chain(model.named_parameters(), model.named_buffers())
    }


def difference(lockstep: Lockstep, tensors: Sequence[Tensor], models: Sequence[nn.Module]) -> GpupinError:
    """The error for ranks whose tensors have proved not to match. It is collective."""
    known = names(models)
    tables = lockstep.exchange([f"{known.get(id(t), 'a tensor')} {list(t.shape)} {t.dtype}" for t in tensors])
    fixes = [SAME_MODELS_FIX]
    for row in zip_longest(*tables, fillvalue="nothing"):
        for rank, entry in enumerate(row):
            if entry != row[0]:
                return GpupinError(
                    f"the ranks' models differ: rank 0 has {row[0]}, and rank {rank} {entry}", (), fixes
                )
    return GpupinError("the ranks' models differ: a parameter was replaced on only some of them", (), fixes)


def in_batches(tensors: Sequence[Tensor], limit: int) -> Iterator[list[list[Tensor]]]:
    """Batches of at most `limit` bytes, or of one larger tensor. Each has a list for every type and device."""
    kinds: dict[Any, list[Tensor]] = {}
    filled = 0
    for tensor in tensors:
        size = tensor.nbytes
        if kinds and filled + size > limit:
            yield list(kinds.values())
            kinds, filled = {}, 0
        if size:
            kinds.setdefault((tensor.dtype, tensor.is_cpu), []).append(tensor)
            filled += size
    if kinds:
        yield list(kinds.values())


@torch.no_grad()
def joint_checksum(tensors: Sequence[Tensor]) -> int:
    """One checksum for them all. Small tensors are joined first, which saves a call for each."""
    kinds = chain.from_iterable(in_batches(tensors, _JOINED_BYTES))
    return digest(checksums(torch_internals.flatten(kind) if len(kind) > 1 else kind[0] for kind in kinds))


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Sums of bit patterns, which are exact in any order and are not upset by NaN."""
    sums = []
    for tensor in tensors:
        values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        integer = _INTEGERS[values.element_size()]
        sums.append(values.view(integer).sum(dtype=integer))
    return torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []


def find_drift(
    lockstep: Lockstep, parameters: Sequence[Tensor], name_of: Callable[[Tensor], str]
) -> str | None:
    """Describe the first parameter that differs between ranks, if any. Mere rounding is corrected. It is collective."""
    if lockstep.all_equal(joint_checksum(parameters), SyncPoint.STEP):
        return None
    tables = lockstep.exchange(checksums(parameters))
    if len(set(map(len, tables))) > 1:
        return "they have different numbers of parameters"
    for parameter, row in zip(parameters, zip(*tables, strict=True), strict=True):
        if len(set(row)) > 1:
            name = name_of(parameter)
            first, *others = lockstep.exchange(parameter.detach().cpu())
            for rank, values in enumerate(others, 1):
                if values.shape != first.shape:
                    return f"rank {rank}'s {name} differs from rank 0's in shape"
                if not (gap := (values - first).abs().max().item()) <= _ROUNDING * first.abs().max().item():
                    return f"rank {rank}'s {name} differs from rank 0's, by up to {gap:.3g}"
            parameter.data.copy_(first)
    return None
