"""`--remap`: give each number that a script puts in the mask one of the job's GPUs, the same in every process.

The processes share a table, which is a file of the keeper's with a line `NUMBER POSITION` for each number.

A mask that has been remapped holds numbers too, and must not be remapped again when a child inherits it or the script
writes it back. So each result is also kept in a variable of its own, from which such numbers are recognised.
"""

from __future__ import annotations

import fcntl
import os
from typing import IO

from gpupin.base import variables
from gpupin.base.job_info import JobInfo
from gpupin.in_job.hooking import channel

_has_written = False  # this process's own code has put a number of its own in the mask


class OutOfGpus(Exception):
    def __init__(self, table: dict[int, int], needed: int) -> None:
        self.table, self.needed = table, needed


def open_table() -> IO[str] | None:
    """Return None where the keeper is out of reach, as in another user's process."""
    path, _, inode = os.environ.get(variables.REMAP_TABLE, "").partition("=")
    try:
        return open(path, "r+") if str(os.stat(path).st_ino) == inode else None
    except OSError:
        return None


def positions_of(asked: list[int], job: JobInfo, file: IO[str], *, inherited: bool) -> list[int]:
    """Which of the job's GPUs these numbers are given. It raises OutOfGpus if too few are left."""
    global _has_written
    own = {number: job.numbers.index(str(number)) for number in asked if str(number) in job.numbers}
    is_result = set(map(str, asked)) <= set(os.environ.get(variables.REMAPPED, "").split(","))
    if is_result and not _has_written:
        return [own[number] for number in asked]

    fcntl.flock(file, fcntl.LOCK_EX)  # until the caller closes the file
    table = {int(number): int(position) for number, position in map(str.split, file)}
    new = [number for number in asked if number not in table]
    free = [position for position in range(len(job.numbers)) if position not in table.values()]
    if len(new) > len(free):
        if is_result:
            return [own[number] for number in asked]
        raise OutOfGpus(table, len(table) + len(new))

    # A rank's only number means its own GPU. Elsewhere a number that is one of the job's GPUs stays what it is.
    wishes = dict.fromkeys(asked if len(asked) == 1 else (), job.local_rank) if job.is_rank else own
    for number in sorted(new, key=lambda number: wishes.get(number) not in free):
        table[number] = wishes[number] if wishes.get(number) in free else free[0]
        free.remove(table[number])
        file.write(f"{number} {table[number]}\n")
        if job.numbers[table[number]] != str(number):
            channel.note(f"--remap: the script's GPU {number} is GPU {job.numbers[table[number]]}")
    _has_written |= not inherited
    return [table[number] for number in asked]
