"""DTensor's operators, which run with the simulator still on.

DTensor implements each operator in Python, and that code uses devices as a script does: it makes tensors on
`cuda`, reads the GPU's generator and launches collectives. Any other operator runs with both modes off.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch._subclasses.fake_tensor import FakeTensor

from gpupin.in_job.simulator import functions
from gpupin.in_job.simulator.base import Arguments, C, Keywords
from gpupin.in_job.simulator.driver import thread
from gpupin.in_job.simulator.tags import unobserved


class _Thread(threading.local):
    # Set between the two visits that an operator pays to `dispatch`. It undoes what the second one turns on.
    handing_over: ExitStack | None = None


_thread = _Thread()


def are_handled(types: Sequence[type]) -> bool:
    return any(kind is FakeTensor or hasattr(kind, "device_mesh") for kind in types)


def dispatch(mode: Any, func: Any, types: Sequence[type], args: Arguments, kwargs: Keywords) -> Any:
    """Hand the operator to the subclass, which torch does when a dispatch mode declines it.

    Whatever is turned on for the subclass must be turned off after it, so the operator is called a second
    time from here, and is declined on that visit.
    """
    if FakeTensor in types:
        # DTensor works out shapes on fake tensors, which are on no GPU.
        with unobserved():
            return func(*args, **kwargs)
    if (undo := _thread.handing_over) is not None:
        _thread.handing_over = None
        undo.enter_context(_function_mode_on())
        return NotImplemented
    outer, thread.handed_over = thread.handed_over, func
    try:
        # Autograd has seen this call. If it saw `detach` again, it would call this mode again, without end.
        below_autograd = C._AutoDispatchBelowADInplaceOrView()
        with _dispatch_mode_on(mode), unobserved(), below_autograd, ExitStack() as _thread.handing_over:
            return func(*args, **kwargs)
    finally:
        _thread.handing_over, thread.handed_over = None, outer


def draw(mode: Any, func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Run the CUDA kernel of the operator that gives each shard its own random numbers. It is written in Python."""
    with _dispatch_mode_on(mode), _function_mode_on():
        return func.py_kernels[C.DispatchKey.CUDA](*args, **kwargs)


@contextmanager
def _dispatch_mode_on(mode: Any) -> Iterator[None]:
    C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        C._pop_torch_dispatch_stack(None)


@contextmanager
def _function_mode_on() -> Iterator[None]:
    with C._EnableTorchFunction(), ExitStack() as stack:
        if not functions.mode_is_on():
            stack.enter_context(functions.MODE)
        yield
