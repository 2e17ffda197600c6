"""Where gpupin stands between a script and autograd: around each outermost backward."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch.distributed as dist

from gpupin.base.errors import GpupinError
from gpupin.in_job.hooking import torch_compat
from gpupin.in_job.hooking.patching import around
from gpupin.in_job.training import torch_internals
from gpupin.in_job.training.gradients.teamwork import Team
from gpupin.in_job.training.loss import following, functions
from gpupin.in_job.training.loss.step import thread
from gpupin.in_job.training.state import in_local_block, training_state

_accumulating = ContextVar("no_sync", default=False)


def no_sync() -> AbstractContextManager[None]:
    """Backward passes in this block only accumulate. The next one outside it averages them all."""
    return _setting(_accumulating)


@contextmanager
def local() -> Iterator[None]:
    """Backward passes, optimizer steps and BatchNorm in this block belong to this rank alone."""
    with _setting(in_local_block), following.switched(False):
        yield


class per_rank:  # it is used like torch.no_grad
    """In this block each rank is meant to use only its own samples, as under DDP.

    Samples may mix, and may be written to buffers. What comes of that is averaged over the ranks, by their rows.
    """

    @torch_internals.uncompiled
    def __enter__(self) -> None:
        self._outer, thread.in_per_rank = thread.in_per_rank, True

    @torch_internals.uncompiled
    def __exit__(self, *_: object) -> None:
        thread.in_per_rank = self._outer


@contextmanager
def _setting(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def is_local() -> bool:
    return training_state().is_local()


def is_accumulating() -> bool:
    return _accumulating.get()


def team() -> Team | None:
    """Return None where nothing is averaged: in a process that works alone, before `parallel()`, and in `local()`."""
    state = training_state()
    return None if state.is_local() else state.team


@following.unfollowed
def flush() -> None:
    """Average the gradients that have accumulated, as the end of a backward would."""
    if (active := team()) and not _accumulating.get():
        active.backward(lambda *_: None, (), (), lambda *_, **__: nullcontext(), accumulate=False)


@cache
def intercept_backward() -> None:
    around(*torch_compat.autograd_entry())(_run_autograd)


@torch_internals.uncompiled
def _run_autograd(original: Any, outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    def run(outputs: Any, gradients: Any) -> Any:
        return original(tuple(outputs), tuple(gradients), *args, **kwargs)

    was_followed = following.switch(False)
    try:
        if kwargs.get("accumulate_grad"):
            return _backward(run, outputs, gradients)
        # This is torch.autograd.grad, which sets no .grad.
        result = run(outputs, gradients)
        if was_followed:
            functions.explain_gradients(outputs, args[2] if len(args) > 2 else kwargs["inputs"], result)
        return result
    finally:
        following.switch(was_followed)


def _backward(run: Any, outputs: Any, gradients: Any) -> Any:
    state, active = training_state(), team()
    state.evaluations.note_backward()
    if state.backward_observer:
        state.backward_observer(outputs)
    if torch_internals.in_backward():  # reentrant checkpointing nests one backward in another
        if state.team:
            state.team.averager.has_nested = True
        return run(outputs, gradients)
    has_totals, state.has_totals = (
        state.has_totals and not state.is_local(),
        state.has_totals and state.is_local(),
    )

    def scaling_inputs(size: int, *, has_sums: bool) -> AbstractContextManager[None]:
        return state.inputs.scaled_back(outputs, size, has_sums=has_sums or has_totals)

    if active is None:
        for share in state.batches.current():
            share.is_trained = True
        state.in_local_backward = state.is_local()
        try:
            with scaling_inputs(dist.get_world_size(), has_sums=True) if has_totals else nullcontext():
                return run(outputs, gradients)
        finally:
            state.in_local_backward = False
    if not state.backward_lock.acquire(blocking=False):
        raise GpupinError("two threads are in backward at once, so the ranks cannot agree on an order")
    try:
        state.seeds.separate_again()
        return active.backward(
            run, outputs, gradients, scaling_inputs, accumulate=_accumulating.get(), has_totals=has_totals
        )
    finally:
        state.backward_lock.release()
