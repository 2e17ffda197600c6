"""What suggests a cause if no sign shows one. The first row that fits is used. `model` explains a row."""

from gpupin.command.explain.causes.model import Guess

# The numbers of cudaError_t, before CUDA 10.1 and since, and the names that the runtime and the driver give them.
_CUDA_ERRORS = (
    ("out-of-memory", "2", "MemoryAllocation OutOfMemory Out_Of_Memory"),
    ("driver-mismatch", "35 222 803 804", "InsufficientDriver UnsupportedPtx* SystemDriverMismatch"),
    ("no-gpu-visible", "38 100", "NoDevice No_Device"),
    ("invalid-device", "101", "InvalidDevice Invalid_Device"),
    ("unsupported-architecture", "48 98 209", "InvalidDeviceFunction NoKernelImage* InvalidPtx"),
    ("illegal-memory-access", "77 700 716 719", "Misaligned* LaunchFailure Illegal*"),
    ("device-assert", "59 710", "Assert"),
    ("kernel-launch", "9 701 702", "InvalidConfiguration Launch*Resources Launch*Timeout"),
    ("device-busy", "46", "DevicesUnavailable"),
    ("graph-capture", "900 901", "Stream*Capture*"),
)
_NUMBERED = (
    *("cuda*error {}", "cuda*error: {}", "cuda*error={}", "cuda*error ({})", "cuda*error code {}"),
    *("cuda*failure {}", "cuda*failure: {}", "cuda * failed with error {}", "cuda runtime error ({})"),
    *("THCudaCheck FAIL ... error={}", "cudaSuccess ({} vs."),
)
_NAMED = "cudaError{}", "cuda_error_{}", "hipError{}"

_GPU = "cuda|gpu|gpus"
_COUNT = (
    "world size|*world_size*|*n_gpu*|*ngpu*|*num_gpus*|*device_count*|*num_replicas*|len(*gpu*)|len(*device*)"
)
_RANKS = f"{_COUNT}|number of gpus|number of devices|number of processes|num_processes|parallel size|*parallel_size"
_BUILDER = "cpp_extension.py|triton/*/build.py|cupy/cuda/compiler.py"
# These quote a name from the code, or list an option's choices, so their words say nothing about the failure.
_NO_CLUE = (
    "^KeyError|^AttributeError|^NameError|^SyntaxError|^UnboundLocalError|^FileNotFoundError|keyword argument"
    "|positional argument|one of|cuda, cpu|cpu, cuda|cuda or cpu|cpu or cuda|cpu or gpu|gpu or cpu|'cuda', '*|'cpu', '*"
    "|'cuda' or '*|'cpu' or '*"
)


def _any(forms: tuple[str, ...], values: str) -> str:
    return "|".join(form.format(value) for form in forms for value in values.split())


def _by_words(cause: str, *words: str, unless: str = "") -> Guess:
    return Guess(cause, words, unless=f"{_NO_CLUE}|{unless}" if unless else _NO_CLUE)


def _by_last_line(cause: str, *words: str) -> Guess:
    """A program goes on after the lines that `unless` names."""
    return Guess(cause, words, unless="cuInit|retry*|falling back|fall back", is_last_line=True)


_CODES = [
    (cause, f"{_any(_NUMBERED, numbers)}|{_any(_NAMED, names)}") for cause, numbers, names in _CUDA_ERRORS
]
_NEEDS_A_GPU = _any(
    (
        "{}.",
        "{},",
        "{}!",
        "{}$",
        "{} device*",
        "{} available",
        "{} are available",
        "{} is available",
        "{} found",
        "{} detected",
        "{} to run",
    ),
    "cuda gpu gpus",
).split("|")
_NEEDS = (
    "no",
    "requires",
    "requires a",
    "require a",
    "needs a",
    "need a",
    "only supports",
    "only runs on a",
    "least one",
)

