"""The ways in which gpupin changes torch. Each raises if the name has moved, so a patch never misses silently."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from gpupin.in_job.hooking.failures import attempt

_exit_callbacks: list[Callable[[], None]] = []


def replace(owner: Any, name: str, value: Any) -> None:
    getattr(owner, name)
    setattr(owner, name, value)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function with the decorated one, which gets the original as its first argument."""

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original, updated=() if isinstance(original, type) else ("__dict__",))
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)

    return install


def before(owner: Any, name: str, *, hook: str) -> Callable[[Callable[[dict[str, Any]], None]], None]:
    """Show each call's arguments, by name, to the decorated function, which may change them.

    This is for hooks, which must not break a call in any torch. If the decorated function fails, as it would after
    torch had renamed a parameter, the user is warned and the call goes ahead.
    """

    def install(look: Callable[[dict[str, Any]], None]) -> None:
        signature = inspect.signature(getattr(owner, name))

        @around(owner, name)
        def call(*original_and_args: Any, **kwargs: Any) -> Any:
            original, *args = original_and_args
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError:
                bound = None
            if bound is None:
                return original(*args, **kwargs)  # the call is wrong, and torch says how
            bound.apply_defaults()
            attempt(hook, lambda: look(bound.arguments))
            return original(*bound.args, **bound.kwargs)

    return install


def at_exit(callback: Callable[[], None]) -> None:
    """Like atexit, but also for multiprocessing's workers, which skip atexit and drop inherited finalizers."""
    import multiprocessing.util

    _exit_callbacks.append(callback)  # multiprocessing holds it only weakly

    def register(_: object = None) -> None:
        multiprocessing.util.Finalize(None, callback, exitpriority=-100)

    register()
    multiprocessing.util.register_after_fork(callback, register)
