"""One process's value of each number in a loss. It is a constant, or it goes with a count such as `len(x)`.

The ranks' values tell which, as long as their counts differ. What they have shown is remembered for the steps in which
the counts are equal. All ranks run this on the same accounts, so they decide alike.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpupin.in_job.training.loss.accounts import ROWS, Account, Entry, Fact, Trait
from gpupin.in_job.training.loss.kinds import PER_RANK, Own

POWERS = (1, -1, 0.5, -0.5, 2, -2)
_EPSILON = 1e-3  # a count may have so much added, to guard a division
_TOTAL_OF_COUNT = "gpupin.total(n) in place of a count n, such as len(x)"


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
    ruled_out: set[tuple[int, float]] = field(default_factory=set)  # the sites of counts, each with a power
    varies: bool = False  # it has differed between the ranks
    fit: _Fit | None = None  # the last one
    # The sites of the counts between which and a constant it had to choose.
    rivals: set[int] = field(default_factory=set)
    sizes_asked: int = Trait.SIZE_ASKED  # its traits of that, from the steps in which sizes were watched


class Meanings:
    def __init__(self) -> None:
        self._memories: dict[Hashable, _Memory] = {}
        self.counting_sites: set[int] = set()  # of the numbers that go with a count
        self.own_sites: set[int] = set()  # of those that have been seen to be each sample's own

    def is_known(self, key: Hashable) -> bool:
        return key in self._memories

    def may_go_with(self, keys: Iterable[Hashable], site: int) -> bool:
        forms = {(site, power) for power in POWERS}
        return any(key not in self._memories or not forms <= self._memories[key].ruled_out for key in keys)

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
        if entry.site.key in self.own_sites:
            return Value()
        if not seen:
            return _by_memory(memory, accounts, rank)
        if not all(map(math.isfinite, seen.values())):
            return Value()  # the step overflows, and shows nothing
        if entry.traits & Trait.SIZES_UNWATCHED:
            entry = entry._replace(traits=entry.traits | memory.sizes_asked)
        else:
            memory.sizes_asked = entry.traits & (Trait.SIZE_ASKED | Trait.SIZE_ASKED_HERE)
        fits = _fits(seen, accounts, rank, memory)
        is_own_data = not any(account.facts & Fact.IS_CERTAIN for account in accounts)
        if is_own_data and entry.traits & Trait.SCALES_A_SUM and entry.traits & Trait.DIVIDES:
            # Nothing can be measured of such data. What divides a sum is its count.
            whole = sum(seen.values())
            if any(fit.site == ROWS and fit.is_exact for fit in fits):
                whole *= len(accounts) / len(seen)
            return Value(whole, whole / mine if mine else 1)
        fit = _choose(memory, entry, fits, seen, accounts, is_own_data)
        if fit is None:
            if memory.varies and entry.traits & Trait.MAY_BE_OWN:
                self.own_sites.add(entry.site.key)
            return Value()
        self.counting_sites.add(entry.site.key)
        if mine is None or math.isnan(mine):
            return Value(fit.value, (fit.whole / fit.local) ** fit.power if fit.local else 1)
        return Value(fit.value, fit.value / mine if mine else 1)


def _choose(
    memory: _Memory,
    entry: Entry,
    fits: list[_Fit],
    seen: dict[int, float],
    accounts: Sequence[Account],
    is_own_data: bool,
) -> _Fit | None:
    first = next(iter(seen.values()))
    is_equal = all(close(value, first) for value in seen.values())
    rivals = [fit for fit in fits if not close(fit.value, first)]
    if is_equal and fits and not rivals:
        return None  # every meaning gives the same value, so this step shows nothing
    if is_equal and memory.varies and memory.fit is None:
        return None  # it has differed without going with any count
    if is_equal and not memory.varies:
        # It keeps the meaning that it was given, whatever it equals by chance later on.
        open_rivals = [fit for fit in rivals if memory.fit or fit.site not in memory.rivals]
        fit, is_assumed = _among_equals(entry, first, open_rivals, accounts, list(seen)), bool(rivals)
    else:
        # Other counts may fit by chance, above all in a small batch.
        kept = [fit for fit in fits if memory.fit and fit[:2] == memory.fit[:2]]
        fit = _among_counts(entry, kept or fits, list(seen.values()), accounts, is_own_data or is_equal)
        is_assumed, memory.varies = False, True
    if memory.fit is None:
        was_wrong = fit is not None and not is_assumed and fit.site in memory.rivals
    else:
        was_wrong = fit is None and (memory.fit.site, memory.fit.power) in memory.ruled_out
    if memory.rivals and was_wrong and not is_own_data:
        taken, truth = ("a count", "a constant") if memory.fit else ("a constant", "a count")
        why = f"a number was taken for {taken} while the shares were equal, and it is {truth}. Earlier steps were off"
        raise Own(entry.site, why, [_TOTAL_OF_COUNT]).error()
    if fit or fits or was_wrong:
        memory.fit = fit
        memory.rivals = memory.rivals | {each.site for each in rivals} if is_assumed else set()
    return fit


def close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-6)  # a number may have passed through single precision


def _whole(name: tuple[int, int], accounts: Sequence[Account]) -> float:
    counts = [account.counts[name] for account in accounts if name in account.counts]
    if name[0] != ROWS:
        return sum(count.weight for count in counts)
    # Data that the script has divided itself has no whole batch.
    return max(count.weight for count in counts) or sum(c.local for c in counts) * len(accounts) / len(counts)


def _fits(seen: dict[int, float], accounts: Sequence[Account], rank: int, memory: _Memory) -> list[_Fit]:
    """The counts that the number goes with. Those that it does not are ruled out for good."""
    if not any(seen.values()):
        return []
    fits: list[_Fit] = []
    tried: set[tuple[int, float]] = set()
    empty: set[int] = set()  # the sites of counts that show nothing in this step
    for name in dict.fromkeys(name for account in accounts for name in account.counts):
        site = name[0]
        if not (powers := [power for power in POWERS if (site, power) not in memory.ruled_out]):
            continue
        counts = [account.counts[name].local if name in account.counts else 0 for account in accounts]
        pairs = [(value, counts[n]) for n, value in seen.items() if counts[n] > 0]
        # With a count of 0 the number is whatever guards the division, as in max(n, 1).
        are_guards = all(0 <= value <= 1 for n, value in seen.items() if counts[n] <= 0)
        if are_guards and not (pairs and _whole(name, accounts) > 0):
            empty.add(site)
            continue
        tried.update((site, power) for power in powers)
        for power, ratio, shift in _forms(pairs, powers) if are_guards else ():
            # A single pair fits any form, so beside guards it must be a whole multiple.
            if len(pairs) > 1 or len(seen) == 1 or (power == 1 and close(ratio, round(ratio))):
                fits.append(_Fit(site, power, ratio, shift, counts[rank], _whole(name, accounts)))
    fitting = {(fit.site, fit.power) for fit in fits}
    memory.ruled_out |= {form for form in tried - fitting if form[0] not in empty}
    return fits


def _forms(pairs: list[tuple[float, float]], powers: list[float]) -> list[tuple[float, float, float]]:
    """Each power, ratio and shift that turns all these counts into their numbers."""
    value, count = pairs[0]
    forms = [(power, value / count**power, 0.0) for power in powers]
    if 1 in powers and 0 < value - count <= _EPSILON:
        forms = [(1, 1, value - count)]
    return [
        (p, ratio, shift)
        for p, ratio, shift in forms
        if all(close(v, ratio * c**p + shift) for v, c in pairs)
    ]


def _by_memory(memory: _Memory, accounts: Sequence[Account], rank: int) -> Value:
    if memory.fit is None or (name := (memory.fit.site, 0)) not in accounts[rank].counts:
        return Value()
    local = accounts[rank].counts[name].local
    return Value(None, (_whole(name, accounts) / local) ** memory.fit.power if local else 1)


def _among_counts(
    entry: Entry, fits: list[_Fit], values: list[float], accounts: Sequence[Account], is_excused: bool
) -> _Fit | None:
    """The number is no constant. None leaves each rank its own value."""
    if entry.traits & Trait.MAY_BE_OWN and entry.traits & Trait.IS_INT:
        fits = [fit for fit in fits if fit.power == 1]  # small whole numbers fit other powers by chance
    exact = [fit for fit in fits if fit.is_exact]
    fits = exact or [fit for fit in fits if fit.site == ROWS and abs(fit.power) == 1] or fits
    if fits and (exact or all(close(fit.value, fits[0].value) for fit in fits if fit.power == fits[0].power)):
        return fits[0]
    is_random = (
        all(account.facts & Fact.IS_RANDOM for account in accounts) and not entry.traits & Trait.AFTER_READ
    )
    if is_excused or is_random or entry.traits & Trait.MAY_BE_OWN:
        return None
    shown = ", ".join(f"{value:.4g}" for value in values[:4])
    why = f"a number differs between the ranks ({shown}), and is no count of their samples"
    raise Own(entry.site, why, [_TOTAL_OF_COUNT, PER_RANK]).error()


def _among_equals(
    entry: Entry, value: float, fits: list[_Fit], accounts: Sequence[Account], ranks: list[int]
) -> _Fit | None:
    """The number is equal on all ranks, and so are the counts that it fits. None takes it for a constant.

    Nothing can be measured here. A sum that is divided by just its count is a mean, and any other multiple of the rows
    stops the job, unless the script has not asked for a size at all.
    """
    traits, account = entry.traits, accounts[ranks[0]]
    if not fits or not traits & (Trait.SIZE_ASKED | Trait.AFTER_READ):
        return None
    if traits & Trait.SCALES_A_SUM and traits & Trait.DIVIDES:
        exact = next((fit for fit in fits if fit.is_exact and fit.power == 1), None)
        if exact:
            return exact
    of_rows = {fit.power: fit for fit in fits if fit.site == ROWS}
    # A term that only one rank has so far is no reason to stop. Its number is checked once others have it too.
    if not of_rows or not _may_come_from_rows(traits, value, account) or len(ranks) < min(len(accounts), 2):
        return None
    if not account.facts & Fact.IS_CERTAIN:
        return of_rows.get(-1) if traits & Trait.SCALES_A_SUM else None  # DDP would average it
    why = f"{value:g} may be a constant or come from len(x), and the ranks' shares are equal, so they cannot tell"
    raise Own(entry.site, why, [_TOTAL_OF_COUNT, f"torch.tensor({value:g}) in place of a constant"]).error()


def _may_come_from_rows(traits: int, value: float, account: Account) -> bool:
    rows, is_asked_here = account.rows, bool(traits & Trait.SIZE_ASKED_HERE)
    if traits & Trait.IS_TENSOR or not traits & Trait.SIZE_ASKED:
        return False
    if traits & Trait.SCALES_A_SUM and traits & Trait.DIVIDES:
        is_loaders = value in account.loader_sizes and not (value == 2 * rows and is_asked_here)
        return value % rows == 0 and not is_loaders
    if traits & Trait.SCALES_A_SUM:
        return value != 1 and any(close(value * rows, numerator) for numerator in (1, 0.5))
    # A mean is often divided by the steps of accumulation, which may equal the rows.
    is_suspect = traits & (Trait.MULTIPLIES | Trait.SCALES_A_PENALTY) and traits & Trait.IS_INT
    return bool(is_suspect) and value == rows and (rows > 1 or is_asked_here)
