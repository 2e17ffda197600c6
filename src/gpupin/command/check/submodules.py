"""Find git submodules that are not checked out, since an extension's code is often in one."""

import os
import re
from pathlib import Path

from gpupin.base.units import MIB

_PATH = re.compile(r'^[ \t]*path[ \t]*=[ \t]*"?([^"\n]*[^"\s])', re.MULTILINE | re.IGNORECASE)


def absent(folder: str) -> list[str]:
    """Return the absolute paths of the submodules that `folder` declares, and that hold no files."""
    listing = Path(folder, ".gitmodules")
    try:
        if not listing.is_file() or listing.stat().st_size > MIB:
            return []
        paths = _PATH.findall(listing.read_text("utf-8-sig", "replace"))
    except OSError:
        return []
    return [path for name in paths if _is_empty(path := os.path.abspath(os.path.join(folder, name)))]


def absent_above(top: str) -> list[str]:
    """Return the absent submodules at or below `top` that the repository around it declares."""
    inner = Path(os.path.abspath(top))
    root = next((folder for folder in inner.parents if os.path.exists(folder / ".gitmodules")), None)
    return [path for path in absent(str(root)) if Path(path).is_relative_to(inner)] if root else []


def _is_empty(path: str) -> bool:
    try:
        return set(os.listdir(path)) <= {".git"}
    except FileNotFoundError:
        return True
    except (OSError, ValueError):
        return False
