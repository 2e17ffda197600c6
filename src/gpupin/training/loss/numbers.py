"""One process's value of each number in a loss. It is a constant, or it goes with a count such as `len(x)`.

The ranks' values tell which, as long as their counts differ. What they have shown is remembered for the steps in which
the counts are equal. All ranks run this on the same accounts, so they decide alike.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpupin.errors import GpupinError
from gpupin.training.loss.accounts import ROWS, Account, Entry, Fact, Trait
from gpupin.training.loss.kinds import GATHER, PER_RANK, Note, Own

_POWERS = (1, -1, 0.5, -0.5, 2, -2)
_EPSILON = 1e-3  # a count may have so much added, to guard a division
_TOTAL_OF_COUNT = "gpupin.total(n) in place of a count n, such as len(x)"
_AS_A_FLOAT = "a float, such as 2.0, in place of a whole number that is a constant"


class Value(NamedTuple):
    """One process's value, and how many times this rank's that is. Without a value, only the factor is known."""

    value: float | None = None
    factor: float = 1


class _Fit(NamedTuple):
    """The number is `ratio * count ** power + shift` on every rank."""

    site: int
    power: float
    ratio: float
    shift: float
    local: float  # the count on this rank
    whole: float  # and in one process

    @property
    def value(self) -> float:
        return float(self.ratio * self.whole**self.power + self.shift)

    @property
    def is_exact(self) -> bool:
        return math.isclose(self.ratio, 1) and abs(self.power) == 1


@dataclass
class _Memory:
    ruled_out: set[int] = field(default_factory=set)  # the sites of counts that it does not go with
    varies: bool = False  # it has differed between the ranks
    fit: _Fit | None = None  # the last one
    sizes_asked: int = (
        Trait.SIZE_ASKED.value
    )  # its traits of that, from the steps in which sizes were watched
    was_assumed: bool = False  # it has been chosen among meanings that gave different values


class Meanings:
    def __init__(self) -> None:
        self._memories: dict[Hashable, _Memory] = {}

    def is_known(self, key: Hashable) -> bool:
        return key in self._memories

    def may_go_with(self, keys: Iterable[Hashable], site: int) -> bool:
        return any(key not in self._memories or site not in self._memories[key].ruled_out for key in keys)

    def counting_sites(self) -> set[int]:
        return {key[0] for key, memory in self._memories.items() if memory.fit}  # type: ignore[index]

    def resolve(
        self,
        key: Hashable,
        entry: Entry,
        values: Sequence[float | None],
        accounts: Sequence[Account],
        rank: int,
    ) -> Value:
        """`values` has None for a rank that lacks the number, and NaN for one that has not read it."""
        memory, mine = self._memories.setdefault(key, _Memory()), values[rank]
        seen = {n: value for n, value in enumerate(values) if value is not None and not math.isnan(value)}
        if not seen:
            return _by_memory(memory, accounts, rank)
        if entry.traits & Trait.SIZES_UNWATCHED.value:
            entry = entry._replace(traits=entry.traits | memory.sizes_asked)
        else:
            memory.sizes_asked = entry.traits & (Trait.SIZE_ASKED | Trait.SIZE_ASKED_HERE).value
        first = next(iter(seen.values()))
        is_equal = all(_close(value, first) for value in seen.values())
        if is_equal and (not first or math.isinf(first)):
            return Value()
        fits = _fits(seen, accounts, rank, memory, _POWERS[:2] if is_equal else _POWERS)
        is_own_data = not any(account.facts & Fact.IS_CERTAIN for account in accounts)
        if is_own_data and entry.traits & Trait.SCALES_A_SUM and entry.traits & Trait.DIVIDES:
            whole = sum(
                seen.values()
            )  # nothing can be measured of such data. What divides a sum is its count
            if len(seen) < len(accounts) and any(fit.site == ROWS and fit.is_exact for fit in fits):
                whole *= len(accounts) / len(seen)
            return Value(whole, whole / mine if mine else 1)
        if is_equal and not memory.varies:
            fit = _among_equals(entry, first, fits, accounts, next(iter(seen)))
            was_assumed, memory.was_assumed = (
                memory.was_assumed,
                any(not _close(f.value, first) for f in fits),
            )
        else:
            fit = _among_counts(entry, fits, list(seen.values()), accounts, is_own_data or is_equal)
            was_assumed, memory.was_assumed, memory.varies = memory.was_assumed, False, True
        if (
            was_assumed
            and not memory.was_assumed
            and (fit is None) != (memory.fit is None)
            and not is_own_data
        ):
            taken, truth = ("a count", "a constant") if memory.fit else ("a constant", "a count")
            why = f"a number was taken for {taken} while the ranks' shares were equal, and it is {truth}. Earlier steps were off"
            raise Own(entry.site, why, [_TOTAL_OF_COUNT]).error()
        memory.fit = fit
        if fit is None:
            return Value()
        if mine is None or math.isnan(mine):
            return Value(fit.value, (fit.whole / fit.local) ** fit.power if fit.local else 1)
        return Value(fit.value, fit.value / mine if mine else 1)


def _close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-6)  # a number may have passed through single precision


def _whole(name: tuple[int, int], accounts: Sequence[Account]) -> float:
    counts = [account.counts[name] for account in accounts if name in account.counts]
    if name[0] != ROWS:
        return sum(count.weight for count in counts)
    # Data that the script has divided itself has no whole batch.
    return max(count.weight for count in counts) or sum(count.local for count in counts) * len(
        accounts
    ) / len(counts)


def _fits(
    seen: dict[int, float], accounts: Sequence[Account], rank: int, memory: _Memory, powers: Sequence[float]
) -> list[_Fit]:
    fits, tried = [], set()
    for name in dict.fromkeys(name for account in accounts for name in account.counts):
        if name[0] in memory.ruled_out or not (whole := _whole(name, accounts)) > 0:
            continue
        counts = [account.counts[name].local if name in account.counts else 0 for account in accounts]
        pairs = [(value, counts[n]) for n, value in seen.items() if counts[n] > 0]
        tried.add(name[0])
        # With a count of 0 the number is whatever guards the division, as in max(n, 1).
        if not pairs or any(value > 1 for n, value in seen.items() if not counts[n]):
            continue
        value, count = pairs[0]
        forms = [(power, value / count**power, 0.0) for power in powers]
        if 0 < value - count <= _EPSILON:
            forms = [(1, 1, value - count)]
        for power, ratio, shift in forms:
            is_guarded = len(pairs) < len(seen)
            if all(_close(v, ratio * c**power + shift) for v, c in pairs) and (
                len(pairs) > 1 or not is_guarded or _close(ratio, round(ratio))
            ):
                fits.append(_Fit(name[0], power, ratio, shift, counts[rank], whole))
    memory.ruled_out |= tried - {fit.site for fit in fits}
    return fits


def _by_memory(memory: _Memory, accounts: Sequence[Account], rank: int) -> Value:
    if memory.fit is None or (name := (memory.fit.site, 0)) not in accounts[rank].counts:
        return Value()
    local = accounts[rank].counts[name].local
    return Value(None, (_whole(name, accounts) / local) ** memory.fit.power if local else 1)


def _among_counts(
    entry: Entry, fits: list[_Fit], values: list[float], accounts: Sequence[Account], is_excused: bool
) -> _Fit | None:
    """The number is no constant. None leaves each rank its own value."""
    fits = (
        [fit for fit in fits if fit.is_exact]
        or [fit for fit in fits if fit.site == ROWS and abs(fit.power) == 1]
        or fits
    )
    if fits and all(_close(fit.value, fits[0].value) for fit in fits if abs(fit.power) == abs(fits[0].power)):
        return fits[0]
    is_random = (
        all(account.facts & Fact.IS_RANDOM for account in accounts) and not entry.traits & Trait.AFTER_READ
    )
    if is_excused or is_random or entry.traits & Trait.MAY_BE_OWN:
        return None
    shown = ", ".join(f"{value:.4g}" for value in values[:4])
    raise Own(
        entry.site,
        f"a number differs between the ranks ({shown}), and is no count of their samples",
        [_TOTAL_OF_COUNT, PER_RANK],
    ).error()


def _among_equals(
    entry: Entry, value: float, fits: list[_Fit], accounts: Sequence[Account], rank: int
) -> _Fit | None:
    """The number is equal on all ranks, and so are the counts that it fits. None takes it for a constant.

    This is the only place where a value must speak for itself: a sum that is divided by just its count is a mean.
    """
    traits, rows = entry.traits, accounts[rank].rows
    fits = [fit for fit in fits if not _close(fit.value, value)]
    if not traits & (Trait.SIZE_ASKED | Trait.AFTER_READ):
        return None
    exact = [fit for fit in fits if fit.is_exact]
    goes_with_rows = any(fit.site == ROWS for fit in fits) and traits & Trait.SIZE_ASKED
    is_in_doubt = False
    if traits & Trait.SCALES_A_SUM and traits & Trait.DIVIDES:
        if fit := next((fit for fit in exact if fit.power == 1), None):
            return fit
        is_in_doubt = bool(goes_with_rows) and value % rows == 0 and value not in accounts[rank].loader_sizes
    elif traits & Trait.SCALES_A_SUM:
        is_in_doubt = bool(goes_with_rows) and value != 1 and any(_close(value * rows, k) for k in (1, 0.5))
        if is_in_doubt and not accounts[rank].facts & Fact.IS_CERTAIN:
            return next(fit for fit in fits if fit.site == ROWS and fit.power == -1)
    elif traits & Trait.MULTIPLIES and traits & Trait.IS_INT and accounts[rank].facts & Fact.IS_CERTAIN:
        is_in_doubt = (
            bool(goes_with_rows) and value == rows and (rows > 1 or bool(traits & Trait.SIZE_ASKED_HERE))
        )
    if is_in_doubt:
        why = f"{value:g} may be a constant or come from len(x), and the ranks' shares are equal, so they cannot tell"
        cure = (
            "a tensor of one element in place of a constant" if traits & Trait.SCALES_A_SUM else _AS_A_FLOAT
        )
        raise Own(entry.site, why, [_TOTAL_OF_COUNT, cure]).error()
    return None


def check_notes(accounts: Sequence[Account], following_tables: set[int]) -> None:
    """Raise if a number that went into each sample's value has come from the rank's share.

    Others may well differ, such as a padded length or a random scale. `following_tables` is remembered by the caller.
    """
    by_site: dict[tuple[int, bool], dict[int, list[Note]]] = {}
    for rank, account in enumerate(accounts):
        for note in account.notes:
            by_site.setdefault((note.site.key, note.is_table), {}).setdefault(rank, []).append(note)
    for (key, is_table), by_rank in sorted(by_site.items()):
        note = min(next(iter(by_rank.values())))
        values = [sorted(each.value for each in notes) for notes in by_rank.values()]
        rows = [accounts[rank].rows for rank in by_rank]
        differ = any(each != values[0] for each in values)
        if is_table and differ:
            following_tables.add(key)
        elif is_table and len(set(rows)) > 1 and key not in following_tables:
            raise _error(note, "samples are added into a table that does not grow with the batch")
        elif differ and any(each.is_after_read for notes in by_rank.values() for each in notes):
            if not all(set(each) <= set(max(values, key=len)) for each in values):
                raise _error(
                    note, "each sample's value depends on a number that was read from this rank's samples"
                )
        elif differ and all(rows) and any(_goes_with(values, rows, power) for power in _POWERS):
            raise _error(note, "each sample's value depends on how many samples this rank has")


def _goes_with(values: list[list[float]], rows: list[float], power: float) -> bool:
    scaled = [[value / count**power for value in each] for each, count in zip(values, rows, strict=True)]
    return (
        any(value and all(any(_close(value, v) for v in each) for each in scaled) for value in scaled[0])
        and len(set(rows)) > 1
        and len(values[0]) == 1
    )


def _error(note: Note, why: str) -> GpupinError:
    return Own(note.site, why, [GATHER, PER_RANK]).error()
