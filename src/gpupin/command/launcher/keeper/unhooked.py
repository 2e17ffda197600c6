"""Find a job's processes that run without the hooks. Warn of them, and stop a Python that has left its GPUs."""

import os
import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from gpupin.base import procfs, variables
from gpupin.base.errors import GpupinError
from gpupin.base.job_info import SITE_ENDING, JobInfo
from gpupin.command.launcher import process_tree
from gpupin.command.launcher.keeper.child import Child
from gpupin.gpus.placement.plan import Plan
from gpupin.in_job.hooking import channel

_PYTHON = re.compile(r"python[\d.]*")
_MAX_REMEMBERED = 100_000
_WHY = "PYTHONPATH was replaced, not added to, or Python was started with -I, -E or -S"
_KEEP_THE_PATH = "export PYTHONPATH=$PYTHONPATH:..., which keeps gpupin's entry"

Report = tuple[str, str]  # a message for the keeper's inbox: its kind and its text


class Unhooked:
    def __init__(self, plan: Plan, env: Mapping[str, str]) -> None:
        self._plan = plan
        self._channel = env.get(variables.CHANNEL)
        self._expected = variables.PYTHON_PATH in plan.processes[0].env
        self._hooked: set[int] = set()
        self._too_old: dict[int, str] = {}  # why each of these pids cannot have the hooks

    def heard_from(self, pid: int) -> None:
        if len(self._hooked) < _MAX_REMEMBERED:
            self._hooked.add(pid)

    def too_old(self, pid: int, reason: str) -> None:
        if len(self._too_old) < _MAX_REMEMBERED:
            self._too_old[pid] = reason

    def among_running(self, child: Child) -> Iterator[Report]:
        if not self._expected:
            return
        import psutil

        try:
            root = psutil.Process(child.pid)
            tree = (root, *root.children(recursive=True))
            pythons = [p for p in tree if p.pid in self._hooked or _is_settled_python(p)]
            bare = [process for process in pythons if not self._has_hooks(process)]
            # A helper without hooks matters only if it uses torch.
            masks = {p.pid: p.environ().get(variables.MASK) for p in bare if _has_loaded(p, b"libtorch")}
        except (psutil.Error, OSError):
            return
        if child.status is None:
            for pid, mask in masks.items():
                yield from self._reports(child, pid, mask)
            if bare and bare == pythons and not masks and not self._too_old:
                yield self._warning(child)
        for process in tree:
            with suppress(psutil.Error, OSError):
                if process not in pythons:
                    yield from self._of_other_program(child, process)

    def _of_other_program(self, child: Child, process: Any) -> Iterator[Report]:
        """The fence cannot reach a program that is not Python, so it can only be reported."""
        from gpupin.in_job.boot.fence.rules import escapes

        env = process.environ()
        mask, job = env.get(variables.MASK), JobInfo.decode(child.spec.env[variables.JOB_INFO])
        if (
            mask is None
            or env.get(variables.CHANNEL) != self._channel
            or _PYTHON.match(os.path.basename(process.exe()))
        ):
            return
        if escapes(mask, job) and _has_loaded(process, b"libcuda.so"):
            deed = (
                f"{process.name()} runs with {variables.MASK}={mask[:200]}, which takes it off the job's GPUs"
            )
            yield channel.NOTE, f"warning: {deed}; the fence and --remap reach only Python"

    def among_ended(self, child: Child) -> Iterator[Report]:
        """The process may have ended before any look, so only the missing HELLO shows that it had no hooks."""
        python = _PYTHON.fullmatch(os.path.basename(child.spec.command[0]))
        if self._expected and python and child.status in (0, 1) and not self._hooked:
            yield from self._reports(child, child.pid, None)

    def _has_hooks(self, process: Any) -> bool:
        env = process.environ()
        if env.get(variables.CHANNEL) != self._channel and variables.JOB_INFO in env:
            return True  # it belongs to an inner job, and reports to that one's keeper
        while process is not None and process.environ() == env:  # a fork has its parent's hooks
            if process.pid in self._hooked:
                return True
            process = process.parent()
        return False

    def _lost(self, child: Child) -> str:
        who = f"rank {child.spec.rank}" if self._plan.job.as_ranks else "the job"
        lost = "gpupin's hooks or the simulator" if self._plan.simulated else "gpupin's hooks"
        return f"{who} runs Python without {lost}"

    def _warning(self, child: Child) -> Report:
        return channel.NOTE, f"warning: {self._lost(child)}: {_WHY}"

    def _reports(self, child: Child, pid: int, mask: str | None) -> Iterator[Report]:
        """The observer has already warned of a Python that is too old."""
        from gpupin.in_job.boot.fence.rules import escapes
        from gpupin.in_job.hooking.interactive import under_notebook

        too_old = self._too_old.get(pid)
        lost, why = self._lost(child), too_old or _WHY
        fixes = [] if too_old else [_KEEP_THE_PATH]
        job = JobInfo.decode(child.spec.env[variables.JOB_INFO])
        if self._plan.job.strict:
            error = GpupinError(f"{lost}, so --strict checks nothing", [why], fixes)
            yield channel.STOP, channel.encode_error(error)
        elif mask and job.hooks and escapes(mask, job):
            error = GpupinError(
                f"{lost}, and with {variables.MASK}={mask[:200]}, which takes it off its GPUs",
                [why, f"it was given {child.spec.devices}"],
                [f"remove the setting of {variables.MASK}", *fixes],
            )
            if under_notebook(pid):  # the server and its other kernels go on
                process_tree.send(pid, signal.SIGKILL)
                yield channel.WARNING, channel.encode_error(error)
            else:
                yield channel.STOP, channel.encode_error(error)
        elif not self._too_old:
            yield self._warning(child)


def _is_settled_python(process: Any) -> bool:
    """Whether it is a Python that has run long enough to have sent HELLO, or that cannot have the hooks."""
    if not _PYTHON.fullmatch(os.path.basename(process.exe())):
        return False
    if _helps_to_compile(process):
        return False
    env = process.environ()  # empty for a moment during exec
    without_path = bool(env) and SITE_ENDING not in env.get(variables.PYTHON_PATH, "")
    return without_path or bool(sum(process.cpu_times()[:2]) > 0.2)


def _helps_to_compile(process: Any) -> bool:
    """torch.compile starts its helpers with a PYTHONPATH of its own. They keep the mask, and need no hooks."""
    from gpupin.in_job.hooking.torch_compat import COMPILE_HELPERS

    # The script of a helper is its first argument, or the second after -m or -c.
    scripts = (word for pid in procfs.lineage(process.pid) for word in procfs.arguments(pid)[1:3])
    return any(sign in word for word in scripts for sign in COMPILE_HELPERS)


def _has_loaded(process: Any, library: bytes) -> bool:
    with open(f"/proc/{process.pid}/maps", "rb") as maps:
        return any(library in line for line in maps)
