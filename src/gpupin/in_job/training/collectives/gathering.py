"""`gpupin.gather`: every rank's rows, each sample once, in the order of one process."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gpupin.base.errors import GpupinError
from gpupin.in_job.runtime.lockstep import Lockstep, SyncPoint, current_lockstep, digest
from gpupin.in_job.runtime.nested import leaves, map_leaves
from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.collectives import padding
from gpupin.in_job.training.collectives.totals import sum_with_gradient
from gpupin.in_job.training.data.batch_shares import Cut, Pass
from gpupin.in_job.training.data.rows import is_column
from gpupin.in_job.training.loss import following, sites, tags
from gpupin.in_job.training.loss.kinds import Meant, Rows
from gpupin.in_job.training.state import training_state

# The batches whose rows a tensor has, if its kind tells.
_Hint = list[Cut]


@following.unfollowed
def gather(values: Any, *, grad: bool = False, pad: float | None = None) -> Any:
    """All ranks' rows of a tensor, array or list, or of each in a container. Every rank must call it, and gets them.

    Rows that match the last batch of a sharded loader, or its whole pass so far, come back in the loader's order,
    without the stand-ins of ranks that had no share. Other rows are joined in rank order, and numbers are stacked.
    Rows of different lengths are filled up at their ends with `pad`. The result carries gradients only with `grad`.
    """
    lockstep = current_lockstep()
    if lockstep and len(set(lockstep.sync(SyncPoint.GATHER, digest(len(leaves(values, is_column)))))) > 1:
        raise GpupinError(
            "the ranks passed gather() containers of different sizes",
            fixes=["join them first, with torch.cat"],
        )
    if not grad:
        training_state().evaluations.note_reduction(sites.here(), math.inf)
    return map_leaves(lambda value: _gather_one(value, lockstep, grad, pad), values, is_column)


def _gather_one(value: Any, lockstep: Lockstep | None, grad: bool, pad: float | None) -> Any:
    has_rows = is_column(value)
    if isinstance(value, Tensor) and grad and torch.is_grad_enabled():
        if lockstep is None:
            return value if value.ndim else value[None]
        if (joined := _gather_with_gradient(value, has_rows, lockstep, pad or 0)) is not None:
            return joined
    hint = _hint(value)
    if isinstance(value, Tensor):
        device, value = value.device, value.detach()
        value = value if value.ndim else value[None]
        # The copy is needed because a view would be sent with all of its storage.
        mine = value.to("cpu", copy=True) if lockstep else value
    else:
        mine = value if has_rows else [value]
    if lockstep is None:
        return mine
    parts, hints = zip(*lockstep.exchange((mine, hint)), strict=True)
    if not isinstance(mine, (list, tuple)):
        parts = padding.to_one_shape(parts, pad)
    lengths = [len(part) for part in parts]
    pieces = [parts[rank][rows] for rank, rows in _in_order(lengths, hints if has_rows else None)]
    if isinstance(value, Tensor):
        return torch.cat(pieces).to(device)
    if isinstance(mine, (list, tuple)):
        return type(mine)(row for piece in pieces for row in piece)
    import numpy

    return numpy.concatenate(pieces)


def _gather_with_gradient(value: Tensor, has_rows: bool, lockstep: Lockstep, pad: float) -> Tensor | None:
    """Each rank puts its rows in their places among zeros, and these are added. It is None if no rank has a graph."""
    hint, value = _hint(value), value if value.ndim else value[None]
    shapes, needs, hints = zip(*lockstep.exchange((value.shape, value.requires_grad, hint)), strict=True)
    if not any(needs):
        return None
    shape = padding.common_row_shape(shapes)
    mine = padding.padded(value, shape, pad)
    pieces = [mine[:0]]  # a rank with no rows must still reach its graph
    for rank, rows in _in_order([each[0] for each in shapes], hints if has_rows else None):
        pieces.append(mine[rows] if rank == lockstep.rank else mine.new_zeros(rows.stop - rows.start, *shape))
    return sum_with_gradient(torch.cat(pieces))


def _hint(value: Any) -> _Hint:
    kind = tags.kind_of(value) if isinstance(value, Tensor) else None
    shares = kind.shares if isinstance(kind, (Rows, Meant)) and not kind.is_assumed else ()
    return [share.cut for share in sorted(shares, key=lambda share: share.born) if not share.is_own]


def _in_order(lengths: list[int], hints: Sequence[_Hint] | None) -> Iterator[tuple[int, slice]]:
    """The pieces of the result, each as a rank and some of its rows. Without hints they are no rows of samples."""
    size, passes = len(lengths), training_state().batches.passes
    is_of_one_batch = hints and len(hints[0]) == 1 and all(hint == hints[0] for hint in hints)
    if hints and is_of_one_batch and not _is_whole_pass(lengths):
        if passes and not passes[-1].finished:
            passes[-1].spent = True
        # However many rows each sample has, those of one batch are in the order of the ranks.
        yield from ((rank, slice(0, length)) for rank, length in enumerate(lengths[: hints[0][0].total]))
        return
    cuts = None if hints is None else _matching_batches(lengths, hints[0])
    if cuts is None:
        yield from ((rank, slice(0, length)) for rank, length in enumerate(lengths))
        return
    offsets = [0] * size
    for cut in cuts:
        for rank, (count, delivered) in enumerate(zip(cut.counts(size), cut.delivered(size), strict=True)):
            yield rank, slice(offsets[rank], offsets[rank] + count)
            offsets[rank] += delivered


def _is_whole_pass(lengths: list[int]) -> bool:
    """A kind names only the last of the batches that have been trained on."""
    return any(one.count > 1 and one.rows_by_rank == lengths for one in training_state().batches.passes[-1:])


def _matching_batches(lengths: list[int], hint: _Hint) -> Sequence[Cut] | None:
    """Find the batches that would have given the ranks these numbers of rows."""
    size, passes = len(lengths), training_state().batches.passes
    if hint and [sum(rows) for rows in zip(*(cut.delivered(size) for cut in hint), strict=True)] == lengths:
        return hint
    for one in reversed(passes):
        is_last = one.cuts[-1].delivered(size) == lengths
        if is_last or (one.rows_by_rank == lengths and one.count == len(one.cuts)):
            cuts = [one.cuts[-1]] if is_last else list(one.cuts)
            if one.finished:
                _check_for_doubt(cuts, [other for other in passes if other is not one], lengths)
            one.spent |= one is passes[-1]
            return cuts
    if passes and passes[-1].cuts[-1].total < size and passes[-1].cuts[-1].has_copies:
        raise GpupinError(
            f"gather() got {lengths} rows from the ranks, which match neither the last batch nor the whole pass",
            ["the last batch had fewer samples than there are ranks, so some of those rows are stand-ins"],
            ["gather one row for each sample, and filter afterwards"],
        )
    return None


def _check_for_doubt(cuts: list[Cut], others: list[Pass], lengths: list[int]) -> None:
    """The rows fit a finished pass, but carry no mark of it. Object if they fit an earlier pass too."""
    samples = sum(cut.total for cut in cuts)
    for other in others:
        if other.finished and not other.spent and other.rows_by_rank == lengths and list(other.cuts) != cuts:
            cure = "gather each loader's rows right after its loop, before the next loader starts"
            if other.samples != samples:
                sizes = f"{other.samples} samples, or {samples}"
                raise GpupinError(f"gather() cannot tell which pass these rows are from: {sizes}", (), [cure])
            # Only the order is in doubt, and two passes over the same data are common.
            warn_once(
                f"gather() takes these rows for the newest pass's, though they fit an earlier one too: {cure}"
            )
