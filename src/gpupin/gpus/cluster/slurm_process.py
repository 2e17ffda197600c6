"""What a process is to Slurm: a task, the batch script, an interactive shell, or outside the job's nodes.

The variables alone cannot say. Slurm never unsets one, and sbatch and srun pass them all on, so SLURM_STEP_ID and
SLURM_PTY_PORT may describe the step from which this job was submitted. The processes cannot leak: each step's
slurmstepd shows the step in its title, and SLURM_TASK_PID is set anew for every task and batch script. Where /proc
hides them, as in a container, the variables must do.
"""

import os
import re
from collections.abc import Mapping
from enum import Enum, auto

from gpupin.base import procfs

# Slurm writes these step ids as signed numbers in some releases, and as unsigned ones in others.
_BATCH_STEP, _INTERACTIVE_STEP = 0xFFFFFFFB, 0xFFFFFFFA
_STEP_TITLE = r"slurmstepd\S*: \[(\w+)\.(\w+)"


class Role(Enum):
    TASK = auto()
    BATCH_SCRIPT = auto()
    SHELL = auto()  # that of `srun --pty`, or of `salloc` where it runs on a node
    OFF_NODE = auto()  # the shell of `salloc` usually stays on the machine that asked for the job


def find_role(env: Mapping[str, str]) -> Role:
    if "SLURM_PROCID" not in env:
        return Role.OFF_NODE if "SLURM_JOB_NUM_NODES" in env else Role.BATCH_SCRIPT
    job, step = _enclosing_step()
    if job.isdecimal() and job != env.get("SLURM_JOB_ID") and "SLURM_HET_SIZE" not in env:
        return Role.OFF_NODE  # `salloc` was run inside another job
    task = task_pid(env)
    if step == "batch" or (task and any(word.endswith("/slurm_script") for word in procfs.arguments(task))):
        return Role.BATCH_SCRIPT
    number = env.get("SLURM_STEP_ID", "")
    if not re.fullmatch(r"-?\d+", number) or int(number) % (1 << 32) == _BATCH_STEP:
        return Role.BATCH_SCRIPT
    if int(number) % (1 << 32) >= _INTERACTIVE_STEP or ("SLURM_PTY_PORT" in env and _has_terminal(env)):
        return Role.SHELL
    return Role.TASK


def task_pid(env: Mapping[str, str]) -> int | None:
    """The process that Slurm started, if that is this one or an ancestor that can be seen."""
    text = env.get("SLURM_TASK_PID", "")
    return int(text) if text.isdecimal() and int(text) in procfs.lineage(os.getpid()) else None


def _enclosing_step() -> tuple[str, str]:
    """The job and the step of the nearest slurmstepd among this process's ancestors, or two empty strings."""
    for pid in procfs.lineage(os.getppid()):
        if title := re.match(_STEP_TITLE, " ".join(procfs.arguments(pid))):
            return title[1], title[2]
    return "", ""


def _has_terminal(env: Mapping[str, str]) -> bool:
    """Only `srun --pty` gives a task a terminal as its stdin."""
    try:
        return os.readlink(f"/proc/{task_pid(env) or 'self'}/fd/0").startswith("/dev/pts/")
    except OSError:
        return False
