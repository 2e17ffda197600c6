"""Load a public name, or say what this environment lacks for it.

Inside a job, `import gpupin` works in any Python from 3.7 on, whatever is installed there. So the library must
check for itself what pip would otherwise have checked.
"""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType

from gpupin.base import versions
from gpupin.base.errors import GpupinError

_WORKS_WITH_THE_HOOKS = ("GpupinError", "guard")
_ANY_TORCH = ("launch", "pin", "PinnedGpu", "testing", "to_device")


class RequirementError(GpupinError, ModuleNotFoundError):
    """It is an ImportError too, so that a script for which gpupin is optional can go on without it."""


def import_public(name: str, module: str) -> ModuleType:
    """Import the module that defines `gpupin.<name>`."""
    try:
        if name not in _WORKS_WITH_THE_HOOKS:
            check_library(name)
        return import_module(module)
    except ModuleNotFoundError as error:
        if isinstance(error, RequirementError) or not error.name:
            raise
        raise missing_package(f"gpupin.{name}", error.name) from error


def check_library(name: str) -> None:
    python = sys.version_info[:2]
    shortfall = versions.LIBRARY.shortfall(python)
    if not shortfall and name not in _ANY_TORCH:
        torch = versions.parse_release(import_module("torch").__version__)
        shortfall = versions.LIBRARY.shortfall(python, torch)
    if shortfall:
        raise RequirementError(
            f"gpupin.{name} cannot be used here: {shortfall}",
            ["gpupin.guard and the commands, with their hooks, do work here"],
            [
                "`gpupin run` to choose GPUs before Python starts",
                "`gpupin launch` with DistributedDataParallel, to train on several",
            ],
        )


def missing_package(user: str, package: str) -> RequirementError:
    return RequirementError(
        f"{user} needs the package {package}, which {sys.executable} does not have",
        fixes=[f"{sys.executable} -m pip install {package}"],
    )
