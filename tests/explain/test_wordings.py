"""Known messages as libraries complete them, and the advice that each must get."""

import pytest

from gpupin.command.explain.diagnosis import diagnose
from gpupin.command.explain.ordinals import Ordinals

# Each line has a cause, a piece of the finding's summary or fix, and the message.
WORDINGS = """
device-mismatch | x.device | DGLError: Call DGLGraph.to() to copy the graph to the same device.
device-mismatch | meta device | NotImplementedError: Cannot copy out of meta tensor; no data!
invalid-device | device_count | Check failed: CUDA: cudaErrorInvalidDevice
no-gpu-visible | doctor | pynvml.NVMLError_LibraryNotFound: NVML Shared Library Not Found
no-gpu-visible | doctor | FileNotFoundError: [Errno 2] No such file or directory: 'nvidia-smi'
driver-mismatch | nvidia-smi | fatal : Unsupported .version 8.4; current version is '8.2'
driver-mismatch | WSL | RuntimeError: CUDA driver error: device not ready
unsupported-architecture | number format | AssertionError: fp8e4nv data type is not supported on CUDA arch < 89
unsupported-architecture | ARCH_LIST | OSError: Could not find compatible tinycudann extension
unsupported-operation | model.float() | RuntimeError: "norm" not implemented for 'Half'
unsupported-operation | float32 | RuntimeError: "addmm_cuda" not implemented for 'Long'
unsupported-operation | move the model | Could not run 'scan::step' with arguments from the 'CPU' backend.
unsupported-operation | sdpa_kernel | RuntimeError: No available kernel. Aborting execution.
extension-mismatch | CPU only | AttributeError: module 'faiss' has no attribute 'GpuIndexFlatL2'
extension-mismatch | CPU only | DGLError: Please install the cuda version of dgl.
extension-mismatch | import torch | Failed to create CUDAExecutionProvider.
extension-mismatch | own Triton | ImportError: cannot import name 'key' from 'triton.compiler.compiler'
extension-mismatch | doctor | AttributeError: 'NoneType' object has no attribute 'cquantize_blockwise_fp32'
extension-mismatch | FORCE_CUDA | Could not run '_C::scan' with arguments from the 'CUDA' backend.
extension-build | numba -s | NvvmSupportError: libNVVM cannot be found.
extension-build | nvcc | Setting up PyTorch plugin "blur_plugin"... Failed!
extension-build | nvcc | AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'
library-failure | Windows | OSError: Error loading "torch_cuda.dll" or one of its dependencies.
out-of-memory | device_map | ValueError: We need an `offload_dir` to dispatch this model
out-of-memory | smaller batch | cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED
host-out-of-memory | --mem | cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED
library-failure | lack of memory | RuntimeError: GET was unable to find an engine to execute this computation
host-out-of-memory | --mem | Process finished with exit code 137
distributed-unavailable | USE_LIBUV | RuntimeError: use_libuv was requested but PyTorch was built without it
missing-rank-environment | whole URL | RuntimeError: No rendezvous handler for ://
nccl-network | IPv6 | RuntimeError: ss1.ss_family == ss2.ss_family. 10 vs 2
nccl-failure | NCCL_DEBUG | what(): NCCL Error 2: unhandled system error
collective-timeout | went away | RuntimeError: a collective failed: gloo/transport/a.cc Connection closed by peer
world-size-mismatch | merge | AssertionError: Loading a checkpoint for MP=8 but world size is 2
world-size-mismatch | DeepSpeed | AssertionError: train_batch_size is not equal to micro_batch_per_gpu * 4
sharded-parameters | one floating dtype | ValueError: Must flatten tensors with uniform dtype
sharded-parameters | own loader | size mismatch for fc.weight: the shape in current model is torch.Size([0]).
graph-capture | graphs off | CUDA error: operation failed due to a previous error during capture
"""


@pytest.mark.parametrize(
    ("cause", "advice", "message"), [line.split(" | ") for line in WORDINGS.strip().split("\n")]
)
def test_a_wording_gets_its_cause_and_its_advice(cause, advice, message):
    (finding,) = diagnose([message.encode()], Ordinals())
    assert finding.cause == cause and not finding.summary.startswith("a guess")
    assert advice in f"{finding.summary} {finding.fix}"
