"""Collectives and reductions that NCCL has and gloo lacks (in some torch releases), built from gloo's.

They wrap ProcessGroup's methods, because the dispatch mode cannot see all of the reduction that was asked for.
They finish before they return, even with `async_op=True`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpupin.in_job.hooking.patching import around
from gpupin.in_job.simulator import compat, nccl
from gpupin.in_job.simulator.base import Arguments, C, Keywords

Tensors = Tensor | Sequence[Tensor]


def _listed(tensors: Tensors) -> Sequence[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _joined(tensors: Tensors) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in _listed(tensors)])


def _is_for_nccl(pg: Any, args: Arguments) -> bool:
    return bool(args) and any(nccl.serves(pg, tensor) for tensor in _listed(args[0]))


def _reduction_among(args: Arguments, kwargs: Keywords) -> Any:
    """Return the call's ReduceOp, which comes inside an options object, or bare, or not at all."""
    for value in (*args, *kwargs.values()):
        if hasattr(value, "reduceOp"):
            return value.reduceOp
        if isinstance(value, dist.ReduceOp):
            return dist.ReduceOp(value) if isinstance(value, dist.ReduceOp.RedOpType) else value
    return dist.ReduceOp(dist.ReduceOp.SUM)


def _finished(results: Tensors) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(list(_listed(results)))
    return C._distributed_c10d._create_work_from_future(future)


def _gloo_reduces_alike(reduction: Any, tensors: Tensors) -> bool:
    nccl.check_reduction(int(reduction.op))
    if reduction.op == dist.ReduceOp.AVG:
        return compat.GLOO_AVERAGES and all(tensor.is_floating_point() for tensor in _listed(tensors))
    if reduction.op == dist.ReduceOp.SUM:
        return all(tensor.dtype != torch.bool for tensor in _listed(tensors))
    return bool(reduction.op != dist.ReduceOp.PREMUL_SUM)


def _reduced(pg: Any, tensors: Tensors, reduction: Any) -> Tensor:
    """Return the all-reduced elements of `tensors`, in a new flat tensor."""
    total, options = _joined(tensors), dist.AllreduceOptions()
    if reduction.op == dist.ReduceOp.PREMUL_SUM:
        if not total.is_floating_point():
            raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")
        total *= reduction.__getstate__()[1]
    elif total.dtype == torch.bool and reduction.op == dist.ReduceOp.AVG:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    elif total.dtype == torch.bool and reduction.op == dist.ReduceOp.SUM:
        # A sum of bytes would leave values other than 0 and 1, and overflow.
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
    elif reduction.op != dist.ReduceOp.AVG:
        options.reduceOp = reduction
    pg.allreduce([total], options).wait()
    if reduction.op == dist.ReduceOp.AVG:
        divide(total, pg.size())
    return total


def divide(total: Tensor, size: int) -> None:
    is_integer = not (total.is_floating_point() or total.is_complex())
    total.div_(size, rounding_mode="trunc" if is_integer else None)


def _all_reduce(original: Any, pg: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_for_nccl(pg, args) or _gloo_reduces_alike(
        reduction := _reduction_among(args, kwargs), args[0]
    ):
        return original(pg, *args, **kwargs)
    for tensor in _listed(args[0]):
        tensor.data.copy_(_reduced(pg, tensor, reduction).view(tensor.shape))
    return _finished(args[0])


def _reduce(original: Any, pg: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_for_nccl(pg, args) or _gloo_reduces_alike(
        reduction := _reduction_among(args, kwargs), args[0]
    ):
        return original(pg, *args, **kwargs)
    root = args[1] if len(args) > 1 else kwargs.get("opts", kwargs.get("root", 0))
    for tensor in _listed(args[0]):
        total = _reduced(pg, tensor, reduction)
        if getattr(root, "rootRank", root) == pg.rank():
            tensor.data.copy_(total.view(tensor.shape))
    return _finished(args[0])


def _reduce_scatter(original: Any, pg: Any, *args: Any, **kwargs: Any) -> Any:
    """Reduce-scatter by an all-reduce of the whole input, of which each rank keeps its own part."""
    if not _is_for_nccl(pg, args):
        return original(pg, *args, **kwargs)
    reduction, outputs, inputs = _reduction_among(args, kwargs), _listed(args[0]), _listed(args[1])
    if isinstance(args[0], Tensor) and not isinstance(args[1], Tensor):
        inputs = [args[1]]
    is_whole = isinstance(inputs[0], Tensor)
    # Every gloo handles a sum of whole tensors correctly, and none takes parts of different sizes.
    is_known = compat.GLOO_REDUCE_SCATTERS or reduction.op == dist.ReduceOp.SUM
    if _gloo_reduces_alike(reduction, outputs) and is_whole and is_known:
        return original(pg, *args, **kwargs)
    for output, given in zip(outputs, inputs, strict=True):
        if is_whole:
            nccl.check_reduce_scatter(output, given, pg.size())
        sizes = [output.numel()] * pg.size() if is_whole else [part.numel() for part in given]
        output.data.copy_(_reduced(pg, given, reduction).split(sizes)[pg.rank()].view(output.shape))
    return _finished(outputs)


def _all_to_all(original: Any, pg: Any, *args: Any, **kwargs: Any) -> Any:
    """Exchange lists as one flat tensor, because gloo takes lists of equal shapes only, or none at all."""
    if not _is_for_nccl(pg, args):
        return original(pg, *args, **kwargs)
    outputs, inputs = args[:2]
    output_sizes = [output.numel() for output in outputs]
    input_sizes = [given.numel() for given in inputs]
    received = _joined(outputs)
    pg.alltoall_base(received, _joined(inputs), output_sizes, input_sizes, dist.AllToAllOptions()).wait()
    for output, part in zip(outputs, received.split(output_sizes), strict=True):
        output.data.copy_(part.view_as(output))
    return _finished(outputs)


def reshard(pg: Any, shard: Tensor, gather_dim: int, shard_dim: int) -> Tensor:
    """Do DTensor's all-to-all, whose own kernel exchanges lists in some releases."""
    sent = torch.stack(shard.chunk(pg.size(), shard_dim)).contiguous()
    received = torch.empty_like(sent)
    pg.alltoall_base(received, sent, [], [], dist.AllToAllOptions()).wait()
    return torch.cat(received.unbind(), gather_dim)


def install() -> None:
    if not dist.is_available():
        return
    around(dist.ProcessGroup, "alltoall")(_all_to_all)
    around(dist.ProcessGroup, "reduce")(_reduce)
    for name in ("allreduce", "allreduce_coalesced"):
        around(dist.ProcessGroup, name)(_all_reduce)
    for name in compat.reduce_scatter_methods():
        around(dist.ProcessGroup, name)(_reduce_scatter)
