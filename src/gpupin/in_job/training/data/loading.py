"""The two ways in which a rank gets its share of a loader's batches: it loads only that, or it reads all and cuts."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from gpupin.base.errors import GpupinError
from gpupin.in_job.runtime.job import seed_everything, seed_for_rank
from gpupin.in_job.runtime.lockstep import Lockstep, SyncPoint, digest
from gpupin.in_job.runtime.nested import leaves
from gpupin.in_job.training.data import datasets, rng, rows, sample_dims
from gpupin.in_job.training.data.batch_shares import Cut, cut_of

# Whether to tilt a batch, given its number and how many others will be delivered before it. None means either way.
Tilt = Callable[[int, int], bool | None]


class Batch(NamedTuple):
    data: Any
    cut: Cut
    dims: sample_dims.Dims | None
    rounds: int = 0  # of messages, that loading has taken so far in this pass


class OwnIndices:
    """The batch sampler of the inner loader. Persistent workers keep it, so each pass gives it a new order."""

    def follow(self, order: Iterator[list[Any]], lockstep: Lockstep, tilt: Tilt) -> None:
        self._order, self._lockstep, self._tilt = order, lockstep, tilt
        self.delivered = 0
        self.loading: deque[tuple[list[Any], Cut]] = deque()

    def __iter__(self) -> Iterator[list[Any]]:
        while (indices := next(self._order, None)) is not None:
            tilt = self._tilt(self.delivered + len(self.loading), len(self.loading))
            cut = cut_of(len(indices), self._lockstep.size, tilt=bool(tilt))
            self.loading.append((indices, cut))
            yield [indices[row] for row in cut.rows(self._lockstep.rank, self._lockstep.size)]

    def is_next_cut_right(self) -> bool:
        """Workers load ahead, so a batch was cut before it was known whether it should be tilted."""
        if not self.loading or (tilt := self._tilt(self.delivered, 0)) is None:
            return True
        indices, cut = self.loading[0]
        return cut == cut_of(len(indices), self._lockstep.size, tilt=tilt)

    def take_back(self) -> None:
        self._order = itertools.chain([indices for indices, _ in self.loading], self._order)
        self.loading.clear()


def read_shares(inner: "DataLoader[Any]", source: Iterator[Any]) -> Iterator[Batch]:
    """`source` iterates over `inner`, which has `OwnIndices`."""
    sampler: Any = inner.batch_sampler
    while True:
        if not sampler.is_next_cut_right():
            sampler.take_back()
            del source  # its workers end
            # A new iterator draws a seed, which one process would not have drawn.
            generator = inner.generator or torch.default_generator
            state = generator.get_state()
            source = iter(inner)
            generator.set_state(state)
        if (loaded := next(source, None)) is None:
            return
        sampler.delivered += 1
        yield Batch(loaded[0], sampler.loading.popleft()[1], loaded[1].dims)
        del loaded


class StartWorker(NamedTuple):
    """A worker_init_fn that reseeds. The ranks' workers may start with equal seeds, but must augment differently."""

    theirs: Any
    rank: int

    def __call__(self, worker: int) -> None:
        if self.rank:
            seed_everything(seed_for_rank(torch.initial_seed(), self.rank))
        if self.theirs:
            self.theirs(worker)


class CutAndCollate:
    """A collate_fn for data that every rank reads whole. It returns the share, and the batch's size and checksum."""

    def __init__(self, collate: sample_dims.Collate, lockstep: Lockstep, *, is_batched: bool) -> None:
        self._collate, self._is_batched = collate, is_batched
        self._rank, self._size = lockstep.rank, lockstep.size
        self.tilts = False  # workers never see this change, so their batches are never tilted

    def __call__(self, samples: Any) -> tuple[Any, sample_dims.Found, int, bool, int]:
        total = len(samples) if self._is_batched else rows.count_rows(samples)
        if not total:
            raise GpupinError("with batch_size=None each item must be a batch, with an array that can be cut")
        cut = cut_of(total, self._size, tilt=self.tilts)
        mine = cut.rows(self._rank, self._size)
        checksum = digest([datasets.fingerprint(leaf) for leaf in leaves(samples)])
        if self._is_batched:
            data, found = self._collate(samples[mine.start : mine.stop])
        else:
            data = self._collate.collate(rows.cut(samples, total, mine.start, mine.stop))
            found = sample_dims.Found(sample_dims.by_length(samples, total))
        return data, found, total, cut.is_tilted, checksum


def read_whole(
    inner: "DataLoader[Any]",
    source: Iterator[Any],
    shared: rng.SharedGenerators,
    lockstep: Lockstep | None,
    tilt: Tilt,
) -> Iterator[Batch]:
    """`source` iterates over `inner`, which has `CutAndCollate`. With a lockstep, the ranks compare what they read."""
    cutter: Any = inner.collate_fn
    for number in itertools.count():
        cutter.tilts = not inner.num_workers and bool(tilt(number, 0))
        with shared.in_use():
            data, found, total, is_tilted, checksum = next(source, (None, None, 0, False, -1))
        if lockstep and len(set(checksums := lockstep.sync(SyncPoint.BATCH, checksum))) > 1:
            odd = next(rank for rank, other in enumerate(checksums) if other != checksums[0])
            raise GpupinError(
                f"rank {odd} and rank 0 read different data for batch {number}, and each must read the whole stream",
                fixes=[
                    "a dataset that draws only from `random`, NumPy's or torch's global streams, or from a fixed seed",
                    "no shard(), if the dataset divides itself among the ranks",
                ],
            )
        if found is None:
            return
        yield Batch(data, Cut(total, is_tilted), found.dims, rounds=number + 1)
