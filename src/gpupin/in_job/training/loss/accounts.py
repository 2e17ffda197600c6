"""What a rank tells the others of its loss, and how their accounts are lined up."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from gpupin.in_job.training.loss.kinds import Notes, Own
from gpupin.in_job.training.loss.sites import Site

ROWS = 0  # the site of the count that is a share's number of rows
UNKNOWN = math.nan  # of a value that lies on the GPU, or is not there at all


class Role(IntEnum):
    SUM = auto()
    MEAN = auto()
    SAME = auto()
    NUMBER = auto()


class Trait:
    """Bits of an entry. They are plain numbers, because those of `enum` take a microsecond each."""

    # Of a sum or a mean:
    NEEDS_TOTAL = 1 << 0  # the gradient depends on its value
    COUNT_ON_DEVICE = 1 << 1
    IN_PYTHON = 1 << 2
    # Of a number:
    MULTIPLIES = 1 << 3
    DIVIDES = 1 << 4
    SCALES_A_SUM = 1 << 5
    SCALES_A_PENALTY = 1 << 6
    IS_INT = 1 << 7
    IS_TENSOR = 1 << 8
    MAY_BE_OWN = 1 << 9
    AFTER_READ = 1 << 10
    SIZE_ASKED = 1 << 11
    SIZE_ASKED_HERE = 1 << 12
    SIZES_UNWATCHED = 1 << 13


class Fact:
    """What a rank says of its step as a whole."""

    FOUND_NOTHING = 1 << 0
    IS_RANDOM = 1 << 1
    CARRIES_STATE = 1 << 2
    IS_CERTAIN = 1 << 3  # some of its samples came from shard()
    IS_NONLINEAR = 1 << 4
    HAS_OWN_PIECES = 1 << 5  # the ranks have accumulated different numbers of backward passes
    MUST_TELL = 1 << 6  # the fixed message does not hold all that it has to say


class Entry(NamedTuple):
    role: Role
    site: Site
    turn: int  # how many of the step's events came before it
    shape: tuple[int, ...] = ()
    traits: int = 0


class Count(NamedTuple):
    local: float
    weight: float  # how much of that counts: nothing of a stand-in. For ROWS it is the whole batch's size


@dataclass
class Account:
    entries: list[Entry]
    values: Sequence[float]  # for each entry: a number's value, or how much a mean counts
    counts: dict[tuple[int, int], Count]  # those that a number may go with, by their site and order
    events: list[int]
    notes: Notes
    facts: int
    loader_sizes: tuple[int, ...] = ()
    objection: Own | None = None

    @property
    def rows(self) -> float:
        return self.counts.get((ROWS, 0), Count(0, 0)).local

    def digest(self) -> int:
        """It is equal on ranks whose accounts differ at most in `numbers()`."""
        entries = tuple((int(e.role), e.site.key, e.turn, e.shape, e.traits) for e in self.entries)
        notes = frozenset((note.site.key, note.value) for note in self.notes)
        return hash((entries, tuple(self.counts), tuple(self.events), notes))

    def numbers(self) -> list[float]:
        return [*self.values, *(number for count in self.counts.values() for number in count)]

    def with_numbers(self, numbers: Sequence[float], facts: int) -> "Account":
        """The account of a rank that has the same digest."""
        start = len(self.values)
        counts = {
            name: Count(*numbers[start + 2 * n : start + 2 * n + 2]) for n, name in enumerate(self.counts)
        }
        return Account(
            self.entries, numbers[:start], counts, self.events, self.notes, facts, self.loader_sizes
        )


Name = Hashable


def names(accounts: Sequence[Account]) -> list[list[Name]]:
    """A name for each rank's entries, which is the same for those that one process would have computed as one.

    A loop may skip a term in different turns on different ranks, as a detector does for a level without boxes. The
    turns are told by the events that all ranks have had alike.
    """
    first = accounts[0]
    if all(account.entries is first.entries for account in accounts):
        return [list(range(len(first.entries)))] * len(accounts)
    shared = _shared_sites([account.events for account in accounts])
    result = []
    for account in accounts:
        turns = [0]
        for site in account.events:
            turns.append(turns[-1] + (site in shared))
        places = [(entry.role, entry.site.key, turns[entry.turn]) for entry in account.entries]
        result.append(list[Name](numbered(places)))
    return result


def numbered(keys: Iterable[Hashable]) -> list[tuple[Hashable, int]]:
    """Each key, with how often it has come before."""
    seen: Counter[Hashable] = Counter()
    result = []
    for key in keys:
        result.append((key, seen[key]))
        seen[key] += 1
    return result


def _shared_sites(logs: list[list[int]]) -> set[int]:
    first, *others = map(Counter, logs)
    shared: set[int] = set()
    for site, count in first.most_common():
        if all(other[site] == count for other in others):
            trial = shared | {site}
            if len({tuple(each for each in log if each in trial) for log in logs}) == 1:
                shared = trial
    return shared
