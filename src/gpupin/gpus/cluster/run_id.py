"""A run id names one run of a job. It is the same on all ranks, and is fit to name a folder."""

import os
import re
import time

from gpupin.base.errors import bad_usage


def new_run_id() -> str:
    """The UTC time to the millisecond, so that ids sort by time, and then a random part."""
    now = time.time()
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1000):03}{os.urandom(3).hex()}"


def check_run_id(run_id: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}", run_id):
        raise bad_usage(
            f"the run id {run_id[:80]!r} cannot name a folder",
            "at most 128 letters, digits and _ . - that do not start with . or -",
        )
    return run_id


def as_run_id(name: str) -> str:
    """Make a run id of another program's name for the job."""
    return re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", name)[:100]
