"""`gpupin.shard`: one loader's batches, divided among the ranks."""

import copy
import itertools
import threading
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import Any, TypeVar, overload

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from gpupin.base.errors import GpupinError, bad_usage
from gpupin.in_job.runtime import dist_compat
from gpupin.in_job.runtime.job import current_job
from gpupin.in_job.runtime.lockstep import Lockstep, SyncPoint, current_lockstep, digest
from gpupin.in_job.runtime.transfer import to_device
from gpupin.in_job.training import engine, torch_internals
from gpupin.in_job.training.advice import warn_once
from gpupin.in_job.training.data import datasets, loading, rng, sample_dims
from gpupin.in_job.training.data.batch_shares import TILTED_STEPS, Pass, Share
from gpupin.in_job.training.data.order import agreed_order
from gpupin.in_job.training.loss import following
from gpupin.in_job.training.parallel import steps
from gpupin.in_job.training.sharding import handing_out
from gpupin.in_job.training.sharding.own_batches import shard_batch
from gpupin.in_job.training.state import training_state

_Sample = TypeVar("_Sample")


@overload
def shard(loader: "DataLoader[_Sample]", *, equal_shares: bool = False) -> "DataLoader[_Sample]": ...
@overload
def shard(loader: _Sample, *, dim: int = 0, equal_shares: bool = False) -> _Sample: ...
@torch_internals.uncompiled
def shard(loader: Any, *, dim: int = 0, equal_shares: bool = False) -> Any:
    """Divide each batch among the ranks, and deliver this rank's share on its device.

    A loader's `batch_size` is the total over all ranks, so its length and order are those of one process. In its
    place this takes one batch that all ranks have made alike, whose samples lie along `dim`.

    In the first two steps the shares differ by a row, which shows whether a number in the loss is `len(x)`.
    `equal_shares` is for a script that cannot take that.
    """
    if not isinstance(loader, DataLoader):
        if current_job().world_size > 1:
            steps.watch_optimizers()
        return shard_batch(loader, dim, equal_shares=equal_shares)
    if dim != 0:
        raise bad_usage("dim= is for a batch. A loader's samples are divided before they are collated")
    if isinstance(loader, ShardedLoader):
        return loader
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise bad_usage(
            f"shard() takes a DataLoader that iterates as torch's does, not {type(loader).__name__}"
        )
    size = current_job().world_size
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    if any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        raise bad_usage(
            "the loader divides its data already", "leave the DistributedSampler out, and use shuffle=True"
        )
    total = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    if isinstance(total, int) and total < size:
        raise bad_usage(
            f"batch_size={total} is the total over all ranks, which leaves some of the {size} nothing to do",
            f"batch_size={total * size}, which makes each step {size} times as large",
            "no shard(), and job.seed_per_rank(), if each rank can draw its own samples",
            f"--gpus {total}",
        )
    if size > 1:
        steps.watch_optimizers()
        engine.intercept_backward()
    return ShardedLoader(loader, equal_shares=equal_shares)


