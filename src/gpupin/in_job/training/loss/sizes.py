"""Whether the script has asked for the size of a share. If it has not, no number in its loss can be `len(x)`.

This matters where the shares are equal. It is watched only in the first steps, because scripts ask for sizes often.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from torch import Tensor
from torch.nn import functional

from gpupin.in_job.training.loss import internals, sites, tags
from gpupin.in_job.training.loss.internals import set_compiler_callback
from gpupin.in_job.training.loss.kinds import Rows
from gpupin.in_job.training.loss.step import thread

_NAMES = ("__len__", "size", "shape", "numel", "nelement")
_originals: dict[str, Any] = {}  # what Tensor itself had under each name, while they are watched
# The functions that have asked in this step. None is one that cannot be seen.
askers: set[CodeType | None] = set()


def asked() -> int:
    """0 if the script has not asked, 2 if the function that is running has, and else 1. It is -1 if nobody watched."""
    if not _originals:
        return -1
    frame: Any = sys._getframe(1)
    while frame and not sites.is_scripts(frame.f_code.co_filename):
        if frame.f_globals is vars(functional):
            return 1  # some of torch's own losses divide a sum by the batch's size
        frame = frame.f_back
    return 2 if frame and frame.f_code in askers else bool(askers)


def watch(on: bool) -> bool:
    was = bool(_originals)
    for name in _NAMES if on and not was else ():
        _originals[name] = vars(Tensor).get(name)
        inherited = getattr(Tensor, name)
        setattr(Tensor, name, property(_noting(inherited.__get__)) if name == "shape" else _noting(inherited))
    while _originals and not on:
        name, original = _originals.popitem()
        delattr(Tensor, name) if original is None else setattr(Tensor, name, original)
    return was


@contextmanager
def unwatched() -> Iterator[None]:
    was = watch(False)
    try:
        yield
    finally:
        watch(was)


def _noting(original: Callable[..., Any]) -> Callable[..., Any]:
    def ask(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        callback = set_compiler_callback(None)
        try:
            if thread.is_followed:
                _note(sys._getframe(1).f_code, tensor, (*args, *kwargs.values()))
            return original(tensor, *args, **kwargs)
        finally:
            set_compiler_callback(callback)

    ask.__name__ = original.__name__  # torch shows this function to a mode in the original's place
    internals.never_compile(ask)
    return ask


def _note(caller: CodeType, tensor: Tensor, dims: tuple[Any, ...]) -> None:
    if caller in askers or not sites.is_scripts(caller.co_filename):
        return
    kind = tags.kind_of(tensor)
    if isinstance(kind, Rows) and kind.layout.dim is not None:
        others = [
            dim for dim in dims if isinstance(dim, int) and dim % max(tensor.ndim, 1) != kind.layout.dim
        ]
        if not others:
            askers.add(caller)
