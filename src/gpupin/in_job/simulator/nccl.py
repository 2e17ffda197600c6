"""The operators of the simulated "nccl" backend. gloo moves the data, and this raises the errors that NCCL would."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpupin.in_job.simulator import compat
from gpupin.in_job.simulator.base import Arguments, Keywords, cannot_simulate
from gpupin.in_job.simulator.communicators import DATA_TAG, Group, groups
from gpupin.in_job.simulator.driver import CPU
from gpupin.in_job.simulator.rules import Argument, Operator
from gpupin.in_job.simulator.tags import place

_POINT_TO_POINT = ("send", "recv_")
# For these, NCCL compares element counts but gloo compares shapes, so the tensors are flattened.
_FLAT = ("_allgather_base_", "_reduce_scatter_base_")
_OF_ONE_TENSOR = ("allreduce_", "broadcast_", "reduce_", *_POINT_TO_POINT)
# The position of the list that must hold only one tensor.
_ONE_TENSOR_AT = {**dict.fromkeys(_OF_ONE_TENSOR, 0), "scatter_": 0, "gather_": 1, "allgather_": 1}
_WITHOUT_GAPS = (*_OF_ONE_TENSOR, *_FLAT, "alltoall_base_")
_DEFAULT_TIMEOUT = -1  # This value selects the group's own timeout.
_BITWISE = {5: "BAND", 6: "BOR", 7: "BXOR"}  # The keys are ReduceOp's values.
_NO_CPU = "No backend type associated with device type cpu"


def run(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Run an operator of the c10d namespace, which is what a ProcessGroup's methods call."""
    boxed = args[operator.arguments.index("process_group")] if "process_group" in operator.arguments else None
    pg = None if boxed is None else dist.ProcessGroup.unbox(boxed)
    group = None if pg is None else groups.get(pg)
    if group is None or "barrier" in operator.name:
        return operator.call(*args, **kwargs)
    arguments = list(operator.tensors(args, kwargs))
    if not _is_for_nccl(group, arguments):
        return operator.call(*args, **kwargs)
    _check(operator, args, arguments, group.gloo.size())
    # A gather may copy its results to other GPUs, so there the input decides which communicator runs.
    ordinal = arguments[-1 if "gather" in operator.name else 0].place
    if operator.name in _POINT_TO_POINT:
        result = _send_or_receive(operator, group, ordinal, *args)
    else:
        group.launch(ordinal, describe(operator.family.lstrip("_"), pg))
        result = _run_collective(operator, group, args, kwargs)
    if group.batch is not None:
        group.batch.append(dist.Work.unbox(result[-1] if isinstance(result, tuple) else result))
    return result


def launch_functional(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Check a functional collective, whose C++ calls the group unseen. Return the group if NCCL would run it."""
    pg = dict(zip(operator.arguments, args, strict=False), **kwargs)["group_name"]
    if isinstance(pg, str):
        pg = dist.distributed_c10d._resolve_process_group(pg)  # type: ignore[attr-defined, arg-type]
    group = groups.get(pg) if isinstance(pg, dist.ProcessGroup) else None
    arguments = list(operator.tensors(args, kwargs))
    if group is None or any(argument.tensor.is_meta for argument in arguments):
        return None
    if not _is_for_nccl(group, arguments):
        return None
    group.launch(arguments[0].place, describe(operator.name, pg))
    return pg


def describe(collective: str, pg: Any) -> str:
    return f"{collective} in group {pg.group_name!r} ({pg.group_desc})"


def serves(pg: Any, tensor: Tensor) -> bool:
    """Whether this process group would hand this tensor to NCCL."""
    return pg in groups and place(tensor) >= 0


def check_reduction(number: int) -> None:
    if number in _BITWISE:
        raise ValueError(f"Cannot use ReduceOp.{_BITWISE[number]} with NCCL")


def _is_for_nccl(group: Group, arguments: Sequence[Argument]) -> bool:
    places = [argument.place for argument in arguments]
    if CPU in places and not group.takes_cpu:
        raise RuntimeError(_NO_CPU)
    if CPU in places and max(places) >= 0:
        raise ValueError("Tensors must be CUDA and dense")
    return max(places, default=CPU) >= 0


def _check(operator: Operator, args: Arguments, arguments: Sequence[Argument], size: int) -> None:
    tensors = [argument.tensor for argument in arguments]
    if operator.name == "recv_any_source_":
        raise NotImplementedError("ProcessGroupNCCL does not support recvAnysource")
    if operator.name in _ONE_TENSOR_AT and len(args[_ONE_TENSOR_AT[operator.name]]) > 1:
        raise RuntimeError("Expecting one tensor only but got multiple")
    if any(tensor.is_sparse for tensor in tensors):
        raise RuntimeError(
            "NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead."
            if operator.name == "allreduce_"
            else "Tensors must be CUDA and dense"
        )
    if operator.name in _WITHOUT_GAPS and any(map(_has_gaps, tensors)):
        raise ValueError("Tensors must be contiguous")
    if "reduce_op" in operator.arguments and compat.OPERATORS_SHOW_THEIR_REDUCTION:
        check_reduction(args[operator.arguments.index("reduce_op")].op())
    if operator.name == "_allgather_base_":
        output, given = args[:2]
        if output.dtype != given.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if output.numel() != given.numel() * size:
            raise ValueError("output tensor size must be equal to world_size times input tensor size")
    if operator.name == "_reduce_scatter_base_":
        check_reduce_scatter(args[0], args[1], size)


def check_reduce_scatter(output: Tensor, given: Tensor, size: int) -> None:
    if output.dtype != given.dtype:
        raise TypeError("input tensor must be the same type as the output tensor.")
    if output.numel() * size != given.numel():
        raise ValueError("input tensor must be the same size as output size times world size")


def _send_or_receive(
    operator: Operator, group: Group, ordinal: int, tensors: Sequence[Tensor], boxed: Any, peer: int, tag: int
) -> Any:
    if peer == group.rank:
        raise cannot_simulate("sending to the rank itself")
    group.connect_to(peer, ordinal)
    return operator.call([_flat(tensors[0])], boxed, peer, DATA_TAG)


def _run_collective(operator: Operator, group: Group, args: Arguments, kwargs: Keywords) -> Any:
    if operator.name in _FLAT:
        return args[0], operator.call(_flat(args[0]), _flat(args[1]), *args[2:], **kwargs)[1]
    if operator.name == "allgather_" and len({part.shape for part in args[0][0]}) > 1:
        return args[0], _gather_unevenly(args[0][0], args[1][0], args[2], group.rank)
    if operator.name == "reduce_" and args[operator.arguments.index("root_rank")] != group.rank:
        # gloo would leave partial sums in the tensor of a rank that is not the root.
        return operator.call([args[0][0].clone()], *args[1:], **kwargs)
    return operator.call(*args, **kwargs)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


def _has_gaps(tensor: Tensor) -> bool:
    """Whether the elements are not dense in memory. A permuted tensor passes, as in some torch releases."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    return not tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def _gather_unevenly(parts: Sequence[Tensor], own: Tensor, boxed: Any, rank: int) -> Any:
    """Gather unequal shapes by one broadcast per rank, as torch does for NCCL. Return the finished work."""
    parts[rank].copy_(own)
    for root, part in enumerate(parts):
        _, work = torch.ops.c10d.broadcast_([part], boxed, root, 0, False, _DEFAULT_TIMEOUT)
        dist.Work.unbox(work).wait()
    return work
