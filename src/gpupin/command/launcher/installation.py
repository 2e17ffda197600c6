"""Let a job outlive a reinstall of gpupin, or an upgrade to other code.

gpupin imports much of itself late, so that a brief job starts fast. A job that waits or is unattended imports all of
that at once, and so does any keeper after a moment. The owner of a plain job in the foreground needs none of it.
The job's Python loads the hooks from the files, so an attempt does not start while those are being replaced.
"""

import os
import time
from contextlib import suppress
from importlib import import_module

from gpupin.base.job_info import SITE
from gpupin.base.text import say
from gpupin.in_job.hooking.reinstall import PATIENCE, installed

_ROOT = os.path.normpath(os.path.join(SITE, "../../.."))
# A test compares these with all that the launcher imports.
_FOLDERS = (
    "base",
    "gpus",
    "command/launcher",
    "command/records",
    "command/explain",
    "command/sweeps",
    "in_job/hooking",
)
_MODULES = ("psutil", "tomli", "tree_sitter", "tree_sitter_bash", "gpupin.in_job.boot.fence.rules")
_QUIET_FOR = 1.0  # seconds

_loaded: tuple[int, int] | None = None  # which installation that was


def is_loaded() -> bool:
    return _loaded is not None


def load() -> None:
    global _loaded
    if _loaded or not (present := installed()):
        return
    names = list(_MODULES)
    for top in _FOLDERS:
        for folder, _, files in os.walk(os.path.join(_ROOT, top)):
            package = "gpupin." + os.path.relpath(folder, _ROOT).replace(os.sep, ".")
            names += (f"{package}.{file[:-3]}" for file in files if file.endswith(".py") and file[0] != "_")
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
