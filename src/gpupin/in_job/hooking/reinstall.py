"""The hooks and the library import their parts late. If gpupin is being reinstalled just then, the import waits."""

import os
import sys
import time
from _frozen_importlib_external import PathFinder  # importlib itself would take a millisecond to import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

PATIENCE = 60.0  # seconds
_PAUSE = 0.2


def installed() -> "tuple[int, int] | None":
    """What tells one installation from the next. It is None while there is none."""
    try:
        os.stat(sys.executable)  # pipx removes this too, and it may be the job's Python
        status = os.stat(os.path.join(os.path.dirname(__file__), "../boot/site/sitecustomize.py"))
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def let_imports_wait() -> None:
    if not any(isinstance(finder, _Waiter) for finder in sys.meta_path):
        sys.meta_path.append(_Waiter())


class _Waiter:
    """It is the last finder, so it is asked only for a module that is not there."""

    def __init__(self) -> None:
        self._installed = installed()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if not name.startswith("gpupin.") or (self._installed and installed() == self._installed):
            return None
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            time.sleep(_PAUSE)
            PathFinder.invalidate_caches()
            spec = PathFinder.find_spec(name, path)
            if spec and spec.has_location and installed():
                time.sleep(_PAUSE)  # the file may be half written
                return spec
        return None
