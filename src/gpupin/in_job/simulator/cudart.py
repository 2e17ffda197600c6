"""What `torch.cuda.cudart()` returns: the few functions of the CUDA runtime that torch binds."""

from gpupin.in_job.simulator import driver
from gpupin.in_job.simulator.base import refusing
from gpupin.in_job.simulator.memory import pools


class cudaError(int):
    success: "cudaError"


cudaError.success = cudaError(0)
_INVALID_VALUE, _ALREADY_REGISTERED, _NOT_REGISTERED = map(cudaError, (1, 712, 713))
_MEANINGS = {
    0: "no error",
    1: "invalid argument",
    2: "out of memory",
    700: "an illegal memory access was encountered",
    710: "device-side assert triggered",
    712: "part or all of the requested memory range is already mapped",
    713: "pointer does not correspond to a registered memory region",
}
_registered: dict[int, int] = {}  # The size of each range of host memory that was pinned, by its address.


def is_registered(address: int) -> bool:
    return any(start <= address < start + size for start, size in _registered.items())


def memory_info(ordinal: int) -> tuple[int, int]:
    driver.use(ordinal)
    pool = pools[ordinal]
    return pool.available - pool.used, pool.total


def _register(address: int, size: int, flags: int) -> cudaError:
    driver.use(driver.current())
    if not address or not size:
        return _INVALID_VALUE
    if any(start < address + size and address < start + length for start, length in _registered.items()):
        return _ALREADY_REGISTERED
    _registered[address] = size
    return cudaError.success


def _unregister(address: int) -> cudaError:
    return cudaError.success if _registered.pop(address, None) else _NOT_REGISTERED


class Runtime:
    cudaError = cudaError
    cudaMemGetInfo = staticmethod(memory_info)
    cudaHostRegister = staticmethod(_register)
    cudaHostUnregister = staticmethod(_unregister)
    cudaGetErrorString = staticmethod(lambda error: _MEANINGS.get(error, "unrecognized error code"))
    cudaProfilerStart = cudaProfilerStop = staticmethod(lambda: cudaError.success)
    cudaStreamCreate = cudaStreamDestroy = staticmethod(refusing("a stream made by the CUDA runtime"))
