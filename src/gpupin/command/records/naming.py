"""Find the jobs that a user means by numbers, ranges and run ids."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpupin.base.errors import GpupinError, bad_usage
from gpupin.base.text import count, printable, say
from gpupin.command.records.record import Record
from gpupin.command.records.store import Store

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_GENERATED = re.compile(r"[0-9]{8}-[0-9]{6}-[0-9]{3}[0-9a-f]{6}(-[0-9]+)?")  # as `new_run_id` makes them
_LIST_THEM = "gpupin jobs --all, to list them"


class Found(NamedTuple):
    jobs: list[Record]  # each once, in the order given
    is_whole: bool  # every job of the ranges and sweeps that were named still has a record


def find_jobs(store: Store, words: Sequence[str]) -> Found:
    """One name that fits no job is an error, so that nothing is half done."""
    numbers = store.numbers()
    known = set(numbers)
    everything: list[Record] = []  # read only if there is a run id to look for
    found: list[int] = []
    is_whole = True
    for name in (name for word in words for name in re.split(r"[\s,]+", word) if name):
        span = _as_range(name)
        if name.isascii() and name.isdecimal() and len(name) < 10 and int(name) in known:
            named, missing = [int(name)], 0
        elif named := [number for number in numbers if number in span]:
            missing = len(span) - len(named)
        else:
            everything = everything or store.read_all()
            records, missing = _by_run_id(name, everything)
            named = [record.id for record in records]
        if missing:
            say(printable(f"warning: there is no record of {count(missing, 'job')} of {name[:80]}"))
            is_whole = False
        found += named
    if not found:
        raise bad_usage("name a job", _LIST_THEM)
    return Found([store.read(number) for number in dict.fromkeys(found)], is_whole)


def find_job(store: Store, word: str) -> Record:
    """Of several jobs with one run id, it is the one that is alive."""
    jobs = find_jobs(store, [word]).jobs
    if all(job.run_id == word for job in jobs):
        jobs = [job for job in jobs if job.is_live] or jobs[-1:]
    if len(jobs) > 1:
        raise bad_usage(f"{word[:80]} names {len(jobs)} jobs, and this command takes one")
    return jobs[0]


def is_start_of(run_id: str, name: str) -> bool:
    """Only a generated id may be shortened, since `v1` is not `v10`. A mistyped job number is not part of a date."""
    return run_id.startswith(name) and not name.isdecimal() and bool(_GENERATED.fullmatch(run_id))


def _as_range(name: str) -> range:
    match = _RANGE.fullmatch(name)
    return range(int(match[1]), int(match[2]) + 1) if match and match[2] else range(0)


def _by_run_id(name: str, records: Sequence[Record]) -> tuple[list[Record], int]:
    """The jobs with that run id, and the runs of the sweeps with that name. Also how many of those runs are gone."""
    matches = [record for record in records if name in (record.run_id, _sweep_name(record))]
    if not matches:
        return _by_run_id(_completed(name, records), records)
    jobs = _current(matches)
    known = {record.id for record in records}
    sweeps = {(job.first, job.runs or 0) for job in jobs if _sweep_name(job) == name}
    present = sum(first <= number < first + runs for first, runs in sweeps for number in known)
    return jobs, sum(runs for _, runs in sweeps) - present


def _sweep_name(record: Record) -> str | None:
    """The runs of a sweep have its run id, a dash and their position."""
    name, _, position = (record.run_id or "").rpartition("-")
    return name if position == str(record.position) else None


def _completed(start: str, records: Sequence[Record]) -> str:
    matches = [record for record in records if is_start_of(record.run_id or "", start)]
    if not matches:
        backwards = (span := _RANGE.fullmatch(start)) and span[2] and int(span[1]) > int(span[2])
        fix = f"{span[2]}-{span[1]}, if it is a range" if span and backwards else _LIST_THEM
        raise GpupinError(f"you have no job {start[:80]} on this machine", fixes=[fix])
    names = {_sweep_name(record) or record.run_id or "" for record in matches}
    # Past a sweep's name, the start is that of some of its runs, and run 1 is not run 10.
    if len(names) > 1 or not min(names).startswith(start):
        evidence = [f"job {record.id} is run {record.run_id}" for record in matches[-5:]]
        raise GpupinError(f"{start[:80]} is only the start of these run ids", evidence)
    return names.pop()


def _current(matches: Sequence[Record]) -> list[Record]:
    """A name may have been used again. It then means its latest use, and any earlier one that is still alive.

    A rerun takes the place of the run that it repeats.
    """
    anew = max((record.first for record in matches if record.runs and not record.rerun_of), default=0)
    latest = {record.run_id: record.id for record in matches if record.id >= anew}
    alive = {record.first for record in matches if record.is_live}
    repeated = {record.rerun_of for record in matches}
    return [
        record
        for record in matches
        if latest.get(record.run_id) == record.id or (record.first in alive and record.id not in repeated)
    ]
