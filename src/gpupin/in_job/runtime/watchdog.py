"""End a rank that is stuck for good, within seconds and with the reason.

The rank has started a collective of the script's own, while another waits for it at a sync point. A thread that waits
inside gloo or NCCL cannot be interrupted, so no exception can reach the script. NCCL's collectives return at once, so
the rank may wait anywhere after it, as in `.item()`. The ranks' counts of collectives show this.
"""

import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from gpupin.base.errors import GpupinError
from gpupin.base.text import say
from gpupin.in_job.hooking import channel
from gpupin.in_job.hooking.patching import around
from gpupin.in_job.runtime import dist_compat

_INTERVAL = 1  # seconds between two looks
_LOOKS = 3  # a state must be seen so many times in a row


def end_process(error: GpupinError) -> NoReturn:
    with suppress(GpupinError):  # it is raised when no gpupin supervises this process
        channel.stop(error.summary, error.evidence, error.fixes)
    say(str(error))
    os._exit(1)


class _Position(NamedTuple):
    """Where the main thread is."""

    line: str
    instruction: int
    collective: str | None  # if it is inside one


class Watchdog:
    """It touches the store only when this rank has been waiting for a while."""

    def __init__(self) -> None:
        self._rank, self._size, self._world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
        self._store: Any = dist.PrefixStore("gpupin/waiting", dist_compat.default_store())  # type: ignore[attr-defined]
        self.begun = self._ended = 0  # the rounds of messages
        self._point = ""
        self._senders, self._collectives_before = _groups_that_have_sent(), dist_compat.collectives_so_far()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gpupin-watchdog", daemon=True)
        self._thread.start()

    @contextmanager
    def waiting_at(self, point: str) -> Iterator[None]:
        self._point = point
        self.begun += 1
        try:
            yield
        finally:
            self._ended += 1

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_INTERVAL)

    def _watch(self) -> None:
        earlier, looks = None, 0
        while not self._stopped.wait(_INTERVAL) and self._world is dist.group.WORLD:
            position = None if self.begun > self._ended else _main_threads_position()
            collectives = dist_compat.collectives_so_far() - self._collectives_before
            state = position, collectives, self.begun, self._ended
            earlier, looks = state, looks + 1 if state == earlier else 1
            if looks < _LOOKS:
                continue
            with suppress(RuntimeError):  # rank 0 has ended, and its store with it
                if self.begun > self._ended:
                    self._store.set(str(self._rank), f"{self.begun} {collectives} {self._point}")
                elif position and collectives:
                    self._look_for_deadlock(position, collectives)

    def _look_for_deadlock(self, position: _Position, collectives: int) -> None:
        if position.collective:
            waits = f"in torch.distributed.{position.collective}"
        elif self._world in self._senders:
            return  # its count may be higher only because it has sent more
        else:
            waits = f"at {position.line} for a collective that it has started"
        for rank in range(self._size):
            if not self._store.check([str(rank)]):
                continue
            their_round, their_collectives, point = self._store.get(str(rank)).decode().split(" ", 2)
            # That rank cannot go on before this one has reached the point, nor this one before that one has joined it.
            if int(their_round) > self.begun and int(their_collectives) < collectives:
                where = f"rank {self._rank} waits {waits}, and rank {rank} at {point}"
                fix = (
                    "take each step on every rank: no `break` or `continue` on a value that only one rank has"
                )
                end_process(GpupinError(f"the ranks took different paths: {where}", fixes=[fix]))


def _main_threads_position() -> _Position | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return None
    line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return _Position(line, frame.f_lasti, dist_compat.collective_in(frame))


@cache
def _groups_that_have_sent() -> "weakref.WeakSet[Any]":
    """A set that gains each group on which this rank sends or receives from now on."""
    groups = weakref.WeakSet[Any]()

    def note(original: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
        groups.add(group)
        return original(group, *args, **kwargs)

    for call in dist_compat.point_to_point_calls():
        around(*call)(note)
    return groups
