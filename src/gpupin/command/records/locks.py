"""Which jobs are alive, told by locks on the bytes of one file. The kernel drops them however a process ends.

Byte N is locked by the process that made job N's record. A sweep locks all its numbers as one range, so a thousand
waiting runs take one descriptor. A second byte is locked by the job's owner, and the kernel tells who holds it, so
`gpupin stop` needs no stored pid, which could have passed to another process. The file is as long as the highest
number that has been given.

The file reaches other containers and machines, but can be deleted. So each lock has a copy on the kernel's own file
for this pid namespace, which cannot be deleted, in a range that follows from the folder's name. A job is alive if
either is held.

These are POSIX locks, which also work on NFS. A fork does not inherit them, but a process loses them all if it closes
any descriptor of the file. So nothing else in a job's gpupin may open either.
"""

import errno
import fcntl
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from gpupin.base import procfs

MAX_NUMBER = 10**9
_OWNERS = 1 << 30  # the offset of the owners' bytes
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length and pid


class _Held(NamedTuple):
    span: range
    pid: int


class Locks:
    def __init__(self, folder: str) -> None:
        self._path = f"{folder}/lock"
        self._offset = zlib.crc32(os.fsencode(folder)) >> 1 << 32  # of the copies
        self._file: int | None = None
        self._is_writable = False

    def open_for_writing(self) -> None:
        if not self.is_intact():
            file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK, 0o600)
            self.close()
            self._file, self._is_writable = file, True

    def is_intact(self) -> bool:
        """Whether the file in which this process takes its locks is still the one that others find."""
        try:
            return self._is_writable and os.path.samestat(os.fstat(self._writable()), os.stat(self._path))
        except OSError:
            return False

    def close(self) -> None:
        """This drops any locks that this process has in the file."""
        if self._file is not None:
            os.close(self._file)
        self._file, self._is_writable = None, False

    def highest_given(self) -> int:
        return os.fstat(self._writable()).st_size

    def note_given(self, number: int) -> None:
        """A write can only make the file longer, so jobs that start together need not agree on an order."""
        os.pwrite(self._writable(), b"\n", number - 1)

    def reserve(self, first: int, count: int) -> int:
        """Lock the first `count` numbers in a row, from `first` on, that no process has. Return their start."""
        while first + count < MAX_NUMBER:
            try:
                fcntl.lockf(self._writable(), fcntl.LOCK_EX | fcntl.LOCK_NB, count, first)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    raise
            else:
                self._copy(fcntl.LOCK_SH, first, count)
                if not self._in_copies(first, count):
                    return first
                self.release(first, count)
            first += 1
        raise OSError(errno.EOVERFLOW, "the job numbers are used up")

    def reserve_again(self, numbers: Iterable[int]) -> None:
        """In a new file, lock the numbers that this process had in the one that was deleted."""
        for number in numbers:
            fcntl.lockf(self._writable(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)

    def release(self, first: int, count: int = 1) -> None:
        self._copy(fcntl.LOCK_UN, first, count)
        fcntl.lockf(self._writable(), fcntl.LOCK_UN, count, first)

    def own(self, number: int) -> None:
        self._copy(fcntl.LOCK_SH, _OWNERS + number, 1)
        fcntl.lockf(self._writable(), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, _OWNERS + number)

    def take_turn(self) -> None:
        """Wait until no other process has its turn. This one's lasts until it ends."""
        self.open_for_writing()
        fcntl.lockf(self._writable(), fcntl.LOCK_EX, 1, 0)

    def owner(self, number: int) -> int | None:
        """The pid of the job's owner, or None if it has none. It is 0 or less for one in another pid namespace."""
        return self.maker(_OWNERS + number)

    def maker(self, number: int) -> int | None:
        """The pid of the process that made the job's record. A sweep holds a number until after its owner has ended."""
        held = self._in_file(number, 1) or self._in_copies(number, 1)
        return held.pid if held else None

    def is_alive(self, number: int) -> bool:
        """Whether another process has the job."""
        return self.maker(number) is not None or self.owner(number) is not None

    def live_numbers(self) -> set[int]:
        """Those of other processes in this pid namespace, whatever has become of the folder."""
        return {byte % _OWNERS for byte in self._copied(range(1, _OWNERS + MAX_NUMBER))}

    def _copied(self, everything: range) -> Iterator[int]:
        """The kernel names any one lock in a range, so both sides of that lock are searched next."""
        spans = [everything]
        while spans:
            span = spans.pop()
            if span and (held := self._in_copies(span.start, len(span))):
                yield from held.span
                spans += range(span.start, held.span.start), range(held.span.stop, span.stop)

    def _writable(self) -> int:
        assert self._file is not None
        return self._file

    def _copy(self, action: int, first: int, count: int) -> None:
        with suppress(OSError):
            # The copies are shared locks, so this never waits.
            fcntl.lockf(_namespace(), action, count, self._offset + first)

    def _in_file(self, first: int, count: int) -> _Held | None:
        try:
            if self._file is None:
                self._file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            return _held(self._file, 0, first, count)
        except OSError:
            return None

    def _in_copies(self, first: int, count: int) -> _Held | None:
        try:
            held = _held(_namespace(), self._offset, first, count)
        except OSError:
            return None
        # Every user can take locks on that file.
        if held and procfs.status(held.pid).get("Uid", "").split()[1:2] == [str(os.geteuid())]:
            return held
        return None


@cache
def _namespace() -> int:
    return os.open("/proc/self/ns/pid", os.O_RDONLY)


def _held(file: int, offset: int, first: int, count: int) -> _Held | None:
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset + first, count, 0)
    kind, _, start, length, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))
    if kind == fcntl.F_UNLCK or not length:  # a lock without an end is not gpupin's
        return None
    return _Held(range(start - offset, start - offset + length), pid)
