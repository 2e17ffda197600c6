"""Replacements for the C functions beneath torch.cuda and torch.accelerator.

torch's Python layer is kept, so its lazy initialization, its error after a fork and its cached device count
behave as they do with real GPUs.
"""

import logging
import os
import uuid
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorConverter

from gpupin.base import variables
from gpupin.base.text import say
from gpupin.in_job.hooking.patching import around, replace
from gpupin.in_job.simulator import compat, cudart, driver, timeline
from gpupin.in_job.simulator.base import C, cannot_simulate, refusing
from gpupin.in_job.simulator.driver import DEVICES
from gpupin.in_job.simulator.generators import Generator
from gpupin.in_job.simulator.memory import observers, pools
from gpupin.in_job.simulator.tags import place

_NO_OPS = ("emptyCache", "ipc_collect", "clearCublasWorkspaces")
_CUDA_RELEASE, _CUDNN_RELEASE = "12.8", 91002
_NVTX = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
_NOT_SIMULATED = {
    "getCurrentRawStream": "launching a Triton kernel",
    "getCurrentBlasHandle": "a cuBLAS handle",
    "getCurrentSolverHandle": "a cuSOLVER handle",
    "memorySnapshot": "an allocator snapshot",
    "record_memory_history": "the allocator's history",
    "record_memory_history_legacy": "the allocator's history",
    "cudaCachingAllocator_raw_alloc": "raw GPU memory",
    "customAllocator": "a custom allocator",
    "changeCurrentAllocator": "a custom allocator",
    "cudaCachingAllocator_enable": "turning the caching allocator off",
    "hostMemoryStats": "the statistics of pinned memory",
    "jiterator_compile_and_launch_kernel": "a jiterator kernel",
    "tunableop_enable": "TunableOp",
}


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _init() -> None:
    if not driver.start():
        raise RuntimeError("No CUDA GPUs are available")
    if os.environ.get(variables.MASK) != driver.process.mask:
        change = f"{variables.MASK} was changed after CUDA had read it"
        say(f"{change}, so the change is ignored, as on a real GPU")
    torch.cuda.default_generators = tuple(Generator(device) for device in DEVICES[: driver.start()])
    for generator in torch.cuda.default_generators:
        generator.seed()


def _properties(ordinal: int) -> SimpleNamespace:
    # torch fails this way when GPUs were added to the mask after CUDA had read it.
    if ordinal >= driver.start():
        raise RuntimeError(
            f'device >= 0 && device < num_gpus INTERNAL ASSERT FAILED at "CUDAContext.cpp", please report a bug '
            f"to PyTorch. device={ordinal}, num_gpus={driver.start()}"
        )
    gpu = driver.gpu_at(ordinal)
    major, minor = gpu.capability or (0, 0)
    return SimpleNamespace(
        name=gpu.name,
        uuid=uuid.UUID(gpu.uuid.removeprefix("GPU-")),
        total_memory=gpu.total,
        major=major,
        minor=minor,
        multi_processor_count=108,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_multiprocessor=167936,
        warp_size=32,
        L2_cache_size=40 << 20,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=gpu.name,
        pci_domain_id=0,
        pci_bus_id=gpu.index + 1,
        pci_device_id=0,
    )


def _set_memory_fraction(fraction: float, ordinal: int) -> None:
    pool = pools[ordinal]
    pool.limit = min(pool.available, int(fraction * pool.total))


def _look_like_a_cuda_build() -> None:
    if torch.version.cuda is None:
        torch.version.cuda = _CUDA_RELEASE
        C._has_cuda = True
        C._cuda_getCompiledVersion = lambda: 12080
        # `torch._dynamo.reset()` imports these from a CUDA build.
        C._cuda_CUDAAllocator_AllocatorState, C._set_cached_tensors_enabled = object, _nothing
        # This logger warns that a CUDA build lacks Triton, when any optimizer imports it.
        logging.getLogger("torch.utils.flop_counter").addFilter(
            lambda record: "triton not found" not in str(record.msg)
        )
    # The CPU's kernels stand in for cuDNN's, which want no weights packed into one buffer.
    cudnn = torch.backends.cudnn
    replace(cudnn, "is_available", lambda: True)
    replace(cudnn, "version", lambda: _CUDNN_RELEASE)
    replace(
        cudnn, "is_acceptable", lambda t: cudnn.enabled and t.is_cuda and t.dtype in cudnn.CUDNN_TENSOR_DTYPES
    )
    replace(torch, "_use_cudnn_rnn_flatten_weight", lambda: False)


@cache
def _turn_compiler_off() -> None:
    say("torch.compile runs eagerly in simulation")
    compat.force_eager()


@cache
def _say_what_is_profiled() -> None:
    say("the profiler records only the CPU in simulation, and no CUDA activity")


