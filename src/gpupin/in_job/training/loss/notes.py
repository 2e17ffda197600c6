"""The numbers that went into each sample's value. No sum can be corrected for them, so none may come from the share.

Others may well differ between the ranks, such as a padded length or a random scale.
"""

from collections.abc import Sequence

from gpupin.base.errors import GpupinError
from gpupin.in_job.training.loss.accounts import Account
from gpupin.in_job.training.loss.kinds import Note, Own
from gpupin.in_job.training.loss.numbers import POWERS, Meanings, close


class NoteChecker:
    def __init__(self, meanings: Meanings) -> None:
        self._meanings = meanings
        self._growing_tables: set[int] = set()  # the sites of those whose length has followed the share

    def check(self, accounts: Sequence[Account]) -> None:
        """All ranks run this on the same accounts, so they raise alike."""
        by_site: dict[tuple[int, bool, bool], dict[int, list[Note]]] = {}
        for rank, account in enumerate(accounts):
            for note in account.notes:
                key = note.site.key, note.is_table, note.is_of_one_sample
                by_site.setdefault(key, {}).setdefault(rank, []).append(note)
        for _, by_rank in sorted(by_site.items()):
            self._check_site(list(by_rank.values()), [accounts[rank].rows for rank in by_rank])

    def _check_site(self, by_rank: list[list[Note]], rows: list[float]) -> None:
        note = min(by_rank[0])
        values = [sorted(each.value for each in notes) for notes in by_rank]
        differ = any(each != values[0] for each in values)
        if note.is_table:
            if differ:
                self._growing_tables.add(note.site.key)
            elif len(set(rows)) > 1 and note.site.key not in self._growing_tables:
                raise _error(note, "samples are added into a table that does not grow with the batch")
        elif note.is_of_one_sample:
            self._check_single_samples(note, values, rows)
        elif differ and any(each.is_after_read for notes in by_rank for each in notes):
            longest = max(values, key=len)
            if not all(set(each) <= set(longest) for each in values):
                raise _error(
                    note, "each sample's value depends on a number that was read from this rank's samples"
                )
        elif differ and any(_goes_with(values, rows, power) for power in POWERS):
            raise _error(note, "each sample's value depends on how many samples this rank has")

    def _check_single_samples(self, note: Note, values: list[list[float]], rows: list[float]) -> None:
        key, meanings = note.site.key, self._meanings
        if key in meanings.own_sites:
            return
        is_one_value = all(len(each) == 1 for each in values)
        is_count = is_one_value and _goes_with(values, rows, 1 if note.value >= 1 else -1)
        if is_count or key in meanings.counting_sites:
            raise _error(note, "a count divides only a part of a sum that is made in Python")
        meanings.own_sites.add(key)


def _goes_with(values: list[list[float]], rows: list[float], power: float) -> bool:
    if not all(rows) or len(set(rows)) == 1 or len(values[0]) > 1:
        return False
    ratio = values[0][0] / rows[0] ** power
    return bool(ratio) and all(
        any(close(value / count**power, ratio) for value in each)
        for each, count in zip(values, rows, strict=True)
    )


def _error(note: Note, why: str) -> GpupinError:
    return Own(note.site, why).error()
