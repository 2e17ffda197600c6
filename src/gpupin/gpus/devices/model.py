"""A machine's GPUs at one moment, as plain data. Whatever could not be read is None."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from gpupin.base.mask import names_uuids

NO_PERMISSION = "no permission to open it"  # the `Gpu.problem` of a GPU that is closed to this user

# The values of `GpuProcess.service`.
DESKTOP = "part of the desktop"
MPS_SERVER = "an MPS server"

_RESTING_LOAD = 5  # percent


class GpuProcess(NamedTuple):
    pid: int
    memory: int | None
    compute: bool  # False for a client that only draws, such as a desktop
    draws: bool = False  # it has a graphics context
    mps_client: bool = False
    service: str | None = None  # what a compute process is, if it is not a job
    guessed: bool = False  # `service` rests on the process's size, and not on its name

    @property
    def is_job(self) -> bool:
        return self.compute and self.service is None


class Gpu(NamedTuple):
    """A whole GPU, or one MIG instance of it. Sizes are bytes."""

    index: int  # type: ignore[assignment]  # nvidia-smi's number; for a MIG instance, that of its GPU
    uuid: str = ""  # empty only for a GPU that cannot be read, which then has a `problem`
    name: str | None = None
    mig: int | None = None
    total: int | None = None
    used: int | None = None
    free: int | None = None
    load: int | None = None  # percent
    capability: tuple[int, int] | None = None
    processes: tuple[GpuProcess, ...] | None = None
    one_process: bool = False  # the exclusive compute mode
    problem: str | None = None  # why no job can use this GPU
    may_recover: bool = False  # the problem is an error of NVML's that may pass by itself
    display: bool = False  # it drives a screen
    blind_spot: str | None = None  # why `used` does not show whether a job is running
    under_wsl: bool = False
    integrated: bool = False  # it has no memory of its own, as on a Jetson
    alias: str | None = None  # for a MIG instance, its older name in a mask: `MIG-GPU-UUID/GI/CI`

    @property
    def number(self) -> str:
        """The GPU's name for `--on`: `6`, or `0:1` for a MIG instance."""
        return str(self.index) if self.mig is None else f"{self.index}:{self.mig}"

    @property
    def mask_entry(self) -> str:
        """Its UUID, for a mask. That of a Jetson Orin lacks `GPU-`, so CUDA would read it as a number."""
        return self.uuid if names_uuids(self.uuid) else self.number

    @property
    def capacity(self) -> int | None:
        """The most memory that can ever be free. It is less than `total`, because the driver reserves some."""
        return None if self.used is None or self.free is None else self.used + self.free

    @property
    def unlisted(self) -> int | None:
        """The memory in use that no listed process accounts for."""
        if self.used is None:
            return None
        return max(0, self.used - sum(process.memory or 0 for process in self.processes or ()))

    @property
    def at_rest(self) -> bool:
        """Whether the load is known, and no more than a still desktop causes."""
        return self.load is not None and self.load <= _RESTING_LOAD

    def __str__(self) -> str:
        return f"GPU {self.number} ({self.name})" if self.name else f"GPU {self.number}"


class Machine(NamedTuple):
    gpus: tuple[Gpu, ...]
    # Whether CUDA, told to count in bus order, is sure to give every GPU its nvidia-smi number.
    plain_numbers: bool = True
    # How well two GPUs (by index, the lower first) are connected; more is better.
    links: Mapping[tuple[int, int], int] = MappingProxyType({})
    simulated: bool = False

    @property
    def whole_gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.mig is None]


def bus_order(gpus: Iterable[Gpu]) -> tuple[Gpu, ...]:
    return tuple(sorted(gpus, key=lambda gpu: (gpu.index, gpu.mig or 0)))


def numbers(gpus: Iterable[Gpu]) -> str:
    """`2,3`: the value of `--on` that names these GPUs."""
    return ",".join(gpu.number for gpu in gpus)
