"""Measure whether a function keeps the samples apart.

It runs as it is, with some samples changed, and with all the others changed. No index of a result may hear of both
changes. A changed sample gets values from elsewhere in the same tensor, so that indices stay in range and
probabilities stay valid: NaN would be simpler, but it ends in a device-side assert or an illegal access.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpupin.in_job.rowwise import internals
from gpupin.in_job.rowwise.layouts import Layout, MixedError, Owners, among, common

_Batched = Sequence[tuple[Tensor, Layout]]


class Finding(NamedTuple):
    """What became of the samples in one output. It holds for other calls with arguments of the same form."""

    dim: int | None = None  # None if they did not reach it
    is_mixed: bool = False

    def layout(self, batched: _Batched, output: Tensor) -> Layout | None:
        if self.is_mixed:
            raise MixedError("mixes samples")
        if self.dim is None:
            return None
        size = output.shape[self.dim]
        spread = [(tensor.shape[layout.dim or 0], layout) for tensor, layout in batched if layout.is_spread]
        if same := [layout.along(0) for length, layout in spread if length == size]:
            return common(same).along(self.dim)
        return Layout(self.dim, among(layout.owners for _, layout in spread))


def probe(function: Callable[..., Any], args: Any, kwargs: Any, batched: _Batched) -> list[Finding] | None:
    """A finding for each tensor that the function returns. It is None if these arguments cannot show anything."""
    spread = [(tensor.detach(), layout, id(tensor)) for tensor, layout in batched if layout.is_spread]
    if any(tensor.numel() == 0 for tensor, _, _ in spread):
        return None
    # A single sample is measured beside a second one that is made from it.
    is_doubled = spread[0][1].owners.is_single
    originals, numbers = {}, {}
    for tensor, layout, key in spread:
        length = tensor.shape[layout.dim or 0]
        originals[key] = torch.cat([tensor, _shuffled(tensor)], layout.dim or 0) if is_doubled else tensor
        numbers[key] = [0] * length + [1] * length if is_doubled else _sample_numbers(layout.owners, length)

    def run(is_changed: Callable[[int], bool]) -> list[Tensor]:
        given = {
            key: _with_other_values(originals[key], layout.dim or 0, list(map(is_changed, numbers[key])))
            for _, layout, key in spread
        }
        return _run_on_copies(function, args, kwargs, given, spread[0][0].device)

    def compare(is_chosen: Callable[[int], bool]) -> list[Finding]:
        _, layout, key = spread[0]
        results = zip(plain, run(is_chosen), run(lambda number: not is_chosen(number)), strict=True)
        return [_finding(*three, list(map(is_chosen, numbers[key])), layout.dim or 0) for three in results]

    try:
        plain = run(lambda _: False)
        pairs = zip(compare(lambda number: number == 0), compare(lambda number: number % 2 == 0), strict=True)
    except (RuntimeError, ValueError, IndexError):  # other arguments may fit only this number of samples
        return None
    findings = [other if other.is_mixed or one == Finding() else one for one, other in pairs]
    return findings if any(finding != Finding() for finding in findings) else None


def _sample_numbers(owners: Owners, length: int) -> list[int]:
    """Where the data has decided the owners, the two halves stand for two samples."""
    if not owners.repeat:
        return [2 * index // length for index in range(length)]
    numbers = {sample: number for number, sample in enumerate(dict.fromkeys(owners.samples))}
    return [numbers[owners.samples[index // owners.repeat % len(owners.samples)]] for index in range(length)]


def _shuffled(tensor: Tensor) -> Tensor:
    return tensor.flatten().flip(0).view(tensor.shape)


def _with_other_values(tensor: Tensor, dim: int, rows: list[bool]) -> Tensor:
    """Each of these rows takes the values of the next one. Floats also shrink, since equal rows would show nothing."""
    others = tensor.roll(1, dim)
    if tensor.is_floating_point() or tensor.is_complex():
        others = others * 0.75
    chosen = tensor.new_tensor(rows, dtype=torch.bool).view(
        [-1 if each == dim else 1 for each in range(tensor.ndim)]
    )
    return torch.where(chosen, others, tensor)


def _run_on_copies(
    function: Callable[..., Any], args: Any, kwargs: Any, given: dict[int, Tensor], device: torch.device
) -> list[Tensor]:
    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return given.get(id(value), value).detach().clone(memory_format=torch.contiguous_format)

    def without_generator(value: Any) -> Any:
        return None if isinstance(value, torch.Generator) else copy(value)

    args, kwargs = internals.map_leaves(without_generator, (args, kwargs))
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        return [leaf for leaf in internals.leaves(function(*args, **kwargs)) if isinstance(leaf, Tensor)]


def _finding(plain: Tensor, some: Tensor, others: Tensor, chosen: list[bool], preferred: int) -> Finding:
    if not plain.shape == some.shape == others.shape or plain.layout != torch.strided:
        return Finding(is_mixed=True)
    by_some, by_others = _differs(plain, some), _differs(plain, others)
    if not (by_some.any() or by_others.any()):
        return Finding()
    for dim in sorted(range(plain.ndim), key=lambda dim: (plain.shape[dim] != len(chosen), dim != preferred)):
        one, rest = (
            mask.movedim(dim, 0).reshape(plain.shape[dim], -1).any(1).tolist()
            for mask in (by_some, by_others)
        )
        if len(one) % len(chosen):
            continue
        expected = [is_chosen for is_chosen in chosen for _ in range(len(one) // len(chosen))]
        if not any(b if is_chosen else a for a, b, is_chosen in zip(one, rest, expected, strict=True)):
            return Finding(dim)
    return Finding(is_mixed=True)


def _differs(one: Tensor, other: Tensor) -> Tensor:
    """Kernels that add in no fixed order round differently from one run to the next."""
    if not (one.is_floating_point() or one.is_complex()) or not one.numel():
        return one != other
    tolerance = min(64 * torch.finfo(one.dtype).eps, 0.02)
    scale = float(one.abs().nan_to_num(0, 0, 0).mean())
    return ~torch.isclose(one, other, tolerance, tolerance * scale, equal_nan=True)
