"""What leaves the records. A job's environment goes after 30 days, and all else only when its user asks."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from gpupin.command.records.location import folders_of_other_machines
from gpupin.command.records.record import Record
from gpupin.command.records.store import START, Store

KEEP_START_DAYS = 30  # after the job's end
_KEEP_START = KEEP_START_DAYS * 86400
# So that no command is held up for long, each looks at a few other machines, and for a moment. The next one goes on.
_MACHINES_AT_ONCE = 8
_PATIENCE = 1.0  # seconds


def expire_starts(store: Store) -> None:
    """Remove the old `start.json` files, with their secrets. A machine that is never used again cannot do it itself."""
    deadline = time.monotonic() + _PATIENCE
    _expire(store, deadline)
    folders = sorted(folders_of_other_machines(store.path), key=lambda _: os.urandom(4))
    for other in _stores(folders[:_MACHINES_AT_ONCE]):
        _expire(other, deadline)


def has_expired(record: Record) -> bool:
    return not record.is_live and record.last_seen < time.time() - _KEEP_START


def _expire(store: Store, deadline: float) -> None:
    """Numbers follow the order in which jobs were queued, so this usually reads one record."""
    cutoff = time.time() - _KEEP_START
    done = before = store.expired_up_to()
    if (store.read(done + 1).queued or 0) > cutoff:
        return
    spared = False
    with suppress(OSError):
        for number in (number for number in store.numbers() if number > before):
            if time.monotonic() > deadline:
                break
            if os.path.lexists(start := store.file(number, START)):
                if has_expired(record := store.read(number)):
                    os.unlink(start)
                elif (record.queued or 0) > cutoff:
                    done = done if spared else number - 1
                    break
                else:
                    spared = True
            elif store.is_alive(number):  # it is just being made
                break
            done = done if spared else number
        if done > before:
            store.note_expired(done)


def prune(store: Store, age: float, *, everywhere: bool) -> tuple[int, int]:
    """Remove the jobs that ended at least `age` seconds ago. Return how many there were, and their bytes."""
    removed = [_prune(store, age, age)]
    if everywhere:
        # Another machine's locks may not show here, so a job that has not recorded its end may still be alive.
        others = _stores(folders_of_other_machines(store.path))
        removed += (_prune(other, age, max(age, _KEEP_START)) for other in others)
    return sum(jobs for jobs, _ in removed), sum(size for _, size in removed)


def _prune(store: Store, age: float, age_if_lost: float) -> tuple[int, int]:
    """A sweep goes whole or not at all. A rerun stays as long as the job that it has mended."""
    records, now = store.read_all(), time.time()
    kept = {r.first for r in records if r.is_live or now - r.last_seen < (age if r.ended else age_if_lost)}
    first_of = {record.id: record.first for record in records}
    for record in records:
        if first_of.get(record.rerun_of or 0) in kept:
            kept.add(record.first)
    doomed = [record.id for record in records if record.first not in kept]
    if not doomed:
        return 0, 0
    size = disk_use(store, doomed)
    with suppress(OSError):  # on a full disk, making room matters more
        store.locks.open_for_writing()
        store.locks.note_given(records[-1].id)
    store.remove(doomed)
    left = set(store.numbers()).intersection(doomed)
    return len(doomed) - len(left), size - disk_use(store, list(left))


def disk_use(store: Store, numbers: Sequence[int]) -> int:
    """The bytes that these jobs' files take. The runs of a sweep share one file."""
    size = 0
    for number in numbers:
        with suppress(OSError), os.scandir(store.file(number, "")) as files:
            for status in (file.stat(follow_symlinks=False) for file in files):
                size += max(status.st_size, status.st_blocks * 512) // max(1, status.st_nlink)
    return size


def _stores(folders: Sequence[str]) -> Iterator[Store]:
    for folder in folders:
        store = Store(folder=folder)
        with closing(store.locks):
            yield store
