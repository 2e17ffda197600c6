"""The work that a command leaves running when it ends, as a script does with `train.py &`.

The keeper adopts those processes. All of them are the job's work, except the helpers that a Python has started, such
as a logger's service, which would never end by themselves.
"""

import os
import signal
from contextlib import suppress

from gpupin.base import procfs
from gpupin.base.errors import GpupinError
from gpupin.base.text import listed, printable, say
from gpupin.command.launcher import process_tree
from gpupin.command.launcher.outcome import ENDING_SIGNALS, Ending, Outcome
from gpupin.in_job.boot import parentage

_CLEARING_UP = {*ENDING_SIGNALS, signal.SIGKILL, signal.SIGPIPE}
_MAX_NAMED = 5


class Background:
    def __init__(self) -> None:
        self.failure: Outcome | None = None  # that of the first process that failed
        self.was_interrupted = False
        self._is_awaited = False
        self._work: list[int] | None = None

    def work(self) -> list[int]:
        """The pids, once the ranks have ended. None can go without the keeper's reaping it, so the list is kept."""
        if self._work is None:
            self._work = [pid for pid in process_tree.children() if not parentage.is_helper(pid)]
        return self._work

    def announce(self) -> None:
        self._is_awaited = True
        names = [f"{procfs.status(pid).get('Name', '')} (pid {pid})" for pid in self.work()[:_MAX_NAMED]]
        say(
            printable(
                f"the command has ended, and the job lasts until its work in the background does: {listed(names)}"
            )
        )

    def interrupt(self, number: int) -> None:
        """The job has had that signal, so any work that is left will be stopped."""
        self.was_interrupted = bool(self.work())
        # After TERM the owner sets the status, since it may first have to let other tasks finish saving.
        if self.was_interrupted and number != signal.SIGTERM:
            self.failure = Outcome(Ending.INTERRUPTED, 128 + number)

    def about_to_reap(self, ended: os.waitid_result, *, counts: bool) -> None:
        """Note how a process ended, while it can still be told from a helper."""
        self._work = None
        if not counts or self.failure or not ended.si_status or parentage.is_helper(ended.si_pid):
            return
        status = ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status
        # A script may kill its server or monitor as its last act.
        if self._is_awaited or status - 128 not in _CLEARING_UP:
            how = f"exit status {status}"
            with suppress(ValueError):
                how = f"killed by {signal.Signals(status - 128).name}"
            error = GpupinError(f"the job's work in the background failed: {how}", status=status)
            self.failure = Outcome(Ending.FAILED, status, error)
