"""Load NVIDIA's Python bindings for NVML, which the package nvidia-ml-py installs as `pynvml`.

Inside a job, `pin()` runs in the project's Python. That may have no `pynvml`, an old one from the package of that
name, or a release that misreads the driver. So the copy that was installed with gpupin comes first.
"""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import gpupin
from gpupin.base.requirements import RequirementError

_BESIDE_GPUPIN = os.path.join(os.path.dirname(os.path.dirname(gpupin.__file__)), "pynvml.py")
_PRIVATE_NAME = "gpupin_pynvml"  # the script's own `import pynvml` must not be affected
_OLDEST = "12.535.108"


@contextmanager
def _without_ctypes_util() -> Iterator[None]:
    """pynvml imports `find_library` and never calls it. Its module would add a twentieth to the time of a launch."""

    def find_library(name: str) -> str | None:
        sys.modules.pop("ctypes.util", None)
        return importlib.import_module("ctypes.util").find_library(name)  # type: ignore[no-any-return]

    # In a script that calls pin(), another thread could import the stand-in. So only the command uses it.
    if "ctypes.util" in sys.modules or "gpupin.command.cli.main" not in sys.modules:
        yield
        return
    stand_in = sys.modules["ctypes.util"] = ModuleType("ctypes.util")
    vars(stand_in)["find_library"] = find_library
    try:
        yield
    finally:
        sys.modules.pop("ctypes.util", None)


@_without_ctypes_util()
def load_pynvml() -> Any:
    if os.path.exists(_BESIDE_GPUPIN):
        spec = importlib.util.spec_from_file_location(_PRIVATE_NAME, _BESIDE_GPUPIN)
        assert spec and spec.loader
        pynvml = sys.modules[_PRIVATE_NAME] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(pynvml)
    elif importlib.util.find_spec("pynvml"):
        pynvml = __import__("pynvml")
    else:
        raise _unusable(f"{sys.executable} does not have it")
    # Older releases lack this name. Among them is 12.535.77, which has a wrong layout for a GPU's processes.
    if not hasattr(pynvml, "c_nvmlProcessInfo_v2_t"):
        raise _unusable(f"{pynvml.__file__} is older", f"{sys.executable} -m pip uninstall pynvml, and then")
    return pynvml


def _unusable(reason: str, *first: str) -> RequirementError:
    return RequirementError(
        f"gpupin needs nvidia-ml-py {_OLDEST} or newer to see the GPUs, and {reason}",
        fixes=[" ".join([*first, f"{sys.executable} -m pip install 'nvidia-ml-py>={_OLDEST}'"])],
    )
