"""`gpupin.total`: the sum over the ranks, with gradients."""

import functools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gpupin.base.errors import GpupinError, bad_usage
from gpupin.in_job.runtime.device import own_device
from gpupin.in_job.runtime.lockstep import Lockstep, SyncPoint, current_lockstep, digest
from gpupin.in_job.runtime.nested import leaves, map_leaves
from gpupin.in_job.training import all_reduce, engine
from gpupin.in_job.training.collectives import stand_ins
from gpupin.in_job.training.loss import following, sites
from gpupin.in_job.training.loss.step import step
from gpupin.in_job.training.state import training_state

_Value = TypeVar("_Value")
_KEPT_TOTALS = 64
_HALVES = (torch.float16, torch.bfloat16)


class SumOverRanks(torch.autograd.Function):
    """Every rank's loss may use the sum, so the gradient of one rank's part is the sum of all ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, group: Any) -> Tensor:
        ctx.group = group
        wide = torch.float32 if part.dtype in _HALVES else part.dtype
        total = part.to(own_device(), wide, copy=True, memory_format=torch.contiguous_format)
        all_reduce.add_over_ranks(torch.view_as_real(total) if total.is_complex() else total, group)
        return total.to(part.device, part.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _sum_over_ranks(gradient, ctx.group), None


def _sum_over_ranks(part: Tensor, group: Any = None) -> Tensor:
    return SumOverRanks.apply(part, group)  # type: ignore[no-any-return, no-untyped-call]


class _Form(NamedTuple):
    """What the ranks must agree on before they add a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool
    on_cpu: bool


@following.unfollowed
def total(value: _Value) -> _Value:
    """The sum over the ranks of a number, tensor or array, or of each in a container. Every rank must call it.

    It carries gradients, so a loss that is computed from totals has one process's value and gradient.
    """
    forms = map_leaves(_form, value, _is_array)
    if (lockstep := current_lockstep()) is None:
        return value
    state = training_state()
    metrics = [leaf for leaf in leaves(value, _is_array) if not (isinstance(leaf, Tensor) and leaf.grad_fn)]
    state.evaluations.note_reduction(
        sites.here(), sum(math.prod(getattr(leaf, "shape", ())) for leaf in metrics)
    )
    all_forms = [forms] * lockstep.size
    if len(set(lockstep.sync(SyncPoint.TOTAL, digest(forms)))) > 1:
        if isinstance(value, Mapping) and (joined := _total_of_all_keys(value, lockstep)) is not None:
            return joined  # type: ignore[no-any-return]
        all_forms = lockstep.exchange(forms)
    columns = [leaves(each, lambda form: isinstance(form, _Form)) for each in all_forms]
    if len(set(map(len, columns))) > 1:
        raise GpupinError("the ranks passed total() containers of different sizes")
    parts = stand_ins.without_stand_ins(leaves(value, _is_array), lockstep, state.batches)
    sums = iter(_add(parts, list(zip(*columns, strict=True)), lockstep))
    return map_leaves(lambda _: next(sums), value, _is_array)  # type: ignore[no-any-return]


def sum_with_gradient(part: Tensor) -> Tensor:
    """It is for a tensor that needs a gradient on some rank, since all ranks must then run its backward."""
    engine.intercept_backward()
    training_state().has_totals = True
    return _sum_over_ranks(part if part.requires_grad else part.detach().requires_grad_())


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray"


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        needs_gradient = value.requires_grad and torch.is_grad_enabled()
        return _Form(tuple(value.shape), value.dtype, needs_gradient, value.is_cpu)
    if isinstance(value, numbers.Number) or type(value).__module__ == "numpy":
        return "a number"
    if value is None or isinstance(value, str):
        return None
    raise bad_usage(f"total() adds numbers, tensors and arrays, not {type(value).__name__}")


def _total_of_all_keys(mapping: Any, lockstep: Lockstep) -> Any:
    """A rank may lack a key, as a Counter lacks a class that its rank never saw. It is None if none does."""
    all_keys = lockstep.exchange(list(mapping))
    if all(keys == all_keys[0] for keys in all_keys) and not any(lockstep.exchange(_is_nested(mapping))):
        return None
    joined = mapping.copy()
    joined.clear()
    for key in dict.fromkeys(key for keys in all_keys for key in keys):
        joined[key] = total(mapping.get(key, 0))
    return joined


def _is_nested(mapping: Any) -> bool:
    return any(isinstance(item, Mapping) for item in mapping.values())


def _add(parts: list[Any], forms: list[Sequence[Any]], lockstep: Lockstep) -> list[Any]:
    """`forms` has, for each part, what every rank has in its place."""
    on_host = [n for n, column in enumerate(forms) if set(column) == {"a number"}]
    sums = list(parts)
    if on_host:
        by_rank = lockstep.exchange({n: parts[n] for n in on_host})
        for n in on_host:
            sums[n] = sum(theirs[n] for theirs in by_rank)
            if type(sums[n]) is int and len(step.totals) < _KEPT_TOTALS:
                step.totals.add(sums[n])
    for n, column in enumerate(forms):
        if tensors := [form for form in column if isinstance(form, _Form)]:
            sums[n] = _add_tensor(parts[n], tensors)
    return sums


def _add_tensor(part: Any, forms: list[_Form]) -> Tensor:
    """A rank that has had nothing to add may still hold the plain 0 with which it began."""
    if len({form.shape for form in forms}) > 1:
        first, other, *_ = dict.fromkeys(form.shape for form in forms)
        raise GpupinError(
            f"total() cannot add shapes {list(first)} and {list(other)}",
            fixes=[
                "sum over the samples first: gpupin.total(x.sum(0))",
                "gpupin.gather(), to join the ranks' rows",
            ],
        )
    dtype = functools.reduce(torch.promote_types, (form.dtype for form in forms))
    dtype = dtype if dtype.is_floating_point or dtype.is_complex else torch.int64  # as torch.sum does
    if not isinstance(part, Tensor):
        part = torch.full(forms[0].shape, part or 0, device="cpu" if forms[0].on_cpu else own_device())
    part = part.to(dtype)
    if any(form.needs_gradient for form in forms):
        return sum_with_gradient(part)
    return _sum_over_ranks(part.detach())
