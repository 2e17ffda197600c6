"""Decide, in the job's owner, when an attempt must end early: at --time, after --stall, or with another task."""

import os
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from gpupin.base.errors import TIMED_OUT, GpupinError
from gpupin.base.text import say
from gpupin.base.units import format_duration
from gpupin.command.launcher.link import Reading
from gpupin.command.launcher.outcome import STALL, TIME_LIMIT, Ending, Outcome
from gpupin.command.launcher.signals import ABORT, STOP
from gpupin.gpus.placement.plan import JobSpec

if TYPE_CHECKING:
    from gpupin.command.launcher.owner.peers import Peers

_LONGEST_STEP = 2.0  # seconds; a longer gap between two checks means that Ctrl-Z had stopped the job


class Watchdog:
    """It serves one attempt."""

    def __init__(self, job: JobSpec, earlier: Reading, deadline: float, peers: "Peers | None") -> None:
        self._job = job
        self._deadline = deadline
        self._peers = peers
        self._verdict: Outcome | None = None
        self._output = earlier.outputs
        self._silence = 0.0
        self._checked = time.monotonic()

    def check(self, reading: Reading) -> int | None:
        """Call this about once a second. It returns an order for the keeper, at most once."""
        now, output = time.monotonic(), reading.outputs
        wrote = output != self._output
        if self._peers:
            wrote = self._peers.exchange(wrote)
        self._silence = 0 if wrote else self._silence + min(now - self._checked, _LONGEST_STEP)
        self._checked, self._output = now, output
        if self._verdict or reading.is_ending:
            return None
        if now >= self._deadline:
            say("the time limit has come, so the job gets TERM")
            self._verdict = out_of_time(self._job)
            return STOP
        if self._job.stall and self._silence >= self._job.stall:
            summary = f"the job wrote nothing for {format_duration(self._job.stall)}"
            say("\n".join([f"{summary}, and is here:", *self._stacks()]))
            error = GpupinError(f"{summary}, so it was ended", status=TIMED_OUT)
            self._verdict = Outcome(Ending.FAILED, TIMED_OUT, error, limit=STALL)
            return ABORT
        if self._peers and self._peers.has_failed:
            self._verdict = self._peers.failure()
            return STOP if self._peers.is_final else ABORT
        return None

    def judge(self, outcome: Outcome) -> Outcome:
        """A job that was cut short has failed, even if it answered TERM with status 0."""
        return self._verdict._replace(signals=outcome.signals) if self._verdict else outcome

    def _stacks(self) -> list[str]:
        from gpupin.base.procfs import lineage
        from gpupin.command.launcher.stacks import describe_stacks, running_jobs

        members = running_jobs().get(self._job.run_id, [])
        with suppress(GpupinError):
            own = [member for member in members if os.getpid() in lineage(member.pid)]
            return [f"  {line}" for line in describe_stacks(own, all_threads=False) if line]
        return ["  unknown, because none of its processes is a Python with gpupin's hooks"]


def out_of_time(job: JobSpec) -> Outcome:
    error = GpupinError(f"the job reached its time limit of {format_duration(job.time)}", status=TIMED_OUT)
    return Outcome(Ending.FAILED, TIMED_OUT, error, after_signal=True, limit=TIME_LIMIT)
