"""Let a job outlive the command that started it, and its terminal."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from gpupin.base.errors import GpupinError
from gpupin.base.text import say
from gpupin.command.launcher import installation
from gpupin.command.launcher.owner.job_input import named_descriptors
from gpupin.command.launcher.owner.recorder import Recorder
from gpupin.command.records.record import RUNNING, Record
from gpupin.command.records.store import Start, Store
from gpupin.in_job.boot import parentage


class Caller:
    """The command that the user typed. Making one forks: the old process waits, and never returns from here.

    Until `release`, the new process still writes to the user's terminal, and if it ends, its status is the command's.
    """

    def __init__(self, command: Sequence[str]) -> None:
        news, self._line = os.pipe()
        if child := os.fork():
            os.close(self._line)
            status = 0 if os.read(news, 1) else os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os._exit(status if status >= 0 else 128 - status)
        os.close(news)
        os.setsid()
        with suppress(OSError, ValueError):
            parentage.unmark()  # inside another job, this is work that the outer job waits for
        installation.load()
        _close_inherited(command)

    def release(self, numbers: Sequence[int], output: int | None = None) -> None:
        """Print the jobs' numbers, and let the command return."""
        print(*numbers, sep="\n", flush=True)
        redirect(output)
        with suppress(BrokenPipeError):
            os.write(self._line, b".")
        os.close(self._line)


class DetachedRecorder(Recorder):
    """It lets the caller go as soon as the job has a record, and so a place in the queue or its GPUs."""

    def __init__(self, store: Store, record: Record, start: Start, *, quiet: bool) -> None:
        super().__init__(store, record._replace(logged=True), start, quiet=quiet)
        self._caller = Caller(record.command)

    def _create(self, start: Start) -> None:
        super()._create(start)
        number = self.record.id
        try:
            log = self.open_log()
        except OSError as error:
            self.store.withdraw(number, 1)
            raise cannot_detach(self.store, error) from None
        if not self._quiet:
            state = "has started" if self.record.state == RUNNING else "is in the queue"
            say(f"job {number} {state}; follow it with: gpupin logs -f {number}")
        self._caller.release([number], log)

    def _without_record(self, error: OSError) -> None:
        raise cannot_detach(self.store, error)


def cannot_detach(store: Store, error: OSError) -> GpupinError:
    return GpupinError(
        "a detached job needs a record and a log",
        [store.trouble(error)],
        ["XDG_STATE_HOME=FOLDER, on a disk that you can write to", "the same without --detach"],
    )


def redirect(output: int | None) -> None:
    """Read nothing from now on, and write to that descriptor, or else nowhere."""
    sys.stdout.flush()
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    for stream in (1, 2):
        os.dup2(nowhere if output is None else output, stream)
    os.close(nowhere)
    if output is not None:
        os.close(output)


def _close_inherited(command: Sequence[str]) -> None:
    """Whoever reads a pipe that the job had inherited would wait for the job's end. The shell's `<(...)` stays."""
    named = named_descriptors(command)
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if int(name) > 2 and int(name) not in named and os.get_inheritable(int(name)):
                os.close(int(name))
