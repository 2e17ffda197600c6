"""Each GPU's memory use, counted as its live storages with sizes rounded as by the caching allocator."""

import ctypes
import os
import platform
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from gpupin.in_job.simulator import driver

_BLOCK = 512
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALL = 1 << 20  # The largest block of the allocator's small pool.
_BYTE_STATS = ("allocated_bytes", "reserved_bytes", "active_bytes")
_COUNT_STATS = ("allocation", "active", "segment")
_ZERO_STATS = ("num_alloc_retries", "num_device_alloc", "num_device_free", "num_sync_all_streams")


# Each is called as (ordinal, bytes asked for, bytes allowed, bytes free) before an out-of-memory error.
observers: list[Callable[[int, int, int, int], None]] = []


class Totals:
    """The sums over some blocks of memory."""

    __slots__ = ("blocks", "bytes", "requested")

    def __init__(self) -> None:
        self.blocks = self.bytes = self.requested = 0


class Usage:
    """All that was ever allocated and freed, in the allocator's pool of small blocks or that of large ones."""

    def __init__(self) -> None:
        self.allocated, self.freed = Totals(), Totals()


class Pool:
    def __init__(self, ordinal: int) -> None:
        gpu = driver.gpu_at(ordinal)
        self.ordinal = ordinal
        self.total = gpu.total or 0
        # `available` is what other processes leave free. `set_per_process_memory_fraction` lowers `limit`.
        self.available = self.limit = gpu.free or 0
        self.used = self.peak = self.failures = 0
        self.small, self.large = Usage(), Usage()
        # These two have the keys of `_figures`.
        self._peaks: dict[tuple[str, str], int] = {}
        self._totals_at_reset: dict[tuple[str, str], tuple[int, int]] = {}
        # The highest peak before the script last reset the statistics.
        self.earlier_peak = 0

    def ensure(self, size: int) -> None:
        if self.used + size <= self.limit:
            return
        self.failures += 1
        for observer in observers:
            observer(self.ordinal, size, self.limit, self.available - self.used)
        if size >= 1 << 60:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate more than 1EB memory.")
        allowed = f"{_size(self.limit)} allowed; " if self.limit < self.available else ""
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {_size(size)}. GPU {self.ordinal} has a total capacity of "
            f"{_size(self.total)} of which {_size(self.available - self.used)} is free. Including non-PyTorch "
            f"memory, this process has {_size(self.used)} memory in use. {allowed}Of the allocated memory "
            f"{_size(self.used)} is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
        )

    def note_peaks(self) -> None:
        """For speed, this is called only when the bytes in use peak, so the other peaks may be too low."""
        self.peak = max(self.peak, self.used)
        for key, (allocated, freed) in self._figures().items():
            self._peaks[key] = max(self._peaks.get(key, 0), allocated - freed)

    def reset_peak(self) -> None:
        self.earlier_peak, self.peak, self._peaks = max(self.earlier_peak, self.peak), 0, {}
        self.note_peaks()

    def reset_totals(self) -> None:
        self.failures, self._totals_at_reset = 0, self._figures()

    def _figures(self) -> dict[tuple[str, str], tuple[int, int]]:
        """Return the amounts allocated and freed, by quantity and by the allocator's pool."""
        figures = {}
        for quantity in Totals.__slots__:
            small, large = (
                (getattr(usage.allocated, quantity), getattr(usage.freed, quantity))
                for usage in (self.small, self.large)
            )
            figures[quantity, "small_pool"], figures[quantity, "large_pool"] = small, large
            figures[quantity, "all"] = small[0] + large[0], small[1] + large[1]
        return figures

    def stats(self) -> dict[str, Any]:
        """Return statistics in the caching allocator's format. What is not modelled is zero."""
        self.note_peaks()
        tables: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, (allocated, freed) in self._figures().items():
            quantity, pool = key
            allocated_before, freed_before = self._totals_at_reset.get(key, (0, 0))
            tables[quantity][pool] = {
                "current": allocated - freed,
                "peak": self._peaks[key],
                "allocated": allocated - allocated_before,
                "freed": freed - freed_before,
            }
        zero = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
        return {
            **dict.fromkeys(_BYTE_STATS, tables["bytes"]),
            **dict.fromkeys(_COUNT_STATS, tables["blocks"]),
            "requested_bytes": tables["requested"],
            **dict.fromkeys(("inactive_split", "inactive_split_bytes"), dict.fromkeys(tables["bytes"], zero)),
            **dict.fromkeys(("oversize_allocations", "oversize_segments"), zero),
            **dict.fromkeys(_ZERO_STATS, 0),
            "num_ooms": self.failures,
            "max_split_size": -1,
        }


class _Pools(defaultdict[int, Pool]):
    def __missing__(self, ordinal: int) -> Pool:
        return self.setdefault(ordinal, Pool(driver.checked(ordinal)))


pools = _Pools()


class Allocation:
    """A charge against a GPU's memory. A storage holds it, so the charge ends when the storage is freed."""

    __slots__ = ("freed", "pool", "requested", "size")

    def __init__(self, ordinal: int, requested: int) -> None:
        self.size = 0
        pool = pools[ordinal]
        size = (requested + _BLOCK - 1) & -_BLOCK
        if not size:
            return
        if ordinal not in driver.process.touched:
            driver.touch(ordinal)
        if pool.used + size > pool.limit:
            pool.ensure(size)
        usage = pool.small if size <= _SMALL else pool.large
        self.pool, self.freed, self.size, self.requested = pool, usage.freed, size, requested
        allocated = usage.allocated
        allocated.blocks += 1
        allocated.bytes += size
        allocated.requested += requested
        pool.used += size
        if pool.used > pool.peak:
            pool.note_peaks()

    def __del__(self) -> None:
        if size := self.size:
            freed = self.freed
            freed.blocks += 1
            freed.bytes += size
            freed.requested += self.requested
            self.pool.used -= size


def install() -> None:
    """Have glibc keep some freed memory, as CUDA's allocator does, since page faults would slow each step."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _size(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size > scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} bytes"
