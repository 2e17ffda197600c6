"""Tell whether a person is working in this process, or in a notebook above it.

A job that is a Jupyter server holds all of its user's kernels. So a fault in one of them must not end the job, and
a warning belongs in the cell, because nobody watches the server's terminal.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence

from gpupin.base import procfs

KEEPER_NAME = "job-keeper"
_NOTEBOOK = re.compile(
    r"ipykernel(_launcher)?(\.py)?|jupyter([-_]?(lab|notebook|server|nbclassic|hub)\S*)?|marimo"
)


def has_prompt() -> bool:
    """Whether this is a kernel or a REPL. Both Python's own and IPython set `sys.ps1`."""
    return hasattr(sys, "ps1") or "marimo" in sys.modules


def is_notebook(command: Sequence[str]) -> bool:
    """Whether the command starts a notebook's server or kernel, by itself or through `python -m`."""
    return any(_NOTEBOOK.fullmatch(os.path.basename(word)) for word in command[:4])


def under_notebook(pid: int) -> bool:
    """Whether a server or kernel of this job has started the process, as `!python train.py` or a terminal does."""
    for ancestor in procfs.lineage(pid)[1:]:
        if procfs.status(ancestor).get("Name") == KEEPER_NAME:
            break
        if is_notebook(procfs.arguments(ancestor)):
            return True
    return False
