"""Send values from rank 0 to the other ranks through the process group's store.

This is no collective, so any thread may use it, such as one that prefetches batches during a backward. The store
lives in rank 0's process. So readers say when they begin and end a series of values, and rank 0 waits for them at exit.
"""

import pickle
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from gpupin.in_job.runtime import dist_compat
from gpupin.in_job.runtime.process import this_rank

EXIT_PATIENCE = timedelta(seconds=3)
_MAX_PART = 4 << 20  # the store refuses values of 8 MiB


class Mailbox:
    def __init__(self, explaining: Callable[[], AbstractContextManager[None]]) -> None:
        self._rank, self._readers = dist.get_rank(), dist.get_world_size() - 1
        self._store: Any = dist.PrefixStore("gpupin", dist_compat.default_store())  # type: ignore[attr-defined]
        self._explaining = explaining
        self._open_series: set[str] = set()

    def publish(self, name: str, value: Any) -> None:
        """On rank 0. Each other rank must `fetch` the value once, and the last one deletes it."""
        data = pickle.dumps(value)
        parts = [data[start : start + _MAX_PART] for start in range(0, len(data), _MAX_PART)]
        for number, part in enumerate(parts):
            self._store.set(f"{name}/{number}", part)
        self._store.set(name, str(len(parts)))

    def fetch(self, name: str) -> Any:
        with self._explaining():
            keys = [f"{name}/{number}" for number in range(int(self._store.get(name)))]
            data = b"".join(map(self._store.get, keys))
            if self._store.add(f"{name}/readers", 1) == self._readers:
                for key in (name, f"{name}/readers", *keys):
                    self._store.delete_key(key)
        return pickle.loads(data)

    def begin_series(self, name: str) -> None:
        """Every rank calls this, rank 0 included."""
        self._open_series.add(name)
        if self._rank:
            with self._explaining():
                self._store.add(f"{name}/begun", 1)

    def end_series(self, name: str) -> None:
        if self._rank and name in self._open_series:
            self._open_series.remove(name)
            with suppress(RuntimeError):  # rank 0 may be gone
                self._store.add(f"{name}/ended", 1)

    def close(self) -> None:
        """At exit: a reader ends its series, and rank 0 waits until all readers have."""
        start = time.monotonic()
        for name in list(self._open_series):
            self.end_series(name)
            while self._rank == 0 and (ended := self._store.add(f"{name}/ended", 0)) < self._readers:
                # A prefetching thread may have begun a series that the other ranks never will, so that wait is short.
                reading = ended < self._store.add(f"{name}/begun", 0)
                patience = (this_rank.timeout or dist.default_pg_timeout) if reading else EXIT_PATIENCE
                if time.monotonic() > start + patience.total_seconds():
                    break
                time.sleep(0.01)
