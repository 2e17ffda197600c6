"""Run code in other threads, because CUDA's current device and torch's modes both belong to a thread.

A new thread is easy to reach: `watch` wraps the work of each one. A thread that starts before the event for which the
code waits, such as CUDA's start, listens for it with a profile function, which then removes itself. The main thread
would be slowed by that for long, so it gets a pending call instead.
"""

import _thread
import os
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    # It is called in the thread that starts another, and returns a wrapper for the new thread's work.
    WrapperFactory = Callable[[], Callable[[Callable[[], Any]], Any]]

_start_unwatched = _thread.start_new_thread
_factories: "list[WrapperFactory]" = []
_awaited: "set[str]" = set()  # the events that have yet to happen
_actions: "list[tuple[int, Callable[[], None]]]" = []  # each with the thread that has asked for it
_listeners: "dict[int, Callable[[], object]]" = {}  # a weak reference to each thread's profile function
_pending_calls: "list[Any]" = []  # C holds only their addresses


def watch(event: str) -> None:
    """Keep the threads that start from now on within reach, until `in_running_threads` is called for this event."""
    _awaited.add(event)
    if _thread.start_new_thread is not _start_unwatched:
        return
    start, run = threading.Thread.start, threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_thread(self: "Any") -> None:
        self._gpupin_work = _wrapped(lambda: run(self))
        start(self)

    def run_thread(self: "Any") -> None:
        self.__dict__.pop("_gpupin_work", lambda: run(self))()

    def start_raw_thread(function: "Any", args: "Any", kwargs: "Any" = None) -> int:
        return _start_unwatched(_wrapped(lambda: function(*args, **(kwargs or {}))), ())

    start_thread.__doc__ = start.__doc__
    threading.Thread.start, threading.Thread._bootstrap_inner = start_thread, run_thread  # type: ignore
    _thread.start_new_thread = start_raw_thread
    os.register_at_fork(after_in_child=_listeners.clear)


def in_new_threads(factory: "WrapperFactory") -> None:
    _factories.append(factory)


def in_running_threads(event: str, action: "Callable[[], None]") -> int:
    """Have every other thread run the action before its next call. Return how many cannot be reached.

    Those have set a profile function of their own.
    """
    caller = _thread.get_ident()
    missed = sum(ident != caller and listener() is None for ident, listener in list(_listeners.items()))
    _actions.append((caller, action))
    _awaited.discard(event)
    if caller != threading.main_thread().ident:
        import ctypes

        def call(_: object) -> int:
            action()
            return 0

        _pending_calls.append(ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(call))
        ctypes.pythonapi.Py_AddPendingCall(_pending_calls[-1], None)
    return missed


def _wrapped(work: "Callable[[], Any]") -> "Callable[[], None]":
    """Call this in the thread that starts the work."""
    earlier, must_listen = len(_actions), bool(_awaited)
    for wrapper in reversed([factory() for factory in _factories]):
        work = lambda wrapper=wrapper, inner=work: wrapper(inner)  # type: ignore[misc]  # noqa: E731

    def run() -> None:
        if must_listen:
            _listen(earlier)
        try:
            work()
        finally:
            _listeners.pop(_thread.get_ident(), None)

    return run


def _listen(done: int) -> None:
    """Run each action from that one on in this thread, once it is there."""
    from _weakref import ref

    def on_call(*_: object) -> None:
        nonlocal done
        is_last = not _awaited
        while done < len(_actions):
            caller, action = _actions[done]
            done += 1
            if caller != _thread.get_ident():
                action()
        if is_last:
            _listeners.pop(_thread.get_ident(), None)
            sys.setprofile(None)

    _listeners[_thread.get_ident()] = ref(on_call)
    sys.setprofile(on_call)
