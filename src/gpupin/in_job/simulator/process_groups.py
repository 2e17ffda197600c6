"""Make a gloo process group wherever NCCL is asked for, and have it look like NCCL's to Python code."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gpupin.in_job.boot import gloo
from gpupin.in_job.hooking.patching import around, replace
from gpupin.in_job.simulator import compat, driver, nccl
from gpupin.in_job.simulator.base import C, refusing
from gpupin.in_job.simulator.communicators import Group, groups
from gpupin.in_job.simulator.driver import HOST
from gpupin.in_job.simulator.nccl_backend import (
    DEFAULT_TIMEOUT,
    VERSION,
    Options,
    ProcessGroupNCCL,
    require_a_gpu,
)

_GPU = torch.device("cuda")


class _Batch:
    """The one piece of work that stands for all that was launched while coalescing."""

    def __init__(self, works: Sequence[Any]) -> None:
        self._pending = list(works)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        # A send or a receive of gloo's can be waited for only once.
        while self._pending:
            self._pending.pop(0).wait(timeout)
        return True

    is_completed = wait


def _new_group(
    original: Any, size: int, rank: int, ranks: Any, backend: Any, *args: Any, **kwargs: Any
) -> Any:
    c10d: Any = dist.distributed_c10d
    config = c10d.BackendConfig(backend)
    backends = config.get_device_backend_map()
    device, options = kwargs.pop("device_id", None), None
    if device is not None and (device.index is None or device.type == "cpu"):
        raise ValueError("init_process_group device_id parameter must be an accelerator with an index")
    if is_nccl := "nccl" in backends.values():
        require_a_gpu()
        options = kwargs.pop(compat.BACKEND_OPTIONS, None) or Options()
    pg, store = original(size, rank, ranks, dist.Backend("gloo") if is_nccl else backend, *args, **kwargs)
    # This rank is not in the group, or the group exists already.
    if not isinstance(pg, dist.ProcessGroup) or pg in groups:
        return pg, store
    if is_nccl or backends.get("cpu") == "gloo":
        compat.let_gloo_end_without_the_gil(pg)
        # If this rank exited now, a rank that gloo is still connecting would fail.
        host_backend: Any = pg._get_backend(HOST)
        host_backend.barrier().wait()
    if options is not None:
        options._timeout, options.global_ranks_in_group = kwargs["timeout"], ranks
        options.group_name = pg.group_name
        c10d._world.pg_map[pg], c10d._world.pg_backend_config[pg] = (backend, store), str(config)
        group = groups[pg] = Group(pg, store, options, takes_cpu="cpu" in backends)
        if device is not None:
            pg.bound_device_id = device
            group.bind(driver.checked(device.index))
    return pg, store


def _split_group(
    original: Any,
    parent_pg: Any = None,
    split_ranks: Any = None,
    timeout: timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
    **more: Any,
) -> Any:
    """Make a new group where NCCL would split its communicator. Only the parent's ranks take part."""
    c10d: Any = dist.distributed_c10d
    default = c10d._get_default_group()
    parent = parent_pg or default
    if parent not in groups or not split_ranks or default.bound_device_id is None:
        # torch raises its own error for the last two.
        return original(parent_pg, split_ranks, timeout, pg_options, group_desc, **more)
    for ranks in split_ranks:
        _check_split(ranks, default.size())
    number = groups[parent].splits
    groups[parent].splits += 1
    own = next((sorted(ranks) for ranks in split_ranks if parent.rank() in ranks), None)
    if own is None:
        return None
    members = [dist.get_global_rank(parent, rank) for rank in own]
    pg, _ = c10d._new_process_group_helper(
        len(own),
        own.index(parent.rank()),
        members,
        dist.Backend(more.get("backend") or dist.get_backend(parent)),
        c10d._get_default_store(),
        f"{parent.group_name}:split:{number}:{own[0]}",
        timeout=timeout or DEFAULT_TIMEOUT,
        device_id=default.bound_device_id,
        group_desc=group_desc or f"{parent.group_desc}:split:{number}",
        **{compat.BACKEND_OPTIONS: pg_options},
    )
    c10d._world.pg_group_ranks[pg] = {member: rank for rank, member in enumerate(members)}
    return pg


