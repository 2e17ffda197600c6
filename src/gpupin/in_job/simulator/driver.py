"""The state of the simulated CUDA driver: the visible GPUs, each thread's current device, and the contexts."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gpupin.base import variables
from gpupin.base.mask import read_mask
from gpupin.gpus.devices.model import Gpu
from gpupin.gpus.devices.simulated import MAX_GPUS, simulated_machine
from gpupin.in_job.hooking.callsite import calling_line
from gpupin.in_job.hooking.channel import stop
from gpupin.in_job.simulator import compat

DEVICES = [torch.device("cuda", ordinal) for ordinal in range(MAX_GPUS)]
HOST = torch.device("cpu")

# These stand beside the ordinals in a tag. tags.py explains places and UNKNOWN.
CPU = -1
UNKNOWN = -2


class Process:
    def __init__(self) -> None:
        self.gpus = simulated_machine(os.environ[variables.SIMULATE]).gpus
        self.visible: list[Gpu] | None = None  # Set once, when the driver starts.
        self.mask: str | None = None  # CUDA_VISIBLE_DEVICES when the driver started.
        self.forked = False  # Whether this process was forked after the driver started.
        self.touched: dict[int, str] = {}  # For each ordinal, the source line that opened its context.
        self.error: str | None = None  # The CUDA error that every later use of a GPU raises again.
        self.sync_debug_mode = 0
        self.busy_until: dict[tuple[int, int], float] = {}  # By ordinal and stream. See timeline.py.
        self.watches_syncs = False  # Whether a call that synchronizes could have to report that, or to wait.


class Thread(threading.local):
    device = 0
    # The arguments of the torch call that Python code is making, or None while C++ runs by itself.
    call: tuple[Any, ...] | None = None
    target: int | None = None  # The place that this call asked for its result.
    in_backward = False
    backward: Any = None  # The `forward_streams.Backward` that is running.
    handed_over: Any = None  # The operator that DTensor is running.
    raw = False  # True in a custom operator's body, where tensors must report the CPU.

    def __init__(self) -> None:
        self.streams: dict[int, int] = {}  # Each ordinal's current stream. The default stream is 0.


process = Process()
thread = Thread()


def start() -> int:
    """Read the mask on the first call only, as cuInit does, and return the number of visible devices."""
    if process.visible is None:
        process.mask = os.environ.get(variables.MASK)
        process.visible = list(process.gpus)
        if process.mask is not None:
            reading = read_mask(process.mask, [gpu.uuid for gpu in process.gpus])
            process.visible = [process.gpus[position] for position in reading.positions]
    return len(process.visible)


def gpu_at(ordinal: int) -> Gpu:
    assert process.visible is not None
    return process.visible[ordinal]


def checked(ordinal: int) -> int:
    torch.cuda.init()
    if not 0 <= ordinal < start():
        raise compat.invalid_ordinal()
    return ordinal


def current() -> int:
    # Initialize first, as torch does, because a call that was queued until then may set the device.
    torch.cuda.init()
    return thread.device


def place_of(device: Any) -> int | None:
    """Return the place that a `device=` argument names, or None for other device types, such as meta."""
    if isinstance(device, int):
        if device < 0:
            raise RuntimeError("Device index must not be negative")
        return checked(device)
    if not isinstance(device, torch.device):
        device = torch.device(device)
    if device.type == "cuda":
        return checked(current() if device.index is None else device.index)
    return CPU if device.type == "cpu" else None


def device_name(place: int) -> str:
    return f"cuda:{place}" if place >= 0 else "cpu"


def touch(ordinal: int, doing: str = "") -> None:
    """Open a context on the GPU, as nearly any work there does.

    Under --strict, touching another rank's GPU ends the job, and `doing` is appended to the message.
    """
    if ordinal in process.touched:
        return
    gpu, line = gpu_at(ordinal), calling_line()
    process.touched[ordinal] = line
    if (own := os.environ.get(variables.STRICT)) and gpu.uuid != own:
        stop(
            f"rank {os.environ.get('RANK', 0)} touched cuda:{ordinal} = {gpu}, which is not its own{doing}",
            (f"at {line}",),
            ("use the rank's own device there", "gpupin launch --isolate, which makes that device cuda:0"),
        )


def raise_if_broken() -> None:
    if process.error:
        raise compat.cuda_error(process.error) from None


def use(ordinal: int) -> None:
    """Do what any call that needs a working GPU does first."""
    touch(checked(ordinal))
    raise_if_broken()


def set_device(ordinal: int) -> None:
    touch(checked(ordinal))
    thread.device = ordinal


def exchange_device(ordinal: int, *, open_context: bool = True) -> int:
    if ordinal < 0:
        return -1
    previous = current()
    if ordinal != previous:
        checked(ordinal)
        if open_context:
            touch(ordinal)
        thread.device = ordinal
    return previous


@contextmanager
def making_current(place: int) -> Iterator[None]:
    previous = thread.device
    if place >= 0:
        thread.device = place
    try:
        yield
    finally:
        thread.device = previous


def is_in_bad_fork() -> bool:
    return process.forked


def after_fork() -> None:
    process.forked = process.visible is not None
    process.touched = {}
