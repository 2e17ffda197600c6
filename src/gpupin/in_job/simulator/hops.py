"""Run the body of a torch Python function with the function mode on, for torch that has no way to do so.

Such a function begins with `if has_torch_function(...)` and hands itself to the mode. If the mode simply
called the function again, the two would recurse forever. So that check is replaced by one that can be told to
return False once.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpupin.in_job.simulator.base import cannot_simulate

_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


class _Thread(threading.local):
    # The function whose next check must return False.
    entering: Callable[..., Any] | None = None


_thread = _Thread()


def skip_one_hop(func: Callable[..., Any], types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # If `func` reached the mode again, its module still holds torch's original checks. That happens to a
    # module that was imported before the simulator was installed.
    if _thread.entering is func and not _replace_checks(func.__globals__):
        raise cannot_simulate(f"the way in which {func.__qualname__}() looks for __torch_function__")
    _thread.entering = func
    try:
        return func(*args, **kwargs)
    finally:
        _thread.entering = None


def _skippable(check: Callable[..., bool]) -> Callable[..., bool]:
    def has_torch_function(*values: Any) -> bool:
        if _thread.entering is None:
            return check(*values)
        # torch.unique checks twice, and only the second check guards the call to the mode.
        if "handle_torch_function" in sys._getframe(1).f_code.co_names:
            _thread.entering = None
        return False

    return has_torch_function


# The key is the id of torch's original check, because a module's other values need not be hashable.
_replacements = {id(check): _skippable(check) for check in (vars(torch.overrides)[name] for name in _CHECKS)}


def _replace_checks(namespace: dict[str, Any]) -> bool:
    """Replace torch's checks in `namespace`, and return whether there were any."""
    names = [name for name, value in namespace.items() if id(value) in _replacements]
    for name in names:
        namespace[name] = _replacements[id(namespace[name])]
    return bool(names)


def install() -> None:
    # TorchScript compiles the functions that call these checks, so it must know the replacements.
    for replacement in _replacements.values():
        torch.jit._builtins._register_builtin(replacement, "aten::has_torch_function")
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and any(check in vars(module) for check in _CHECKS):
            _replace_checks(vars(module))