def install() -> None:
    lazily = partial(driver.exchange_device, open_context=False)
    cuda = {
        "init": _init,
        "getDeviceCount": driver.start,
        "isInBadFork": driver.is_in_bad_fork,
        "isHistoryEnabled": lambda: False,
        "tunableop_is_enabled": lambda: False,
        "getDevice": driver.current,
        "setDevice": driver.set_device,
        "exchangeDevice": driver.exchange_device,
        "maybeExchangeDevice": lazily,
        "synchronize": lambda: timeline.synchronize(driver.current()),
        "sleep": timeline.sleep,
        "hasPrimaryContext": lambda ordinal: ordinal in driver.process.touched,
        "canDeviceAccessPeer": lambda one, other: one != other,
        "isCurrentStreamCapturing": lambda: False,
        "getArchFlags": lambda: "sm_80",
        "getAllocatorBackend": lambda: "native",
        "memoryStats": lambda ordinal: pools[ordinal].stats(),
        "resetPeakMemoryStats": lambda ordinal: pools[ordinal].reset_peak(),
        "resetAccumulatedMemoryStats": lambda ordinal: pools[ordinal].reset_totals(),
        "attach_out_of_memory_observer": observers.append,
        "setMemoryFraction": _set_memory_fraction,
        "getMemoryFraction": lambda ordinal: pools[ordinal].limit / pools[ordinal].total,
        **dict.fromkeys(_NO_OPS, _nothing),
        **{name: refusing(what) for name, what in _NOT_SIMULATED.items()},
    }
    for name, function in cuda.items():
        # torch's CPU build lacks these names, so `replace` would not find them.
        setattr(C, f"_cuda_{name}", function)

    accelerator = {
        "getAccelerator": lambda: torch.device("cuda"),
        "getDeviceIndex": driver.current,
        "setDeviceIndex": lambda ordinal: driver.set_device(ordinal) if ordinal >= 0 else None,
        "exchangeDevice": driver.exchange_device,
        "maybeExchangeDevice": lazily,
        "synchronizeDevice": timeline.synchronize,
        "isAllocatorInitialized": torch.cuda.is_initialized,
        "getDeviceStats": cuda["memoryStats"],
        "resetPeakStats": cuda["resetPeakMemoryStats"],
        "getMemoryInfo": cudart.memory_info,
        "resetAccumulatedStats": cuda["resetAccumulatedMemoryStats"],
        **dict.fromkeys(("emptyCache", "emptyHostCache"), _nothing),
    }
    for name, function in accelerator.items():
        compat.replace_accelerator_call(name, function)
    compat.count_accelerators_with(driver.start)
    replace(C, "_get_accelerator", lambda *_: torch.device("cuda"))

    # Patching torch._C misses these, because torch.cuda binds them at import or when CUDA starts.
    replace(torch.cuda, "_exchange_device", driver.exchange_device)
    replace(torch.cuda, "_maybe_exchange_device", lazily)
    replace(torch.cuda, "_is_in_bad_fork", driver.is_in_bad_fork)
    replace(torch.cuda, "_cudart", cudart.Runtime)
    replace(torch.cuda, "_raw_device_count_nvml", lambda: len(driver.process.gpus))
    replace(torch.cuda, "_raw_device_uuid_nvml", lambda: [gpu.uuid for gpu in driver.process.gpus])
    replace(torch.cuda, "_get_pynvml_handler", refusing("reading a GPU's sensors"))
    replace(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", cuda["isCurrentStreamCapturing"])
    replace(torch.cuda.CUDAGraph, "__new__", staticmethod(refusing("a CUDA graph")))
    replace(torch.cuda.nvtx, "_nvtx", SimpleNamespace(**dict.fromkeys(_NVTX, lambda *_: 0)))
    torch.cuda._get_device_properties = _properties  # type: ignore[attr-defined]
    _look_like_a_cuda_build()

    @around(torch, "compile")
    def compile_eagerly(original: Any, *args: Any, **kwargs: Any) -> Any:
        _turn_compiler_off()
        return original(*args, **kwargs)

    @around(FakeTensorConverter, "from_real_tensor")
    def make_fake(original: Any, converter: Any, mode: Any, t: Tensor, *args: Any, **kwargs: Any) -> Any:
        # C++ would take the fake tensor for a real CUDA tensor, and abort.
        if place(t) >= 0:
            raise cannot_simulate("torch.export, or other tracing with fake tensors, on a GPU")
        return original(converter, mode, t, *args, **kwargs)

    @around(torch.autograd.profiler.profile, "__init__")
    def profile_the_cpu(original: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.pop("use_cuda", False) or kwargs.get("use_device") == "cuda":
            # With CUDA profiling left on, C++ would print a warning for every operator.
            _say_what_is_profiled()
            kwargs |= {"use_device": None, "use_cpu": True}
        original(*args, **kwargs)
