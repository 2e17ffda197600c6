"""Let a job outlive a reinstall of gpupin, or an upgrade to other code.

gpupin imports much of itself late, so that a brief job starts fast. A job that waits or is unattended imports all of
that at once, and so does any keeper after a moment. The owner of a plain job in the foreground needs none of it.
The job's Python loads the hooks from the files, so an attempt does not start while those are being replaced.
"""

import os
import time
from contextlib import suppress
from importlib import import_module

from gpupin.boot.reinstall import PATIENCE, installed
from gpupin.boot.startup import SITE
from gpupin.text import say

_ROOT = os.path.dirname(os.path.dirname(SITE))
# A test compares these with all that the launcher imports.
_PACKAGES = ("launcher", "placement", "records", "cluster", "devices", "explain")
_MODULES = ("psutil", "webencodings", "tomli", "tree_sitter", "tree_sitter_bash", "gpupin.toml")
_OF_HOOKS = ("fence", "interactive", "libcuda", "torch_compat")
_QUIET_FOR = 1.0  # seconds

_loaded: tuple[int, int] | None = None  # which installation that was


def is_loaded() -> bool:
    return _loaded is not None


def load() -> None:
    global _loaded
    if _loaded or not (present := installed()):
        return
    names = [*_MODULES, *(f"gpupin.boot.{name}" for name in _OF_HOOKS)]
    with suppress(OSError):
        for package in _PACKAGES:
            files = (file for file in os.listdir(os.path.join(_ROOT, package)) if file.endswith(".py"))
            names += (f"gpupin.{package}.{file[:-3]}" for file in files if file != "__init__.py")
    for name in names:
        with suppress(Exception):  # a job that needs this module meets the error again
            import_module(name)
    _loaded = present


def wait_until_whole() -> None:
    """If the files have changed since they were loaded, wait until they are back and have stopped changing."""
    if _loaded in (None, installed()):
        return
    if not installed():
        say("gpupin's files are gone, so the job waits for the reinstall to finish")
    before, deadline = None, time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        files = [
            (folder, sorted(names)) for folder, _, names in os.walk(_ROOT) if "__pycache__" not in folder
        ]
        if files == before and installed():
            return
        before = files
        time.sleep(_QUIET_FOR)
