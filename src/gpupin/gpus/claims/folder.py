"""The claims folder, where all users and releases on a machine meet without a daemon, and a job's hold on it.

A claim is a file that its job keeps locked with `flock`. The kernel drops the lock when the job dies, however it
dies, so readers ignore unlocked files and may remove them. If a live claim's file is deleted, its job writes the
file again under the same name. Until then the claim's sockets (see `sockets.py`) stand in for the file.

What must hold:
- Any user can put anything in the folder, so gpupin never writes to a file that it did not create, and follows
  no link.
- Forked processes share a claim. Once one of them has released it, none of them may restore its file.
"""

import errno
import fcntl
import mmap
import os
import re
import signal
import socket
import stat
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from gpupin.base import variables
from gpupin.gpus.claims.claim import Claim, decode, encode
from gpupin.gpus.claims.sockets import Sockets, withdraw

DEFAULT_PATH = "/tmp/gpupin-claims"  # not under TMPDIR, which differs between users

_NAME = re.compile(r"([0-9a-f]{16})\.claim")
_MAX_BYTES = 128 * 1024
_KEEP_EVERY = 1.0  # seconds


def claims_path(env: Mapping[str, str]) -> str:
    return os.path.abspath(env.get(variables.CLAIMS_DIR) or DEFAULT_PATH)


class Folder:
    """An open claims folder. Its methods raise OSError where it cannot be used."""

    def __init__(self, path: str, *, create: bool) -> None:
        created = create and _make(path)
        # A link that another user planted could point at this user's own folders.
        trusted = os.lstat(path).st_uid in (0, os.geteuid())
        self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (0 if trusted else os.O_NOFOLLOW))
        if created:
            with suppress(OSError):
                os.fchmod(self._fd, 0o1777)

    def close(self) -> None:
        os.close(self._fd)

    def lock(self, patience: float) -> None:
        """Lock the folder until `unlock`. Go on without the lock after `patience` seconds."""
        deadline = time.monotonic() + patience
        while not _try_lock(self._fd, fcntl.LOCK_EX) and time.monotonic() < deadline:
            time.sleep(0.005)

    def unlock(self) -> None:
        with suppress(OSError):
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def read(self, *, tidy: bool = False) -> list[Claim]:
        """The live claims. `tidy` also removes the files of dead claims, where permitted."""
        claims = []
        for name in os.listdir(self._fd):
            if match := _NAME.fullmatch(name):
                with suppress(OSError), self._open_live(match[1], tidy) as (file, status):
                    claims.append(decode(os.read(file, _MAX_BYTES), match[1], status.st_uid, status.st_mtime))
        return [claim for claim in claims if claim]

    def read_again(self, claims: Sequence[Claim]) -> list[Claim]:
        """Those of the claims whose files are still live, each with its new `touched`."""
        live = []
        for claim in claims:
            with suppress(OSError), self._open_live(claim.id, tidy=False) as (_, status):
                live.append(claim._replace(touched=status.st_mtime))
        return live

    @contextmanager
    def _open_live(self, id: str, tidy: bool) -> Iterator[tuple[int, os.stat_result]]:
        """Open a claim's file. Raise OSError unless it is a regular file that its job has locked."""
        file = os.open(f"{id}.claim", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._fd)
        try:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode):
                raise FileNotFoundError
            if _try_lock(file, fcntl.LOCK_SH):
                if tidy:
                    self.remove(id)
                raise FileNotFoundError
            yield file, status
        finally:
            os.close(file)

    def touch(self, id: str) -> bool:
        """Update the time of a claim's file, and return whether that file is live."""
        with suppress(FileNotFoundError), self._open_live(id, tidy=False) as (file, _):
            os.utime(file)
            return True
        return False

    def write(self, claim: Claim) -> int:
        """Create the claim's file, and return the descriptor that keeps it locked."""
        file = self._create_locked(f"{claim.id}.claim")
        try:
            data = encode(claim)
            if os.write(file, data) < len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.fchmod(file, 0o644)
        except BaseException:
            self.remove(claim.id)
            os.close(file)
            raise
        return file

    def _create_locked(self, name: str) -> int:
        """Until it is locked a file looks dead, and a reader may remove it. So it gets its name only then."""
        for _ in range(100):
            draft = os.urandom(8).hex()
            file = os.open(f"{draft}.claim", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._fd)
            with ExitStack() as undo, suppress(FileNotFoundError):
                undo.callback(os.close, file)
                undo.callback(self.remove, draft)
                if _try_lock(file, fcntl.LOCK_EX):
                    os.rename(f"{draft}.claim", name, src_dir_fd=self._fd, dst_dir_fd=self._fd)
                    undo.pop_all()
                    return file
        raise OSError(errno.EAGAIN, "new files are being removed")

    def remove(self, id: str) -> None:
        with suppress(OSError):
            os.unlink(f"{id}.claim", dir_fd=self._fd)


class Hold:
    """A published claim. It lasts until it is released, or until this process and its forks have ended."""

    def __init__(self, claim: Claim, path: str) -> None:
        self.claim = claim
        self._path = path
        self._file: int | None = None
        self._sockets: list[socket.socket] = []
        self._ended = mmap.mmap(-1, 1)  # a flag in memory that forked processes share
        self._guard = threading.RLock()  # between `release` and the thread of `keep_in_background`
        self._in_background = False

    @property
    def released(self) -> bool:
        """Whether this process or one of its forks has released the claim."""
        return bool(self._ended[0])

    def bind(self, sockets: Sockets) -> None:
        self._sockets = sockets.publish(self.claim)

    def write(self, folder: Folder) -> None:
        self._close_file()
        self._file = folder.write(self.claim)

    def keep(self) -> None:
        """Touch the claim's file, or restore it if it was deleted. Call this about once a second.

        The touch shows that a waiter is awake, and keeps /tmp cleaners away. It never sleeps or raises.
        """
        with self._guard, suppress(OSError):
            if self.released:
                return
            with closing(Folder(self._path, create=True)) as folder:
                if not folder.touch(self.claim.id):
                    self.write(folder)
                    if self.released:  # a forked process has released the claim meanwhile
                        folder.remove(self.claim.id)

    def keep_in_background(self) -> None:
        """Call `keep` from a daemon thread until the claim is released. The thread receives no signals."""
        if self._in_background:
            return
        self._in_background = True
        # A thread inherits the signal mask of the thread that starts it.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with suppress(RuntimeError):  # if no thread can be started, the sockets still hold the claim
                threading.Thread(target=self._keep_until_released, name="gpupin-claim", daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _keep_until_released(self) -> None:
        while not self.released:
            time.sleep(_KEEP_EVERY)
            self.keep()

    def release(self) -> None:
        with self._guard:
            self._ended[0] = 1
            withdraw(self._sockets)
            with suppress(OSError), closing(Folder(self._path, create=False)) as folder:
                folder.remove(self.claim.id)
            self._close_file()

    def let_go(self) -> None:
        """In a forked process: close its copy of the claim, which goes on for as long as the other copies do."""
        while self._sockets:
            self._sockets.pop().close()
        self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                os.close(file)


def _make(path: str) -> bool:
    """Create the folder if it is missing, and return whether it was."""
    if os.path.lexists(path):
        return False
    try:
        os.makedirs(path, 0o1777)
    except FileExistsError:
        return False
    return True


def _try_lock(fd: int, kind: int) -> bool:
    try:
        fcntl.flock(fd, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
