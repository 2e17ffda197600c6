"""Two things that the dispatch mode cannot see into: custom autograd Functions, and `torch.autograd.grad`."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gpupin.in_job.hooking import torch_compat
from gpupin.in_job.hooking.patching import replace
from gpupin.in_job.training import torch_internals
from gpupin.in_job.training.loss import following, internals, opaque, rows, sites, tags, tail
from gpupin.in_job.training.loss.following import kinds_in
from gpupin.in_job.training.loss.kinds import PER_RANK, Kind, Meant, Node, Own, Rows, shares_of
from gpupin.in_job.training.loss.step import thread


@cache
def intercept() -> None:
    original = vars(torch.autograd.Function)["apply"]

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = original.__get__(None, function)
        if torch_compat.is_compiling() or not thread.is_followed or thread.in_compiler:
            return run(*args, **kwargs)
        return _apply(function, run, args, kwargs)

    internals.never_compile(apply)
    replace(torch.autograd.Function, "apply", classmethod(apply))


@torch_internals.uncompiled
def _apply(function: Any, run: Any, args: Any, kwargs: Any) -> Any:
    """An extension fills its results unseen. They are then without a kind, or as empty_like() has left them."""
    result = run(*args, **kwargs)
    results = list(kinds_in(result))
    is_blank = [kind is None or (isinstance(kind, Rows) and kind.is_blank) for _, kind in results]
    if any(blank and tensor.requires_grad for blank, (tensor, _) in zip(is_blank, results, strict=True)):
        with following.switched(False):
            opaque.label_results(function, run, args, kwargs, [tensor for tensor, _ in results])
    return result


def explain_gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], gradients: Sequence[Tensor | None]
) -> None:
    """The gradient of a sum by a sample's input is that sample's own. That of a mean is off by a factor."""
    kinds = [kind for _, kind in kinds_in(list(outputs)) if kind]
    for tensor, gradient in zip(inputs, gradients, strict=False) if kinds else ():
        if gradient is not None and isinstance(tensor, Tensor):
            tags.give(gradient, _kind_of_gradient(kinds, tags.kind_of(tensor)))


def _kind_of_gradient(outputs: list[Kind], of_input: Kind | None) -> Kind:
    if own := next((kind for kind in outputs if isinstance(kind, Own)), None):
        return own.plain()
    terms = [tail.as_one_term(kind) for kind in outputs if isinstance(kind, Node)]
    spread = [kind for kind in outputs if isinstance(kind, Rows)]
    if isinstance(of_input, Rows) and all(terms) and len(terms) + len(spread) == len(outputs):
        kind = rows.derived(of_input.layout, [dataclasses.replace(of_input, scales=()), *spread])
        kind.is_relative = any(term and term.count is not None for term in terms)
        kind.scales = tuple(scale for term in terms if term for scale in term.scales)
        return kind
    if thread.in_per_rank or all(kind.is_assumed or isinstance(kind, Meant) for kind in outputs):
        return Meant(frozenset().union(*map(shares_of, outputs)))
    cures = "pass the loss's sums through gpupin.total(), and the gradients too", PER_RANK
    return Own(sites.here(), "torch.autograd.grad gives the gradient of this rank's samples alone", cures)
