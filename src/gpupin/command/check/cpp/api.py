"""The names in CUDA, its libraries and torch that set or depend on the current device."""

import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache

from gpupin.command.check.cpp.outline import CHEVRONS, GUARD_TYPE


class Kind(Enum):
    GUARD = auto()
    SET_DEVICE = auto()
    LAUNCH = auto()
    STREAM = auto()  # gets a stream or a library handle, which belongs to the current device
    # Gets the stream of an explicit device. That is correct, but it suggests a launch that the checker cannot see.
    OWN_STREAM = auto()
    ALLOCATION = auto()
    BARE_CUDA = auto()
    DEFAULT_STREAM = auto()
    CALL = auto()


_API = {
    Kind.GUARD: rf"{GUARD_TYPE}|(?i:\w*(cuda|device)_guard\w*)",
    Kind.SET_DEVICE: r"(cuda|hip|Maybe)SetDevice|(Maybe)?ExchangeDevice|set_device",
    Kind.LAUNCH: r"(cuda|cu|hip)Launch\w*Kernel\w*|(jitted_|opmath_)?gpu_(reduce_)?kernel\w*|CUDA_tensor_apply\d"
    r"|cublas(?!Get|Set|Create|Destroy|Status|Lt)[A-Z]\w+(?<!_t)|cublasLtMatmul|cudnn(?!Get)\w*(Forward|Backward)\w*"
    r"|cusparse(Sp[MG][A-Z]+|[SDCZ]csr[a-z\d]+)|cufftExec\w+|cusolverDn[SDCZX][a-z]+",
    Kind.STREAM: r"get(Current|Default)(CUDA|HIP)\w*(Stream|Handle)\w*|getCudnnHandle|getStreamFromPool"
    r"|THCState_getCurrent\w+",
    Kind.ALLOCATION: r"cudaMalloc(Async|Pitch)?|raw_alloc|THCudaMalloc",
    Kind.BARE_CUDA: r"k?CUDA",
}
_BARE_CUDA_TEXT = re.compile(r"""\b(?:device|to)\s*\(\s*("cuda")\s*[,)]""")
_CUB = re.compile(
    r"Device(?:Scan|Reduce|Select|Partition|Histogram|RunLengthEncode|Segmented\w+|\w+Sort)\s*::\s*\w+"
)
_LIBRARY_LAUNCH = re.compile(
    r"\b(?:cub\s*::\s*Device\w+\s*::\s*\w+|thrust\s*::\s*(?:cuda\s*::\s*par\w*|device(?:_vector|_ptr|_pointer_cast)?)"
    rf"|cuda\s*::\s*(?:blas|cub)\s*::\s*\w+|cutlass\s*::\s*\w+\s*::\s*device\s*::\s*\w+|{_CUB.pattern})\b"
)


@lru_cache(maxsize=1 << 16)
def kind_of(word: str) -> Kind | None:
    return next((kind for kind, names in _API.items() if len(word) < 99 and re.fullmatch(names, word)), None)


def touches_gpus(code: str, words: Iterable[str]) -> bool:
    """Whether `code`, whose identifiers are `words`, may contain an action other than a plain call."""
    found = CHEVRONS.search(code) or any(map(kind_of, words)) or library_launches(code)
    return bool(found or bare_cuda_texts(code))


def bare_cuda_texts(code: str) -> list[re.Match[str]]:
    return list(_BARE_CUDA_TEXT.finditer(code)) if '"cuda"' in code else []


def library_launches(code: str) -> list[re.Match[str]]:
    likely = any(word in code for word in ("cub", "thrust", "blas", "::device::")) or _CUB.search(code)
    return list(_LIBRARY_LAUNCH.finditer(code)) if likely else []
