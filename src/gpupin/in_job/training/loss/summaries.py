"""What a module or a compiled graph does with the samples, so that it can run without being followed."""

from collections.abc import Hashable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

from gpupin.in_job.rowwise.layouts import Layout, Owners, among
from gpupin.in_job.training.loss import rows, tags
from gpupin.in_job.training.loss.kinds import Kind, Meant, Number, Own, Rows, Scaled
from gpupin.in_job.training.loss.sites import Site
from gpupin.in_job.training.loss.step import thread


class _Order(Enum):
    SAME = auto()  # as in the first input
    BLOCKS = auto()  # each sample has an equal run of rows, as after flatten(0, 1)
    CYCLE = auto()  # each sample has one row, and that repeats
    UNKNOWN = auto()


class _RowsResult(NamedTuple):
    dim: int | None
    order: _Order
    scales: tuple[tuple[Site, int], ...]


# For each result: how its rows lie, that it is meant to be the rank's own, why it is the rank's own, or nothing.
Summary = list[_RowsResult | type[Meant] | Own | None]


def signature(kinds: Sequence[Kind | None]) -> Hashable | None:
    """A summary holds for inputs with the same signature. It is None for inputs that must be followed."""
    found: list[object] = [thread.in_per_rank]
    for kind in kinds:
        if isinstance(kind, Rows) and not kind.is_restricted and not kind.layout.owners.is_part:
            found.append((kind.layout.dim, kind.is_assumed))
        elif kind is None or isinstance(kind, Meant):
            found.append(kind is None)
        else:
            return None
    return tuple(found)


def summarize(inputs: Sequence[Kind | None], results: Sequence[tuple[Tensor, Kind | None]]) -> Summary | None:
    """It is None if a result cannot be described, as a loss cannot."""
    sources = [kind for kind in inputs if isinstance(kind, Rows)]
    summary: Summary = []
    for tensor, kind in results:
        if isinstance(kind, Rows) and (order := _order(tensor, kind, sources)):
            summary.append(_RowsResult(kind.layout.dim, order, tuple((s.site, s.power) for s in kind.scales)))
        elif isinstance(kind, Meant):
            summary.append(Meant)
        elif kind is None or (isinstance(kind, Own) and not isinstance(kind, Scaled)):
            summary.append(kind)
        else:
            return None
    return summary


def _order(tensor: Tensor, kind: Rows, sources: list[Rows]) -> _Order | None:
    owners = kind.layout.owners
    if not sources or kind.is_restricted or owners.is_part or kind.shares != rows.joint_shares(sources):
        return None
    first = sources[0].layout.owners
    if set(owners.samples) != {sample for source in sources for sample in source.layout.owners.samples}:
        return None
    if not kind.layout.is_spread:
        return _Order.SAME if owners == first else None
    if not (owners.repeat and owners.samples == first.samples):
        return _Order.UNKNOWN
    if owners == first:
        return _Order.SAME
    is_in_blocks = tensor.shape[kind.layout.dim or 0] == owners.repeat * len(owners.samples)
    return _Order.BLOCKS if is_in_blocks else _Order.CYCLE if owners.repeat == 1 else _Order.UNKNOWN


def apply(summary: Summary, inputs: Sequence[Kind | None], results: Sequence[Tensor]) -> None:
    sources = [kind for kind in inputs if isinstance(kind, Rows)]
    for tensor, entry in zip(results, summary, strict=True):
        if isinstance(entry, _RowsResult):
            scales = tuple(Number(site, None, power) for site, power in entry.scales)
            tags.give(
                tensor,
                rows.derived(Layout(entry.dim, _owners(tensor, entry, sources)), sources, scales=scales),
            )
        elif isinstance(entry, Own):
            tags.give(tensor, entry)
        elif entry is not None:
            tags.give(
                tensor, Meant(rows.joint_shares(kind for kind in inputs if isinstance(kind, (Rows, Meant))))
            )


def _owners(tensor: Tensor, entry: _RowsResult, sources: list[Rows]) -> Owners:
    first = sources[0].layout.owners
    if entry.order is _Order.SAME:
        return first
    if entry.order is _Order.UNKNOWN or not first.repeat:
        return among(source.layout.owners for source in sources)
    repeat = tensor.shape[entry.dim or 0] // len(first.samples) if entry.order is _Order.BLOCKS else 1
    return Owners(first.samples).stretched(repeat)