def _check_split(ranks: Sequence[int], world_size: int) -> None:
    if not ranks:
        raise ValueError("the split group cannot be empty")
    if len(ranks) > world_size:
        raise ValueError(
            "the split group's size should be less or equal to the world_size set by init_process_group"
        )
    if len(ranks) != len(set(ranks)):
        raise ValueError("the split group cannot have duplicate ranks")


def _barrier(original: Any, pg: Any, *args: Any, **kwargs: Any) -> Any:
    given = args[0] if args else kwargs.get("opts")
    options = given if isinstance(given, C._distributed_c10d.BarrierOptions) else None
    group = groups.get(pg)
    if group and (not group.takes_cpu or (options and options.device.type == "cuda")):
        # Without `device_ids`, NCCL takes a GPU that the group has used, or guesses from the rank.
        if options and options.device_ids:
            ordinal = options.device_ids[0]
        elif group.ordinals:
            ordinal = min(group.ordinals)
        else:
            ordinal = (dist.get_rank() if dist.is_initialized() else pg.rank()) % torch.cuda.device_count()
        group.launch(driver.checked(ordinal), nccl.describe("barrier", pg))
    if options:
        options.device, options.device_ids = HOST, []
    return original(pg, *args, **kwargs)


def _get_backend(group: Group, pg: Any, device: torch.device) -> Any:
    if device.type == "cuda":
        return ProcessGroupNCCL.of(pg)
    if device.type != "cpu" or not group.takes_cpu:
        raise RuntimeError(f"No backend type associated with device type {device.type}")
    return group.gloo


def _start_coalescing(group: Group, pg: Any, device: torch.device) -> None:
    group.batch = []


def _end_coalescing(group: Group, pg: Any, device: torch.device) -> Any:
    works, group.batch = group.batch or [], None
    return _Batch(works)


def _for_nccl(name: str, method: Any) -> None:
    """Replace a method of ProcessGroup, for NCCL's groups only."""

    @around(dist.ProcessGroup, name)
    def call(original: Any, pg: Any, *args: Any, **kwargs: Any) -> Any:
        group = groups.get(pg)
        return method(group, pg, *args, **kwargs) if group else original(pg, *args, **kwargs)


def _disguise_groups() -> None:
    for name in ("name", "_get_backend_name"):
        _for_nccl(name, lambda group, pg: "nccl")
    for method in (_get_backend, _start_coalescing, _end_coalescing):
        _for_nccl(method.__name__, method)
    if compat.GROUPS_END_THEIR_BACKENDS:
        _for_nccl("shutdown", lambda group, pg: group.destroy())
        _for_nccl("abort", lambda group, pg: group.abort())
    _for_nccl("_register_on_completion_hook", refusing("a hook on the completion of NCCL's work"))
    _for_nccl("_get_sequence_number_for_group", lambda group, pg: group.launches)
    _for_nccl("_enable_collectives_timing", lambda group, pg: None)
    around(dist.ProcessGroup, "barrier")(_barrier)
    real_types = vars(dist.ProcessGroup)["_device_types"].__get__

    def device_types(pg: Any) -> Any:
        if pg not in groups:
            return real_types(pg)
        return [_GPU, HOST] if groups[pg].takes_cpu else [_GPU]

    replace(dist.ProcessGroup, "_device_types", property(device_types))


def install() -> None:
    if not dist.is_available():
        return
    gloo.wait_at_exit_and_fork()
    c10d: Any = dist.distributed_c10d
    for owner in (dist, c10d):
        replace(owner, "is_nccl_available", lambda: True)
    for owner in (dist, c10d, C._distributed_c10d):
        vars(owner)["ProcessGroupNCCL"] = ProcessGroupNCCL
    compat.define_other_nccl_classes(c10d)
    replace(c10d, "default_pg_nccl_timeout", DEFAULT_TIMEOUT)
    replace(dist.constants, "default_pg_nccl_timeout", DEFAULT_TIMEOUT)
    major, minor, patch = VERSION
    C._nccl_version, C._nccl_version_suffix = lambda: major << 32 | minor << 16 | patch, lambda: b""
    around(c10d, "_new_process_group_helper")(_new_group)
    replace(c10d, "_get_split_source", lambda *_: None)  # gloo has no communicator to split.
    for owner in compat.owners_of_split_group():
        around(owner, "split_group")(_split_group)
    _disguise_groups()
    compat.hide_gloo_from_ddps_logger(
        lambda: {pg: group.wrapper for pg, group in groups.items() if group.wrapper}
    )
