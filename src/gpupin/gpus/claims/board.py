"""All claims on the machine, from both places where they are published: the claims folder, and sockets.

Files reach other containers, but can be deleted. Sockets cannot be deleted, but reach only this
network namespace. A claim is live if either copy is. The folder is opened anew each time, as it may be replaced.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TypeVar

from gpupin.base.text import printable, say
from gpupin.gpus.claims.claim import Claim
from gpupin.gpus.claims.folder import Folder, Hold
from gpupin.gpus.claims.sockets import Sockets

_LOCK_PATIENCE = 2.0  # seconds

_Result = TypeVar("_Result")


class Board:
    def __init__(self, path: str, *, writing: bool) -> None:
        """Without `writing`, nothing is created, locked or removed."""
        self._path = path
        self._writing = writing
        self._sockets = Sockets(path)
        self._warned = False

    def read(self) -> list[Claim]:
        """The live claims and tickets, oldest first."""
        claims = self._in_folder(lambda folder: folder.read(tidy=self._writing)) or []
        claims += self._sockets.read(known={claim.id for claim in claims})
        return sorted(claims, key=lambda claim: (claim.since, claim.id))

    def read_again(self, claims: Sequence[Claim]) -> list[Claim]:
        """Those of the claims that are still live. Unless a file is gone, this is much cheaper than `read`."""
        live = self._in_folder(lambda folder: folder.read_again(claims)) or []
        if missing := {claim.id for claim in claims} - {claim.id for claim in live}:
            live += (claim for claim in self._sockets.read() if claim.id in missing)
        return live

    def publish(self, claim: Claim) -> Hold | None:
        """Make the claim visible, under a new id."""
        if not self._writing:
            return None
        claim = claim._replace(id=os.urandom(8).hex(), uid=os.geteuid())
        hold = Hold(claim, self._path)
        try:
            hold.bind(self._sockets)
            self._in_folder(hold.write, create=True)
        except BaseException:
            hold.release()
            raise
        return hold

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Take a lock, so that jobs that start together choose one after another and rarely have to retry.

        Safety does not rest on this lock. If a stopped process holds it, the others go on after a short wait.
        """
        with ExitStack() as held:
            if self._writing:
                self._lock(held)
            yield

    def _lock(self, held: ExitStack) -> None:
        """The folder's lock reaches other containers, so it comes first. A socket serves where there is no folder."""
        try:
            folder = held.enter_context(closing(Folder(self._path, create=True)))
            folder.lock(_LOCK_PATIENCE)
            held.callback(folder.unlock)
        except OSError:
            if lock := self._sockets.lock(_LOCK_PATIENCE):
                held.enter_context(lock)

    def _in_folder(self, action: Callable[[Folder], _Result], *, create: bool = False) -> _Result | None:
        """Do something in the folder. If the folder cannot be used, warn once and return None."""
        for last_try in (False, False, True):
            try:
                with closing(Folder(self._path, create=create)) as folder:
                    return action(folder)
            except OSError as error:
                if isinstance(error, FileNotFoundError) and not create:
                    break
                if last_try or self._warned:
                    self._warn(error)
                    break
                time.sleep(0.05)  # the folder may be half deleted, or just made and not yet open to all users
        return None

    def _warn(self, error: OSError) -> None:
        if self._warned:
            return
        self._warned = True
        reason = (
            "it is another user's link, or a broken one" if os.path.islink(self._path) else error.strerror
        )
        consequence = "so jobs of other containers may get the same GPU"
        say(printable(f"warning: cannot use the claims folder {self._path} ({reason}), {consequence}"))
