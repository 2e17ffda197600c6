"""`gpupin.shard` of a batch that the script made itself, and that every rank holds whole."""

from typing import Any

import torch
from torch import Tensor

from gpupin.base.errors import GpupinError, bad_usage
from gpupin.in_job.runtime.lockstep import Lockstep, SyncPoint, current_lockstep, digest
from gpupin.in_job.runtime.nested import leaves, map_leaves
from gpupin.in_job.runtime.transfer import to_device
from gpupin.in_job.training import engine
from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.data import datasets, rows, sample_dims
from gpupin.in_job.training.data.batch_shares import Cut, Share, cut_of
from gpupin.in_job.training.gradients.teamwork import CHECK_EVERY
from gpupin.in_job.training.loss import following
from gpupin.in_job.training.sharding import handing_out
from gpupin.in_job.training.state import training_state


def shard_batch(batch: Any, dim: int, *, equal_shares: bool) -> Any:
    total = _count_samples(batch, dim)
    lockstep = None if engine.is_local() else current_lockstep()
    if lockstep is None:
        return to_device(batch)
    state = training_state()
    within = state.own_batches
    with following.switched(False):
        if within.count < CHECK_EVERY or within.count % CHECK_EVERY == 0:
            _compare(batch, total, lockstep)
        cut = _cut_for(total, lockstep.size, may_tilt=dim == 0 and not equal_shares)
        mine = cut.rows(lockstep.rank, lockstep.size)
        data = to_device(map_leaves(lambda leaf: _cut(leaf, dim, total, mine), batch, rows.is_column))
        state.watch_evaluations(lockstep).note_own_batch(within, is_evaluation=state.is_evaluating())
        share = Share(cut, lockstep.rank, lockstep.size, within.name)
        handing_out.hand_out(data, share, sample_dims.by_length(batch, total, dim), within)
    handing_out.resume_following(has_stand_ins=total < lockstep.size)
    return data


def _cut_for(total: int, size: int, *, may_tilt: bool) -> Cut:
    """Time-major data is not tilted: its scripts size the state that they carry from the batch size."""
    state = training_state()
    history = state.batches
    waiting = [share for share in state.own_batches.recent if not share.is_trained]
    if not torch.is_grad_enabled():
        return Cut(total)
    if waiting and waiting[-1].cut.total == total and history.is_of_this_step(waiting[-1]):
        return waiting[-1].cut  # as when inputs and targets are sharded by two calls
    return cut_of(total, size, tilt=may_tilt and history.should_tilt(0))


def _count_samples(batch: Any, dim: int) -> int:
    arrays = [leaf for leaf in leaves(batch) if rows.is_array(leaf)]
    if not isinstance(dim, int) or (arrays and not any(-array.ndim <= dim < array.ndim for array in arrays)):
        raise bad_usage(f"the batch has no dimension {dim!r}")
    if not arrays:
        raise bad_usage(
            f"shard() takes a DataLoader, or a batch that has a tensor or an array, not {type(batch).__name__}"
        )
    total: int = next(array.shape[dim] for array in arrays if -array.ndim <= dim < array.ndim)
    if total == 0:
        raise bad_usage("the batch has no samples")
    return total


def _cut(leaf: Any, dim: int, total: int, mine: range) -> Any:
    """What has no such dimension, as the lengths beside time-major data, is cut along its first."""
    if not rows.is_array(leaf):
        return leaf[mine.start : mine.stop] if rows.is_column(leaf) and len(leaf) == total else leaf
    axis = dim % leaf.ndim if -leaf.ndim <= dim < leaf.ndim else 0
    if leaf.shape[axis] != total:
        return leaf
    part = leaf[(slice(None),) * axis + (slice(mine.start, mine.stop),)]
    if axis == 0:
        return part
    return part.contiguous() if isinstance(part, Tensor) else part.copy()  # scripts call view() on it


def _compare(batch: Any, total: int, lockstep: Lockstep) -> None:
    checksum = digest([datasets.fingerprint(leaf) for leaf in leaves(batch)])
    messages = lockstep.meet(SyncPoint.SHARD, [total, checksum])
    if len(totals := list(dict.fromkeys(message.keys[0] for message in messages))) > 1:
        raise GpupinError(
            f"shard() got a batch of {totals[0]} samples on rank 0, and one of {totals[1]} on another rank",
            fixes=["make the whole batch alike on every rank; shard() takes each rank's part of it"],
        )
    if len({message.keys[1] for message in messages}) > 1:
        warn_once(
            "shard() got different batches on different ranks, so they do not divide one batch. "
            "Draw batches from a torch.Generator that has the same seed on all ranks"
        )
