"""Logs with no known sign: what is guessed from their ends, and what must not be."""

import pytest

from gpupin.command.explain.diagnosis import diagnose
from gpupin.command.explain.ordinals import Ordinals

# Each line has a cause, and the end of a log. A semicolon stands for a line break.
GUESSED = r"""
unsupported-architecture  RuntimeError: src/voxels.cu 12;cuda execution failed with error 98
unsupported-architecture  THCudaCheck FAIL file=pool.cu line=3 error=209 : unrecognized error code
illegal-memory-access     render failed, Cuda error: 700[launch()]
kernel-launch             Check failed: error == cudaSuccess (9 vs. 0)
kernel-launch             LaunchError: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
no-gpu-visible            DriverError: CUDA_ERROR_NO_DEVICE
device-busy               RuntimeError: CUDA failure 46
graph-capture             RuntimeError: CUDA error 901
out-of-memory             RuntimeError: failed to allocate 3 GB of memory on the GPU
out-of-memory             gpu worker 3 failed, it is out of memory
out-of-memory             Error;rendering stopped: not enough VRAM for this size
collective-timeout        [Rank 3] Some NCCL operations have failed or timed out.;[Rank 3] taking the process down
missing-rank-environment  NotImplementedError: only DDP is supported here
host-out-of-memory        entry.sh: line 9:    31 Killed      "$@"
host-out-of-memory        MemoryError
host-out-of-memory        loading shard 3;Killed
host-out-of-memory        job.sh: line 4: 812 Killed    torchrun train.py
extension-mismatch        RuntimeError: this sampler wasn't built with CUDA
extension-mismatch        RuntimeError: fields was built against torch 2.1, but this is 2.4
extension-mismatch        ImportError: DLL load failed while importing fused_scan: no such module
extension-mismatch        OSError: the CUDA runtime library could not be loaded
extension-mismatch        torch.ops.load_library(path);OSError: [WinError 127] no such procedure
extension-mismatch        File "cupy/cuda/device.pyx", line 1;ImportError: DLL load failed while importing runtime
extension-build           ModuleNotFoundError: No module named 'boxes.gpu_nms'
extension-build           ModuleNotFoundError: No module named 'boxes._ext.pool'
extension-build           ModuleNotFoundError: No module named 'scan_cuda_core'
extension-build           ImportError: the CUDA kernels have not been compiled
extension-build           File "torch/utils/cpp_extension.py", line 9, in load;UnicodeDecodeError: bad byte
extension-build           File "torch/utils/cpp_extension.py", line 9;File "imp.py";ImportError: No module named 'up'
extension-build           build.sh: 3: nvcc: not found
extension-build           pool.cu:12:3: error: no member named 'type'
extension-build           env/torch/include/c10/half.h(7): error: expected a name
extension-build           gcc: pool.cu.o: No such file or directory
extension-build           Command ['gcc', '-lcuda', 'LONG'] returned non-zero exit status 1
library-failure           the solver stopped with CUSPARSE_STATUS_INTERNAL_ERROR
driver-mismatch           RuntimeError: your NVIDIA driver is outdated
unsupported-architecture  RuntimeError: this kernel requires a Hopper GPU
unsupported-architecture  ValueError: this GPU does not support fp8
world-size-mismatch       ValueError: the batch of 10 is not a multiple of the world size
world-size-mismatch       AssertionError: batch_size must be divisible among the GPUs
world-size-mismatch       assert batch % args.world_size == 0;AssertionError
missing-rank-environment  RuntimeError: torch.distributed has not been initialized
missing-rank-environment  ValueError: MASTER_PORT must be set
missing-rank-environment  assert dist.is_initialized();AssertionError
missing-rank-environment  tasks = int(os.getenv("SLURM_NTASKS"));TypeError: int() got None
missing-rank-environment  DDP(net, device_ids=[args.gpu]);AttributeError: 'Namespace' object has no attribute 'gpu'
no-gpu-visible            NotImplementedError: this sampler only runs on a GPU.
no-gpu-visible            AssertionError: CPU training is not allowed
no-gpu-visible            OSError: libnvidia-ml.so.1: cannot open shared object file
no-gpu-visible            assert len(opt.gpu_ids) > 0;AssertionError
no-gpu-visible            torch._C._cuda_init();RuntimeError: it did not start
no-gpu-visible            pynvml.nvmlInit();RuntimeError: NVML did not start
invalid-device            ValueError: 4 GPUs were requested, and 2 are available
invalid-device            assert torch.cuda.device_count() == 8;AssertionError
invalid-device            gpu = args.gpu_ids[local_rank];IndexError: list index out of range
device-mismatch           RuntimeError: points and normals are on different devices
device-mismatch           RuntimeError: the grid has to be a CPU tensor
device-mismatch           ValueError: the sampler only accepts CUDA tensors
device-mismatch           TypeError: got torch.IntTensor for torch.cuda.IntTensor
device-mismatch           RuntimeError: pooling is not implemented for CPU
device-mismatch           assert all(t.is_cuda for t in parts);AssertionError
device-mismatch           File "deform_conv.py", line 9, in forward;raise NotImplementedError;NotImplementedError
ddp-misuse                File "torch/nn/parallel/comm.py", line 9, in gather;RuntimeError: no dimensions
collective-timeout        return TCPStore(host, port);RuntimeError: Connection refused
nccl-network              return TCPStore(host, port);ValueError: host not found
"""
UNRELATED = r"""
AssertionError
assert len(rows) % 2 == 0;AssertionError
assert not dist.is_initialized();AssertionError
raise NotImplementedError;NotImplementedError
AssertionError: embed_dim must be divisible by num_heads
AssertionError: Loading a checkpoint for MP=0 but world size is 1
ValueError: the batch size must be a multiple of 8
ValueError: Number of processes must be at least 1
ValueError: the rank of the matrix does not match
ValueError: output tensor size must be equal to world_size times input tensor size
OSError: both folders have to be on the same device
ImportError: cannot import name 'is_cuda_available' from 'utils'
ImportError: DLL load failed while importing _imaging: no such module
ModuleNotFoundError: No module named 'torch.utils.cpp_extension'
ModuleNotFoundError: No module named 'pycuda_helpers'
AttributeError: 'list' object has no attribute 'is_cuda'
AttributeError: 'Namespace' object has no attribute 'gpu'
NameError: name 'use_cuda' is not defined
x = x.cuda();RuntimeError: shape '[2, 3]' is invalid for input of size 7
RuntimeError: "nll_loss_forward_reduce_cuda_kernel_2d_index" not implemented for 'Float'
RuntimeError: "bitwise_and_cuda" not implemented for 'Float'
RuntimeError: expected scalar type Half but found Float
RuntimeError: Expected object of type torch.cuda.LongTensor but found type torch.cuda.IntTensor
NotImplementedError: Could not run 'quantized::conv2d' with arguments from the 'CPU' backend
ValueError: the Pascal VOC format is not supported
ValueError: Turing patterns require a square grid
sock.connect(address);ConnectionRefusedError: [Errno 111] Connection refused
nvidia-smi: command not found;KeyError: 'label'
Failed to create CUDAExecutionProvider;FileNotFoundError: face.png
failed call to cuInit: CUDA_ERROR_NO_DEVICE;epoch 1 done
Unable to register cuDNN factory;epoch 1 done
UserWarning: a plan failed with CUDNN_STATUS_ARCH;epoch 1 done
nvcc: NVIDIA (R) Cuda compiler driver
Killed 3 enemies
"""


def findings(end):
    log = "step 1\n" + end.replace(";", "\n").replace("LONG", "x" * 400) + "\n"
    return diagnose([log.encode()], Ordinals(), "log")


@pytest.mark.parametrize(("cause", "end"), [line.split(maxsplit=1) for line in GUESSED.strip().split("\n")])
def test_the_end_of_a_log_suggests_a_cause(cause, end):
    (finding,) = findings(end)
    assert finding.cause == cause and finding.summary.startswith("a guess: ")


@pytest.mark.parametrize("end", UNRELATED.strip().split("\n"))
def test_an_unrelated_end_suggests_none(end):
    assert findings(end) == []


def test_a_line_that_the_program_survived_is_no_clue():
    assert findings("CUDA error 700" + ";step" * 5) == []


def test_half_precision_on_the_cpu_yields_to_the_reason_that_there_is_no_gpu():
    log = (
        "UserWarning: Torch not compiled with CUDA enabled;RuntimeError: \"norm\" not implemented for 'Half'"
    )
    assert [finding.cause for finding in findings(log)] == ["cpu-only-build"]
