"""The private and changing names of torch that `init` and the ranks' lockstep need."""

import inspect
from contextlib import suppress
from typing import Any

import torch as _torch

from gpupin.in_job.hooking.torch_compat import is_timeout

torch: Any = _torch  # its stubs lack most of these names
c10d = torch.distributed.distributed_c10d


def is_cuda_error(error: BaseException) -> bool:
    """Old releases raise a plain RuntimeError, so the text must tell."""
    return isinstance(error, torch.cuda.OutOfMemoryError) or "CUDA error" in str(error)


def group_options(timeout: Any, device: Any = None) -> dict[str, Any]:
    """Keyword arguments for `init_process_group` or `new_group`. Old releases take no device, nor None as a timeout."""
    options = {} if timeout is None else {"timeout": timeout}
    if device is not None and "device_id" in inspect.signature(c10d.init_process_group).parameters:
        options["device_id"] = device
    return options


def all_to_all_options(timeout: Any) -> Any:
    options = c10d.AllToAllOptions()
    if timeout:
        options.timeout = timeout
    return options


def is_rendezvous_error(error: Exception) -> bool:
    dist = torch.distributed
    if hasattr(dist, "DistStoreError"):
        return isinstance(error, (dist.DistStoreError, dist.DistNetworkError))
    return is_timeout(error) or "socket" in str(error)


def default_store() -> Any:
    return c10d._get_default_store()


def device_of_default_group() -> Any:
    """The `device_id` that the script gave to `init_process_group`, or None."""
    return getattr(torch.distributed.group.WORLD, "bound_device_id", None)


def timeout_of_default_group() -> Any:
    """The timeout that the script gave to `init_process_group`. It is None if that is the backend's default."""
    world = torch.distributed.group.WORLD
    default = c10d.default_pg_timeout
    if c10d.get_backend() == "nccl":
        default = getattr(c10d, "default_pg_nccl_timeout", default)
    for device in ("cuda", "cpu"):
        with suppress(AttributeError, RuntimeError):  # no backend serves that device, or it has no options
            timeout = world._get_backend(torch.device(device)).options._timeout
            return None if timeout == default else timeout
    return None


def collectives_so_far() -> int:
    """How many collectives this rank has started on the default group."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # the group has ended, or its backend does not count
        return 0


def point_to_point_calls() -> list[tuple[Any, str]]:
    """The methods beneath `send` and `recv`. gloo counts them as collectives, and so does NCCL in older releases."""
    return [(torch.distributed.ProcessGroup, name) for name in ("send", "recv", "recv_anysource")]


def collective_in(frame: Any) -> str | None:
    """The name of the collective on the default group in which this frame, a thread's innermost, is waiting."""
    name = frame.f_code.co_name
    if frame.f_globals is not vars(c10d) or "async_op" not in frame.f_locals:
        return None
    return name if frame.f_locals.get("group") in (None, c10d.group.WORLD) else None
