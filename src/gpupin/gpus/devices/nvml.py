"""All of gpupin's calls to NVML. If one GPU or one field cannot be read, the others are still reported."""

import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any, NamedTuple

from gpupin.gpus.devices.absent import no_gpus_error
from gpupin.gpus.devices.bindings import load_pynvml
from gpupin.gpus.devices.model import NO_PERMISSION, Gpu, GpuProcess, Machine
from gpupin.gpus.devices.services import mark_services

pynvml = load_pynvml()

_Handle = Any
_ONE_AT_A_TIME = threading.Lock()  # so that no thread starts or shuts down NVML during another's look

_PROBLEMS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost: it has fallen off the bus",
    pynvml.NVML_ERROR_NO_PERMISSION: NO_PERMISSION,
    pynvml.NVML_ERROR_RESET_REQUIRED: "needs a reset",
}
_SPLIT = "split into MIG instances"
_FATAL = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NO_DRIVER = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed (libnvidia-ml.so.1 was not found)",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVIDIA driver's library and kernel module differ in version (a reboot usually mends that)"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "this user has no permission to use the NVIDIA driver",
}
_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "absent",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "unloaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "mismatch",
    pynvml.NVML_ERROR_NO_PERMISSION: "permission",
}
# The names of GPUs whose memory is a NUMA node that Linux manages, such as the GH200 and the GB200.
_COHERENT_MEMORY = re.compile(r"\bG[HB]\d00\b")
# One NVLink outweighs any difference between PCIe paths, which NVML grades from 0 to 50.
_NVLINK_WORTH = 100


def read_machine(*, links: bool = False) -> Machine:
    """Look at the GPUs now. `links` also reads how they are connected, which takes many more calls."""
    with _started():
        return _read_machine(links)


def read_only(indices: Iterable[int]) -> list[Gpu]:
    """Look at just these GPUs. Without persistence mode, opening an idle GPU starts it, which takes over a second.

    They are opened by their numbers, since NVML may open every GPU in its search for a UUID.
    """
    with _started():
        return [gpu for index in indices for gpu in _open(index)[1]]


@contextmanager
def _started() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise no_gpus_error(_NO_DRIVER.get(error.value, f"the NVIDIA driver failed: {error}")) from None
        try:
            yield
        finally:
            pynvml.nvmlShutdown()


class Driver(NamedTuple):
    version: str | None = None
    cuda: tuple[int, int] | None = None  # the newest CUDA version that the driver supports
    failure: str | None = None

    def __str__(self) -> str:
        if self.failure:
            return f"not usable ({self.failure})"
        return f"{self.version}, for CUDA {self.cuda[0]}.{self.cuda[1]}" if self.cuda else str(self.version)


