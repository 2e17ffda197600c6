"""The class `ProcessGroupNCCL`, which torch's CPU build lacks.

Beneath a "nccl" ProcessGroup there is only gloo. Python code that asks the group for its CUDA backend gets
this class instead, and its collectives call the group's own.
"""

import itertools
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch

from gpupin.in_job.simulator import compat, driver
from gpupin.in_job.simulator.base import C, refusing
from gpupin.in_job.simulator.communicators import Group, groups

VERSION = (2, 27, 5)
DEFAULT_TIMEOUT = timedelta(minutes=10)

_UNSET = -(2**31)  # NCCL_CONFIG_UNDEF_INT
_unnamed = itertools.count()


class NCCLConfig(SimpleNamespace):
    def __init__(self) -> None:
        numbers = ("blocking", "cga_cluster_size", "min_ctas", "max_ctas", "split_share")
        super().__init__(**dict.fromkeys(numbers, _UNSET), net_name=None)


class Options:
    """NCCL's options. They tune its speed, so only the timeout has an effect here."""

    backend = "nccl"

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = NCCLConfig()
        self._timeout = DEFAULT_TIMEOUT
        self.global_ranks_in_group: list[int] = []
        self.group_name = ""


class ProcessGroupNCCL:
    Options, NCCLConfig = Options, NCCLConfig
    supports_splitting = supports_coalescing = True
    supports_time_estimate = supports_shrinking = False

    def __init__(
        self, store: Any, rank: int, size: int, options: Any = None, timeout: timedelta = DEFAULT_TIMEOUT
    ) -> None:
        require_a_gpu()
        if not isinstance(options, Options):
            timeout, options = options or timeout, Options()
            options._timeout = timeout
        name = f"nccl-{next(_unnamed)}"
        self._pg = compat.new_gloo_group(
            C._distributed_c10d.PrefixStore(name, store), rank, size, options._timeout
        )
        self._pg._set_group_name(name)
        self._group = groups[self._pg] = Group(self._pg, store, options, takes_cpu=False)

    @classmethod
    def of(cls, pg: Any) -> "ProcessGroupNCCL":
        self = cls.__new__(cls)
        self._pg, self._group = pg, groups[pg]
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_pg"), name)

    options = property(lambda self: self._group.options)
    uid = property(lambda self: id(self._group))

    def shutdown(self) -> None:
        self._group.destroy()

    def abort(self) -> None:
        self._group.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.options._timeout = timeout
        self._group.gloo._set_default_timeout(timeout)

    _shutdown, _set_default_timeout = shutdown, set_timeout

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._group.connect(driver.checked(device.index))

    def _is_initialized(self) -> bool:
        return bool(self._group.ordinals)

    def comm_split_count(self) -> int:
        return self._group.splits

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _start_coalescing(self) -> None:
        self._pg._start_coalescing(torch.device("cuda"))

    def _end_coalescing(self) -> Any:
        return self._pg._end_coalescing(torch.device("cuda"))

    def _nothing(self, *args: Any) -> None:
        pass

    _group_start = _group_end = _add_ephemeral_timeout = _nothing
    get_build_nccl_version = get_runtime_nccl_version = staticmethod(lambda: VERSION)
    _comm_ptr = refusing("a pointer to a NCCL communicator")
    register_mem_pool = deregister_mem_pool = refusing("registering memory with NCCL")
    _start_time_estimate = _end_time_estimate = refusing("NCCL's estimate of a collective's time")


def require_a_gpu() -> None:
    if not driver.start():
        raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
