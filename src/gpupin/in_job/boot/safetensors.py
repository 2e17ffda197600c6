"""Make safetensors load onto the rank's own GPU."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from gpupin.base.job_info import JobInfo
from gpupin.in_job.hooking.failures import attempt
from gpupin.in_job.hooking.patching import replace


def open_safetensors_on_own_gpu(job: JobInfo) -> None:
    """safetensors reads a bare "cuda" as cuda:0, and not as the current GPU. All its loaders go through `safe_open`."""
    safetensors = sys.modules["safetensors"]
    original = safetensors.safe_open

    # The class is compiled and cannot be subclassed, so this one makes its instances and answers for it.
    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            positional = list(args)

            def name_the_card() -> None:
                if len(positional) > 2:
                    positional[2] = _with_ordinal(positional[2])
                elif "device" in kwargs:
                    kwargs["device"] = _with_ordinal(kwargs["device"])

            attempt("safetensors", name_the_card)
            return original(*positional, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    namespace = {"__module__": "safetensors", "__doc__": original.__doc__}
    replace(safetensors, "safe_open", StandIn("safe_open", (), namespace))


def _with_ordinal(device: Any) -> Any:
    if str(device) != "cuda":
        return device
    cuda = import_module("torch").cuda  # only torch's tensors can be opened on a GPU, so it is needed anyway
    return f"cuda:{cuda.current_device()}" if cuda.is_available() else device
