"""Tell the helpers that a Python has started from the other processes of a job, even after that Python has ended.

A Python with the hooks writes its pid into its soft limit on file locks. Linux ignores that limit, but hands it on to
every descendant. Unlike a variable, it also shows in a fork, survives a replaced environment, and can be read from a
process that has exited and is not yet reaped.
"""

import os
import resource
import sys

_RLIMIT_LOCKS = 10  # the module has no name for it
_BASE = 1 << 40  # the limit is this plus the pid
# These are written in Python, but `conda run train.sh` only enters an environment for the user's command.
_ENVIRONMENT_MANAGERS = ("conda", "mamba", "poetry", "pdm", "pipenv", "hatch")


def mark(job: object) -> None:
    """In a Python. One that is itself a helper keeps the mark that it has inherited."""
    soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
    program = os.path.basename(getattr(sys, "argv", [""])[0])  # Python 3.7 has no argv yet
    if soft == hard == resource.RLIM_INFINITY and program not in _ENVIRONMENT_MANAGERS:
        resource.setrlimit(_RLIMIT_LOCKS, (_BASE + os.getpid(), hard))


def unmark() -> None:
    """From now on, neither this process nor its new children count as helpers."""
    soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
    if soft > _BASE:
        resource.setrlimit(_RLIMIT_LOCKS, (hard, hard))


def is_helper(pid: int) -> bool:
    try:
        soft, _ = resource.prlimit(pid, _RLIMIT_LOCKS)
    except OSError:  # it belongs to another user, as after sudo
        return False
    return soft > _BASE and soft != _BASE + pid
