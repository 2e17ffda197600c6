"""`gpupin.init()` and the job object."""

import atexit
import hashlib
import importlib.util
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from gpupin.base import variables
from gpupin.base.errors import GpupinError, PeerFailedError, bad_usage
from gpupin.base.job_info import read_job_info
from gpupin.base.units import parse_duration
from gpupin.gpus.cluster.identity import find_rank
from gpupin.gpus.cluster.leaks import drop_leaks
from gpupin.gpus.cluster.run_id import new_run_id
from gpupin.gpus.cluster.torchrun import Rank, rank_variables
from gpupin.in_job.boot import gloo
from gpupin.in_job.runtime import dist_compat
from gpupin.in_job.runtime.device import own_device
from gpupin.in_job.runtime.lockstep import SyncPoint, current_lockstep
from gpupin.in_job.runtime.process import in_group, this_rank
from gpupin.in_job.runtime.saving import save_once

_MAIN_FIRST_PATIENCE = timedelta(days=7)  # a download may take longer than any collective should


@dataclass
class Job:
    """This process's rank and device in its job."""

    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    run_id: str
    _seed: int | None = field(default=None, repr=False, compare=False)
    _turns: Iterator[int] = field(default_factory=count, repr=False, compare=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def barrier(self) -> None:
        """Wait until every rank is here. Ranks that work alone do not wait."""
        if lockstep := current_lockstep():
            lockstep.sync(SyncPoint.BARRIER)

    def print(self, *values: object, **options: Any) -> None:
        """Like `print`, on rank 0 alone."""
        if self.is_main:
            print(*values, **options)

    def save(self, value: object, path: "str | os.PathLike[str]") -> None:
        """Rank 0 writes the value with `torch.save`, atomically. All ranks call this, and return once it is there."""
        save_once(value, os.fspath(path))

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 runs the block, for a download or a cache; then the others do."""
        if not in_group() or this_rank.in_main_first:  # an outer block has ordered the ranks already
            yield
            return
        store, key = dist_compat.default_store(), f"gpupin/main_first/{next(self._turns)}"
        if not self.is_main:
            store.wait([key], _MAIN_FIRST_PATIENCE)
            if store.get(key) != b"done":
                raise PeerFailedError("another rank failed first: rank 0, inside main_first()")
            self.barrier()
        result, this_rank.in_main_first = "failed", True
        try:
            yield
            result = "done"
        finally:
            this_rank.in_main_first = False
            if self.is_main:
                store.set(key, result)
        if self.is_main:
            self.barrier()  # the store ends with this process, which must not happen before the others have read it

    def seed_per_rank(self) -> int:
        """Give `random`, NumPy and torch a seed of this rank's own, and return it."""
        base = torch.initial_seed() if self._seed is None else self._seed
        seed = seed_for_rank(base, self.rank)
        seed_everything(seed)
        return seed


def init(*, seed: int | None = None, timeout: float | str | timedelta | None = None) -> Job:
    """Bind this process to its GPU, join the other ranks if there are any, and describe the job.

    It adopts a process group that exists, and may be called again. `seed` seeds `random`, NumPy and torch alike
    on all ranks. `timeout` (seconds, or text such as "5m") limits the wait for the others and for each collective.
    """
    if seed is not None and (not hasattr(seed, "__index__") or not 0 <= seed < 2**32):
        raise bad_usage(f"the seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
    limit = _as_timedelta(timeout)
    this_rank.timeout = limit or this_rank.timeout
    drop_leaks(os.environ)
    job, found, info = this_rank.job, find_rank(os.environ), read_job_info()
    adopted = dist.is_available() and dist.is_initialized()

    bound = bool(info and info.hooks and info.is_rank)
    device = this_rank.device = job.device if job else _chosen_device(adopted, bound=bound)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if found and not adopted and not (info and info.independent):
        if getattr(multiprocessing.current_process(), "_inheriting", False):
            raise GpupinError(
                "a worker process is importing the script, and would join the job as its rank once more",
                fixes=['put the script\'s work, gpupin.init() included, under `if __name__ == "__main__":`'],
            )
        _form_group(found[0], found[1], device, limit)

    if adopted:
        rank, size = dist.get_rank(), dist.get_world_size()
    else:
        rank, size = (found[0].rank, found[0].world_size) if found else (0, 1)
    if job is None or (job.rank, job.world_size) != (rank, size):
        run_id = found[1] if found else os.environ.get(variables.RUN_ID) or _agreed_run_id()
        local_rank = found[0].local_rank if found else device.index or 0
        job = this_rank.job = Job(rank, local_rank, size, device, run_id)
    if seed is not None:
        job._seed = int(seed)
        seed_everything(int(seed))
    return job


def current_job() -> Job:
    """The job as `init()` returns it. Unlike a second `init()`, this leaves the current device alone."""
    job = this_rank.job
    return job if job and (job.world_size > 1) == in_group() else init()


def seed_for_rank(base: int, rank: int) -> int:
    """It is a hash, because with base + rank, rank 1 of one run would repeat rank 0 of the next."""
    return int.from_bytes(hashlib.sha256(f"{base}/{rank}".encode()).digest()[:4], "little")


def _as_timedelta(timeout: float | str | timedelta | None) -> timedelta | None:
    if timeout is None or isinstance(timeout, timedelta):
        return timeout
    seconds = parse_duration(timeout) if isinstance(timeout, str) else timeout
    if not isinstance(seconds, (int, float)) or not 0 < seconds < 1e9:
        raise bad_usage(f"timeout={timeout!r} is not a duration", "a number of seconds, or text such as '5m'")
    return timedelta(seconds=seconds)


def _chosen_device(adopted: bool, *, bound: bool) -> torch.device:
    """The script's own choice wins. Device 0 is also the default, so it counts only if the hooks `bound` the rank."""
    if adopted and (of_group := dist_compat.device_of_default_group()):
        return torch.device(of_group)
    if torch.cuda.is_initialized() and ((current := torch.cuda.current_device()) or bound):
        return torch.device("cuda", current)
    return own_device()


def _form_group(rank: Rank, run_id: str, device: torch.device, timeout: timedelta | None) -> None:
    # srun or mpirun started this rank. torch and other libraries need the variables.
    if "RANK" not in os.environ:
        given = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in os.environ}
        os.environ.update(rank_variables(rank, run_id) | given | {"LOCAL_RANK": str(device.index or 0)})
        os.environ[variables.RUN_ID] = run_id
    gloo.wait_at_exit_and_fork()
    try:
        if device.type == "cuda":
            dist.init_process_group("nccl", **dist_compat.group_options(timeout, device))
        else:
            dist.init_process_group("gloo", **dist_compat.group_options(timeout))
            dist.barrier()  # a rank that is still connecting would fail if this one ended
    except (RuntimeError, TimeoutError) as error:
        if not dist_compat.is_rendezvous_error(error):
            raise
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise GpupinError(
            f"rank {rank.rank} of {rank.world_size} could not meet the others at {address}",
            str(error).splitlines()[:1],
            ["see that every rank calls gpupin.init(), and can reach that address", "a longer timeout="],
        ) from error
    atexit.register(_leave_group, os.getpid())


def _leave_group(pid: int) -> None:
    if os.getpid() == pid and dist.is_initialized() and not hasattr(sys, "last_value"):
        gloo.wait_for_workers()  # some releases of torch hold the GIL while they join gloo's threads
        # NCCL waits here for the node's other ranks, and rank 0 may evaluate for hours. So there is no time limit.
        dist.destroy_process_group()


def _agreed_run_id() -> str:
    ids = [new_run_id()]
    if in_group():
        dist.broadcast_object_list(ids)
    return ids[0]


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if importlib.util.find_spec("numpy"):
        import numpy

        numpy.random.seed(seed)