def read_driver() -> Driver:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Driver(failure=_FAILURES.get(error.value, "error"))
    try:
        cuda = _quiet(pynvml.nvmlSystemGetCudaDriverVersion)
        version = _quiet(pynvml.nvmlSystemGetDriverVersion)
        return Driver(version, (cuda // 1000, cuda % 1000 // 10) if cuda else None)
    finally:
        pynvml.nvmlShutdown()


def _read_machine(links: bool) -> Machine:
    try:
        total = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise no_gpus_error(f"the NVIDIA driver cannot count its GPUs: {error}") from None
    if total == 0:
        raise no_gpus_error("the NVIDIA driver is loaded, but shows no GPUs")

    gpus: list[Gpu] = []
    handles: dict[int, _Handle] = {}
    for index in range(total):
        handle, found = _open(index)
        gpus += found
        if handle is not None:
            handles[index] = handle

    addresses = {index: _address(_quiet(pynvml.nvmlDeviceGetPciInfo, h)) for index, h in handles.items()}
    known = [address for address in addresses.values() if address]
    # CUDA skips GPUs that it cannot open, and counts MIG instances and MPS clients in its own way.
    plain = len(handles) == len(gpus) and known == sorted(known) and not _under_mps()
    plain = plain and not any(gpu.problem == _SPLIT for gpu in gpus)
    return Machine(tuple(gpus), plain, _read_links(handles, addresses) if links else {})


def _open(index: int) -> tuple[_Handle | None, list[Gpu]]:
    """The GPU's handle, if it can be read; and the GPU with its MIG instances."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return handle, _with_instances(handle, _read_gpu(handle, index))
    except pynvml.NVMLError as error:
        return None, [_unusable(index, error)]


def _unusable(index: int, error: Any) -> Gpu:
    if error.value in _PROBLEMS:
        return Gpu(index, problem=_PROBLEMS[error.value])
    return Gpu(index, problem=f"cannot be read: {error}", may_recover=True)


def _quiet(call: Callable[..., Any], *args: Any) -> Any:
    try:
        return call(*args)
    except pynvml.NVMLError:
        return None


def _field(call: Callable[..., Any], *args: Any) -> Any:
    """Read one field of a GPU, or return None. Raise only if the error means that the whole GPU is gone."""
    try:
        return call(*args)
    except pynvml.NVMLError as error:
        if error.value in _FATAL:
            raise
    except UnicodeDecodeError:  # some drivers under WSL give a name that is not text
        pass
    return None


def _read_gpu(handle: _Handle, index: int) -> Gpu:
    # The older call counts the driver's own reservation as used.
    memory = _field(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _field(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _field(pynvml.nvmlDeviceGetUtilizationRates, handle)
    mode = _field(pynvml.nvmlDeviceGetComputeMode, handle)
    gpu = Gpu(
        index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=_field(pynvml.nvmlDeviceGetName, handle),
        load=None if rates is None else rates.gpu,
        capability=_field(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        processes=_read_processes(handle),
        one_process=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        problem="its compute mode is prohibited" if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED else None,
        display=bool(_field(pynvml.nvmlDeviceGetDisplayActive, handle)),
    )
    if memory is not None and memory.total:
        gpu = gpu._replace(total=memory.total, used=memory.used, free=memory.free)
    # Only Windows has driver models, and /dev/dxg is how WSL reaches its GPUs.
    under_wsl = os.path.exists("/dev/dxg") or bool(_field(pynvml.nvmlDeviceGetDriverModel, handle))
    gpu = gpu._replace(under_wsl=under_wsl, integrated=gpu.total is None and _is_integrated(handle))
    return mark_services(gpu._replace(blind_spot=_blind_spot(gpu)))


def _blind_spot(gpu: Gpu) -> str | None:
    if gpu.under_wsl:
        return "under WSL the driver does not tell Windows' memory from a job's"
    if gpu.integrated:
        return "the driver gives no figures for a GPU that uses the system's memory"
    if _COHERENT_MEMORY.search(gpu.name or ""):
        return "the driver counts Linux's page cache as used memory"
    return None


def _is_integrated(handle: _Handle) -> bool:
    """Whether the GPU has no memory of its own, as on a Jetson or a GB10. A failed call does not show that."""
    try:
        return bool(pynvml.nvmlDeviceGetMemoryInfo(handle).total == 0)
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_NOT_SUPPORTED)


def _read_processes(handle: _Handle) -> tuple[GpuProcess, ...] | None:
    compute = _field(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if compute is None:
        return None
    clients = _field(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    graphics = _field(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    drawing = {p.pid: GpuProcess(p.pid, p.usedGpuMemory, compute=False, draws=True) for p in graphics}
    found = drawing | {p.pid: GpuProcess(p.pid, p.usedGpuMemory, True, p.pid in drawing) for p in compute}
    found |= {p.pid: GpuProcess(p.pid, p.usedGpuMemory, True, mps_client=True) for p in clients}
    return tuple(found.values())


def _with_instances(handle: _Handle, gpu: Gpu) -> list[Gpu]:
    mode = _field(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [gpu]
    found = [gpu._replace(problem=_SPLIT, processes=())]
    for slot in range(_field(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        try:
            part = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            ids = (
                _field(pynvml.nvmlDeviceGetGpuInstanceId, part),
                _field(pynvml.nvmlDeviceGetComputeInstanceId, part),
            )
            alias = f"MIG-{gpu.uuid}/{ids[0]}/{ids[1]}"
            found.append(
                _read_gpu(part, gpu.index)._replace(mig=slot, capability=gpu.capability, alias=alias)
            )
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:  # NOT_FOUND only means an empty slot
                found.append(_unusable(gpu.index, error)._replace(mig=slot))
    return found


def _under_mps() -> bool:
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    return os.path.exists(os.path.join(pipes, "control"))


def _address(pci: Any) -> tuple[int, int, int] | None:
    return None if pci is None else (pci.domain, pci.bus, pci.device)


def _read_links(
    handles: dict[int, _Handle], addresses: dict[int, tuple[int, int, int] | None]
) -> dict[tuple[int, int], int]:
    """Score each pair of GPUs. An NVSwitch joins all GPUs equally, so links that end at one are left out."""
    peers = {index: Counter(_nvlink_peers(handle)) for index, handle in handles.items()}
    links = {}
    for a, b in combinations(handles, 2):
        distance = _quiet(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b])
        nearness = 0 if distance is None else pynvml.NVML_TOPOLOGY_SYSTEM - distance
        links[a, b] = nearness + _NVLINK_WORTH * peers[a][addresses[b]]
    return links


def _nvlink_peers(handle: _Handle) -> list[tuple[int, int, int] | None]:
    ends = [
        _quiet(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
        if _quiet(pynvml.nvmlDeviceGetNvLinkState, handle, link)
    ]
    return [_address(end) for end in ends if end is not None]
