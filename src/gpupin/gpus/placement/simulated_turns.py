"""Divide simulated GPUs among the jobs that one process's threads start, as claims divide real ones."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from gpupin.base.errors import GpupinError
from gpupin.gpus.devices.model import Gpu, numbers
from gpupin.gpus.placement.acquire import Queueing, acquire
from gpupin.gpus.placement.pool import Candidates, find_candidates
from gpupin.gpus.placement.request import Request

_in_use: set[str] = set()  # UUIDs
_change = threading.Condition()


@contextmanager
def taken(request: Request, env: Mapping[str, str]) -> Iterator[str]:
    """Wait for GPUs that no other thread has taken, and yield their mask."""
    candidates = find_candidates(request, env)
    acquire(request, env, queueing=Queueing(candidates))  # it raises if no wait could help
    with _change:
        gpus = _change.wait_for(lambda: _choose(request, env, candidates))
        _in_use.update(gpu.uuid for gpu in gpus)
    try:
        yield numbers(gpus)
    finally:
        with _change:
            _in_use.difference_update(gpu.uuid for gpu in gpus)
            _change.notify_all()


def _choose(request: Request, env: Mapping[str, str], candidates: Candidates) -> tuple[Gpu, ...]:
    pool = [gpu for gpu in candidates.pool if gpu.uuid not in _in_use]
    if len(pool) < (request.count or len(candidates.pool)):
        return ()
    try:
        return acquire(request, env, queueing=Queueing(candidates._replace(pool=pool))).gpus
    except GpupinError:
        return ()
