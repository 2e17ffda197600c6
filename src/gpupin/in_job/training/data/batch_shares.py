"""A rank's share of each batch, and the history of the batches that `shard()` has handed out.

A number in a loss may be a constant or `len(x)`, and only ranks with unequal shares can tell which. So the first
batches that are trained on are tilted: where a batch divides evenly, the first rank takes one row of the last's.
"""

import itertools
import threading
from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpupin.base.errors import GpupinError
from gpupin.in_job.runtime.lockstep import digest

_PASSES, _BATCHES = 1 << 15, 1 << 16  # a position has a hash of the pass and the batch's number, in 31 bits
_KEPT_PASSES, _KEPT_SHARES, _KEPT_OWN_BATCHES = 16, 64, 4096
# The second step shows whether state is carried from batch to batch, so it needs the shapes of the first.
TILTED_STEPS = 2
_MOST_TILTED = 8  # in one pass, if a script fetches its batches long before it trains on them


class Cut(NamedTuple):
    """How one batch is divided. If its samples do not divide, the first ranks take one more."""

    total: int
    is_tilted: bool = False
    has_copies: bool = True  # whether ranks with no share get a stand-in, or do not get the batch

    def counts(self, size: int) -> list[int]:
        each, extra = divmod(self.total, size)
        counts = [each + (rank < extra) for rank in range(size)]
        if self.is_tilted:
            counts[0], counts[-1] = each + 1, each - 1
        return counts

    def delivered(self, size: int) -> list[int]:
        return [max(count, self.has_copies) for count in self.counts(size)]

    def rows(self, rank: int, size: int) -> range:
        """A rank with no share gets the batch's first sample as a stand-in, so that its step runs."""
        counts = self.counts(size)
        start = sum(counts[:rank])
        return range(start, start + counts[rank]) if counts[rank] else range(1)


def cut_of(total: int, size: int, *, tilt: bool) -> Cut:
    """Shares of one row stay equal, since a second row would double the memory of a step."""
    return Cut(total, tilt and total % size == 0 and total >= 2 * size)


@dataclass(eq=False)
class Share:
    cut: Cut
    rank: int
    size: int
    source: str = ""  # the name of its pass. Data that the script has divided itself has none
    # Constants by which a script may divide a sum: the loader's batch_size, and the length of its dataset.
    loader_sizes: tuple[int, ...] = ()
    has_empty_tensors: bool = False
    is_trained: bool = False  # a backward has used it
    born: int = field(default_factory=itertools.count().__next__)

    @property
    def is_own(self) -> bool:
        return not self.source

    @property
    def is_tilted(self) -> bool:
        return self.cut.is_tilted

    @property
    def is_even(self) -> bool:
        return self.cut.total % self.size == 0 and not self.is_tilted

    @property
    def is_stand_in(self) -> bool:
        return self.cut.total <= self.rank

    @cached_property
    def samples(self) -> tuple[int, ...]:
        """A number for each. Batches of one size use the same, since zipped loaders and carried state pair them."""
        rows, first = self.cut.rows(self.rank, self.size), self.cut.total << 24
        return tuple(range(first + rows.start, first + rows.stop))

    @property
    def rows(self) -> int:
        return len(self.samples)

    @property
    def factor(self) -> float:
        """The weight of a mean over this share, where an equal share has weight 1."""
        return 0 if self.is_stand_in else self.rows * self.size / self.cut.total


def own_share(rows: int) -> Share:
    """For data that the script has divided among the ranks itself."""
    return Share(Cut(rows), 0, 1)


class Pass:
    """One iteration over a sharded loader. The batches that the script made itself form one that never ends."""

    def __init__(self, name: str, *, is_endless: bool = False) -> None:
        self.name = name  # it is the same on all ranks
        self.cuts: deque[Cut] = deque(maxlen=_KEPT_OWN_BATCHES if is_endless else None)
        self.count = self.samples = 0
        self.rows_by_rank: list[int] = []  # how many each rank has been given
        self.short_batches: list[int] = []  # the sizes of those in which some ranks got a stand-in
        self.recent: list[Share] = []  # the shares that a backward may still use
        self.finished = False
        # Whether the pass was trained on, or gathered while it was the newest. Later rows are then not from it.
        self.spent = False

    def add(self, share: Share) -> None:
        cut = share.cut
        self.spent |= any(earlier.is_trained for earlier in self.recent)
        self.recent = [
            *(earlier for earlier in self.recent[1 - _KEPT_SHARES :] if not earlier.is_trained),
            share,
        ]
        self.cuts.append(cut)
        self.count, self.samples = self.count + 1, self.samples + cut.total
        pairs = itertools.zip_longest(self.rows_by_rank, cut.delivered(share.size), fillvalue=0)
        self.rows_by_rank = [before + now for before, now in pairs]
        if self.cuts.maxlen:
            self.short_batches.clear()
        if cut.total < share.size and cut.has_copies:
            self.short_batches.append(cut.total)


class BatchHistory:
    def __init__(self) -> None:
        self.passes: list[Pass] = []  # the one that last gave a batch comes last
        # This is of the main thread's newest batch. A prefetching thread's pace differs between ranks.
        self.position = 0
        self.tilts_left = 0  # in steps
        self.keeps_tilting = False  # state is carried from a tilted batch, so later ones must have its shapes
        self._has_new_batch = False
        self._lock = threading.Lock()

    def should_tilt(self, waiting: int, ahead: int = 0) -> bool:
        """`waiting` batches of this pass have not been trained on, and `ahead` more come before this one."""
        return self.keeps_tilting or (self.tilts_left > ahead and waiting < _MOST_TILTED)

    def is_of_this_step(self, share: Share) -> bool:
        return self._has_new_batch and not share.is_trained

    def hand_out(self, share: Share, within: Pass) -> None:
        if threading.current_thread() is threading.main_thread():
            self.position = digest(within.name) % _PASSES * _BATCHES + within.count % _BATCHES
            self._has_new_batch = True
        with self._lock:
            within.add(share)
            self.passes = [
                *(other for other in self.passes[1 - _KEPT_PASSES :] if other is not within),
                within,
            ]

    def note_backward(self, *, carries_state: bool) -> None:
        self.keeps_tilting |= carries_state
        self.tilts_left = max(self.tilts_left - self._has_new_batch, 0)
        self._has_new_batch = False

    def finish(self, ended: Pass) -> None:
        ended.finished = True
        ended.spent |= any(share.is_trained for share in ended.recent)

    def current(self) -> list[Share]:
        """The shares that the script may be working on, the oldest first."""
        return [share for each in self.passes if not each.finished for share in each.recent]


def check_positions(positions: list[int]) -> None:
    """Raise if the ranks, whose positions these are, have reached different batches of one pass."""
    (name, number), *others = (divmod(position, _BATCHES) for position in positions)
    for rank, other in enumerate(others, 1):
        # A rank that has peeked into another loader proves nothing.
        if other[0] == name and other[1] != number:
            raise GpupinError(
                f"the ranks took different paths: rank 0 is at batch {number}, and rank {rank} at batch {other[1]}",
                fixes=["skip a batch on all ranks or on none: `if any(gpupin.gather(bad)): continue`"],
            )