class ShardedLoader(DataLoader[Any]):
    """It iterates over this rank's shares. All other attributes are those of the loader that it was made from."""

    def __init__(self, loader: "DataLoader[Any]", *, equal_shares: bool) -> None:
        self._loader, self._equal_shares = loader, equal_shares
        self._collate = sample_dims.Collate(loader.collate_fn)
        self._number = next(training_state().loader_numbers)
        self._passes = itertools.count()
        self._persistent: DataLoader[Any] | None = None
        self._generators: rng.SharedGenerators | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (
            "collate_fn",
            "num_workers",
            "pin_memory",
            "prefetch_factor",
            "timeout",
            "worker_init_fn",
        ):
            setattr(self._loader, name, value)
        else:
            vars(self)[name] = value

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if not training_state().team and threading.current_thread() is threading.main_thread():
            following.switch(False)  # it may have been on for the stand-ins of the last pass
        with following.switched(False):
            return self._begin_pass()

    def _begin_pass(self) -> Iterator[Any]:
        lockstep = current_lockstep()
        if lockstep is None:
            return map(to_device, self._loader)
        number = next(self._passes)
        name = f"loader/{self._number}/{number}"
        whole = isinstance(self._loader.dataset, IterableDataset) or self._loader.batch_sampler is None
        if not whole:
            lockstep.mailbox.begin_series(name)
        # A prefetching thread must not sync with the other ranks, because it runs beside the backward.
        if may_sync := threading.current_thread() is threading.main_thread():
            self._agree(lockstep, name)
            if not whole:
                _compare_contents(self._loader.dataset, lockstep)
        training_state().seeds.separate(lockstep, name)
        if self._collate.collate is not self._loader.collate_fn:
            self._collate = sample_dims.Collate(self._loader.collate_fn)
        within = Pass(name)
        tilt = self._tilt(within, is_first_pass=number == 0)
        batches = (
            self._read_whole(lockstep, name, may_sync, tilt)
            if whole
            else self._read_shares(lockstep, name, tilt)
        )
        return self._deliver(batches, lockstep, within, may_sync)

    def _tilt(self, within: Pass, *, is_first_pass: bool) -> loading.Tilt:
        state = training_state()

        def tilt(number: int, ahead: int) -> bool | None:
            if self._equal_shares or not state.team:
                return False
            if threading.current_thread() is not threading.main_thread():
                # A prefetching thread's pace differs between ranks, so it cannot go by the steps that were taken.
                return (
                    (is_first_pass and number < TILTED_STEPS)
                    if not self._loader.num_workers or ahead
                    else None
                )
            waiting = sum(not share.is_trained for share in within.recent)
            return torch.is_grad_enabled() and state.batches.should_tilt(waiting, ahead)

        return tilt

    def _agree(self, lockstep: Lockstep, name: str) -> None:
        mine = f"{name} over {datasets.describe(self._loader)}"
        if len(set(lockstep.sync(SyncPoint.PASS_START, digest(mine)))) > 1:
            theirs = lockstep.exchange(mine)
            accounts = [f"rank {rank}: {account}" for rank, account in enumerate(theirs)]
            if not all(account.startswith(f"{name} ") for account in theirs):
                raise GpupinError(
                    "the ranks took different paths: they are starting different passes",
                    accounts[:8],
                    ["for a pass on one rank, use the plain DataLoader; a sharded one needs them all"],
                )
            raise GpupinError(
                "the ranks' loaders differ, so they would not be dividing the same data",
                accounts[:8],
                ["random_split(..., generator=torch.Generator().manual_seed(0)), so that all split alike"],
            )

    def _like_loader(self, **changes: Any) -> "DataLoader[Any]":
        """A copy of the loader."""
        if self._persistent is not None:
            return self._persistent
        inner = copy.copy(self._loader)
        torch_internals.reconfigure_loader(inner, **changes)
        if self._loader.persistent_workers:
            self._persistent = inner
        return inner

    def _read_shares(self, lockstep: Lockstep, name: str, tilt: loading.Tilt) -> Iterator[loading.Batch]:
        start = loading.StartWorker(self._loader.worker_init_fn, lockstep.rank)
        inner = self._like_loader(
            batch_sampler=loading.OwnIndices(), worker_init_fn=start, collate_fn=self._collate
        )
        sampler: Any = inner.batch_sampler
        sampler.follow(agreed_order(self._loader.batch_sampler, lockstep, name), lockstep, tilt)
        return loading.read_shares(inner, iter(inner))

    def _read_whole(
        self, lockstep: Lockstep, name: str, may_sync: bool, tilt: loading.Tilt
    ) -> Iterator[loading.Batch]:
        if self._generators is None:
            if lockstep.rank == 0:
                lockstep.mailbox.publish(f"{name}/generators", state := rng.get_state())
            else:
                state = lockstep.mailbox.fetch(f"{name}/generators")
            self._generators = rng.SharedGenerators(state)
        is_batched = self._loader.batch_sampler is not None
        inner = self._like_loader(
            collate_fn=loading.CutAndCollate(self._collate, lockstep, is_batched=is_batched)
        )
        with self._generators.in_use():
            source = iter(inner)
        return loading.read_whole(inner, source, self._generators, lockstep if may_sync else None, tilt)

    def _deliver(
        self, batches: Iterator[loading.Batch], lockstep: Lockstep, within: Pass, may_sync: bool
    ) -> Iterator[Any]:
        state, loader = training_state(), self._loader
        length = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
        sizes = tuple(filter(None, (loader.batch_size, length)))
        state.watch_evaluations(lockstep).note_pass(self._number, within, is_evaluation=state.is_evaluating())
        calls = lockstep.rounds, dist_compat.collectives_so_far()

        @following.unfollowed
        def next_share() -> tuple[Any, Share] | None:
            if (batch := next(batches, None)) is None:
                return None
            cut = batch.cut
            if (
                cut.total < lockstep.size
                and within.count
                and may_sync
                and not within.spent
                and state.is_evaluating()
            ):
                # A stream's batches each take one round, to be compared.
                works_alone = (calls[0] + batch.rounds, calls[1]) == (
                    lockstep.rounds,
                    dist_compat.collectives_so_far(),
                )
                cut = cut._replace(has_copies=not works_alone)
            data, share = to_device(batch.data), Share(cut, lockstep.rank, lockstep.size, within.name, sizes)
            handing_out.hand_out(data, share, batch.dims, within)
            return data, share

        try:
            for data, share in iter(next_share, None):
                handing_out.resume_following(
                    has_stand_ins=share.cut.total < lockstep.size and share.cut.has_copies
                )
                if share.cut.has_copies or not share.is_stand_in:
                    yield data
        finally:
            state.batches.finish(within)
        if may_sync and threading.current_thread() is threading.main_thread():
            loaders = [one for one in state.batches.passes if one is not state.own_batches]
            with following.switched(False):
                state.seeds.rejoin(lockstep, last_pass=all(one.finished for one in loaders))


def _compare_contents(dataset: Any, lockstep: Lockstep) -> None:
    """It is done once for each dataset, before any rank has filled a cache with its own samples."""
    compared = training_state().compared_datasets
    if any(lockstep.maximum([id(dataset) in compared], SyncPoint.PASS_START)):
        return
    with suppress(TypeError):  # a list cannot be referred to weakly, so it is compared for each pass
        compared[id(dataset)] = dataset
    try:
        mine = datasets.fingerprints(dataset)
    except Exception:  # a dataset may hold anything, and this check must not break one that works
        mine = {}
    first, *others = lockstep.exchange(mine)
    for rank, theirs in enumerate(others, 1):
        if path := next((path for path in first if theirs.get(path, first[path]) != first[path]), None):
            warn_once(
                f"the ranks' datasets differ, so they do not divide the same data: rank {rank}'s {path} is not "
                "rank 0's. Give every split and shuffle a fixed seed, and sort lists of files"
            )
            return