# fmt: off
GUESSES = (
    *(Guess(cause, (words,)) for cause, words in _CODES),
    *(_by_last_line(cause, words) for cause, words in _CODES),
    _by_words("out-of-memory", f"{_GPU}|vram", "out of * memory|oom|not enough ... memory|insufficient ... memory"),
    _by_words("out-of-memory", f"{_GPU}|vram", "to allocate ... memory|not enough * vram|insufficient * vram"),
    _by_words("host-out-of-memory", "^MemoryError", unless="*cuda*|*gpu*"),
    _by_words("extension-mismatch", "undefined symbol", "*torch*|*cuda*", unless="iJIT*|: Py*|: _Py*|_ZSt*|_ZNSt*"),
    _by_words("no-gpu-visible", "libcuda.so*: cannot open|libnvidia-ml.so*: cannot open"),
    _by_words("extension-mismatch", "libcu*: cannot open|libnv*: cannot open", unless="libcurl*|libcups*"),
    _by_words(
        "extension-mismatch", "not * compiled|not * built|*n't compiled|*n't built", "with cuda|with gpu|for cuda"
    ),
    _by_words("extension-mismatch", "compiled without cuda|built without cuda|compiled without gpu"),
    _by_words("extension-mismatch", "compiled|built", "cuda|torch|pytorch", "but|different|another|*match*"),
    _by_words("extension-mismatch", "cuda librar*|cuda runtime librar*|cudart", "not * found|not * loaded|load|find"),
    _by_words("extension-mismatch", "DLL load failed while importing", "*cuda*|_C|fused*|flash*|*kernels|*_ops"),
    _by_words(
        "driver-mismatch", "nvidia driver|cuda driver|gpu driver", "too old|outdated|insufficient|update|mismatch"
    ),
    _by_words("legacy-local-rank", "*local-rank*|--local_rank*", "unrecogni*|unknown|not found|unexpected|invalid"),
    # Modules are compiled from CUDA sources if their names follow these habits.
    _by_words(
        "extension-build",
        "No module named|cannot import name",
        "*rasteriz*|*simple_knn*|*chamfer*|*pointnet2*|*pointops*|*DeformableAttention*|tinycudann|*._C|*._ext*|'_ext'"
        "|*pu_nms*|DCN*|*gridencoder|*raymarching|*_cuda'|*_cuda.*|*_cuda_ext*|*_cuda_core*|fused_*|*_plugin'",
        unless="'torch._*",
    ),
    _by_words(
        "extension-build",
        "cuda extension*|cuda kernel*|cuda op*|c++ extension*|custom op*|custom kernel*|--cuda_ext",
        "not * installed|not * compiled|not * built|not found"
        "|please compile|please build|please install|failed to build",
    ),
    _by_words("extension-build", "nvcc|CUDA_HOME|CUDA toolkit", ": ... no|: ... not|fail*|requir*|status"),
    _by_words("library-failure", "cublas*|cudnn*|cusolver*|cusparse*|cufft*|curand*|miopen*", ": ... *error*|*fail*"),
    _by_words("nccl-failure", "nccl", ": ... *error*|*fail*"),
    _by_words(
        "unsupported-architecture", "compute capabilit*|sm_*|sm7*|sm8*|sm9*", "*support*|requir*|at least|too old"
    ),
    _by_words("unsupported-architecture", "ampere|hopper|turing|volta|blackwell", f"{_GPU}|newer", "*support*|requir*"),
    _by_words("unsupported-architecture", "gpu does not support", "bf*|fp*|float*|half|tf32|flash*"),
    _by_words(
        "world-size-mismatch", _RANKS, "divisible|divide|multiple of|not equal|not match|!=", unless="tensor size"
    ),
    _by_words("world-size-mismatch", "batch size|*batch_size", "divisible|multiple of", "gpu|gpus"),
    _by_words(
        "missing-rank-environment", "process group|torch.distributed|distributed mode", "not * initiali*|be initiali*"
    ),
    _by_words("missing-rank-environment", "LOCAL_RANK|WORLD_SIZE|MASTER_*", "not set|not found|missing|must be set"),
    _by_words("missing-rank-environment", "only DDP is supported|only DistributedDataParallel is supported"),
    _by_words("no-gpu-visible", _any(("{} * not available", "{} * not found", "{} * unavailable"), "cuda gpu gpus")),
    _by_words("no-gpu-visible", "cuda is required|gpu is required|gpu is needed|cpu * is not allowed"),
    _by_words("no-gpu-visible", "|".join(f"{needs} {gpu}" for needs in _NEEDS for gpu in _NEEDS_A_GPU)),
    _by_words(
        "invalid-device", "gpus|cuda devices", "request*|requir*|specif*|at least", "only|available|found|visible"
    ),
    _by_words("invalid-device", "gpu id|gpu_id|gpu index|cuda device index", "invalid|out of range|not exist|exceed*"),
    _by_words(
        "device-mismatch", _GPU, "cpu", "expected|should be|must be|device", unless="backend.|unknown|invalid|*support*"
    ),
    _by_words("device-mismatch", "cuda:0", "cuda:1|cuda:2|cuda:3", "expected|should|must|device*"),
    _by_words(
        "device-mismatch", "cpu * not supported|cpu * not implemented|not implement* on * cpu|not implemented for cpu"
    ),
    _by_words(
        "device-mismatch",
        "must|should|has to|have to|need*",
        "be * cuda tensor*|be * cpu tensor*|be on * cuda|be on * gpu",
    ),
    _by_words("device-mismatch", "same device|different devices|different gpus|device mismatch", unless="^OSError"),
    _by_words("device-mismatch", "is_cuda|only * cuda tensor*|only * gpu tensor*"),
    _by_words("device-mismatch", "torch.cuda.*Tensor", "torch.Float*|torch.Long*|torch.Int*|torch.Half*|torch.Double*"),
    Guess("world-size-mismatch", ("^AssertionError",), _any(("assert ... % {}", "assert ... {} =="), "*world_size*")),
    Guess("no-gpu-visible", ("^AssertionError",), "assert *cuda.is_available()|assert ... *gpu*) > 0|assert *gpu* > 0"),
    Guess("invalid-device", ("^AssertionError",), "assert ... *cuda.device_count()"),
    Guess("missing-rank-environment", ("^AssertionError",), "assert dist*_initialized|assert torch.dist*_initialized"),
    Guess(
        "device-mismatch",
        ("^AssertionError",),
        "assert ... *.is_cuda|assert ... *.device ==|assert ... *.device.type ==",
    ),
    Guess("device-mismatch", ("^NotImplementedError$",), "deform_conv*.py|dcn_v2.py|roi_align*.py|roi_pool*.py"),
    Guess("no-gpu-visible", (), "torch._C._cuda_init()", unless="^KeyboardInterrupt"),
    Guess("invalid-device", ("^RuntimeError",), "torch._C._cuda_setDevice("),
    Guess("invalid-device", ("^IndexError",), "*gpu*[*rank]|*device*[*rank]"),
    Guess(
        "missing-rank-environment", ("^TypeError|^ValueError",), _any(("int(os.* ... {}",), "*RANK WORLD_SIZE SLURM_*")
    ),
    Guess("missing-rank-environment", ("has no attribute 'gpu'|has no attribute 'rank'",), "device_ids=[|*set_device("),
    Guess("ddp-misuse", (), _any(("*/parallel/{}.py",), "scatter_gather replicate comm")),
    Guess("extension-build", (), _BUILDER),
    Guess("extension-mismatch", ("^ImportError: DLL load failed",), "cupy/cuda/*"),
    Guess("collective-timeout", ("refused|timed out|timeout",), "TCPStore("),
    Guess(
        "nccl-network",
        ("unreachable|No route|not known|host not found|name resolution",),
        "TCPStore(|ProcessGroupGloo(",
    ),
    Guess("extension-build", ("^ImportError|^ModuleNotFoundError|^FileNotFoundError",), callers=_BUILDER),
    Guess("extension-mismatch", ("^OSError|^ImportError|^FileNotFoundError",), callers="*load_library|ext_loader.py"),
    Guess("no-gpu-visible", ("NVML*|nvidia-smi|libnvidia-ml*",), callers="*nvmlInit*|_LoadNvmlLibrary|subprocess.py"),
    _by_last_line("host-out-of-memory", "^Killed$|] Killed|: line *: * Killed|^Killed python*|^Killed torchrun"),
    _by_last_line("extension-build", "nvcc fatal|nvcc error|nvcc: not found|nvcc* failed|*.cu.o: No such file"),
    _by_last_line("extension-build", "*.cu(*): error|*.cu:*:*: error|*.cuh(*): error|*.cu.o] Error"),
    _by_last_line("extension-build", "'-lcuda'", "returned non-zero"),
    _by_last_line("extension-build", "torch/include/ ... : error|torch/include/ ... : fatal error"),
    _by_last_line("out-of-memory", _GPU, "error|fail*", "out of memory"),
    _by_last_line("out-of-memory", "not enough|insufficient", "vram|gpu memory|cuda memory|video memory"),
    _by_last_line("collective-timeout", "Some NCCL operations have failed or timed out"),
    Guess("library-failure", ("cu*_STATUS_*",), unless="*_STATUS_SUCCESS", is_last_line=True),
)
# fmt: on
