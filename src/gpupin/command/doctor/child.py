"""Run probe.py in the user's Python, with a time limit."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

import psutil

from gpupin.base import variables
from gpupin.base.text import printable
from gpupin.base.versions import parse_release
from gpupin.command.explain.crash import last_crash, lines_of
from gpupin.command.launcher.command import GPUPIN
from gpupin.command.launcher.outcome import Outcome, read_outcome

_PROBE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "probe.py")
_TAIL = 1 << 20
_IMPORTED = b"torch is imported"  # as probe.py says it
_MAX_WAITS = 10  # an import that keeps reading may take this many times the limit


class Reply(NamedTuple):
    status: int | None  # None after a hang
    lines: list[str]
    outcome: Outcome  # as the gpupin command that started the probe reports it
    still_reading: bool = False  # the time ran out, but the import of torch was making progress

    @property
    def answer(self) -> Any:
        answers = [line.removeprefix("answer: ") for line in self.lines if line.startswith("answer: ")]
        return json.loads(answers[-1]) if answers else None

    @property
    def complaint(self) -> str:
        if self.status is None:
            return "it did not end in time"
        if crash := last_crash(self.lines):
            return printable(crash.exception, 300)
        said = [line for line in self.lines if line != _IMPORTED.decode()]
        return printable(said[-1], 300) if said else f"exit status {self.status}"


class Probe(NamedTuple):
    python: str
    env: Mapping[str, str]
    timeout: float

    def python_release(self) -> tuple[int, int] | None:
        """Any Python can answer this, however old. -E keeps the hooks out."""
        command = [self.python, "-E", "-c", "import sys; print(sys.version.split()[0])"]
        try:
            answer = subprocess.check_output(command, env=self.env, text=True, timeout=self.timeout)
        except (OSError, subprocess.SubprocessError):
            return None
        return parse_release(answer.strip().rpartition("\n")[2])

    def load(self, paths: Sequence[str]) -> dict[str, str] | None:
        """Return the loader's error for each library, which is empty if it loads after torch."""
        with tempfile.NamedTemporaryFile("w") as listing:
            json.dump(list(paths), listing)
            listing.flush()
            answer: dict[str, str] | None = self.run("load", DOCTOR_LIBRARIES=listing.name).answer
        return answer

    def run(self, task: str, under: Sequence[str] = (), **added: str) -> Reply:
        """Run one task of probe.py with these added variables. `under` is a gpupin command that starts it."""
        launcher = [*GPUPIN, *under] if under else []
        with tempfile.TemporaryFile() as output, tempfile.NamedTemporaryFile() as outcome:
            command = [*launcher, self.python, _PROBE, task]
            env = {**self.env, **added, variables.OUTCOME: outcome.name}
            child = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
            still_reading = self._wait(child, output, patient=not under)
            if (status := child.poll()) is None:
                for end in (child.terminate, child.kill):
                    end()
                    with suppress(subprocess.TimeoutExpired):  # a process inside a sick driver cannot die
                        child.wait(15)
            output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL))
            ending = read_outcome(outcome.name, child.returncode)
            return Reply(status, lines_of(output.read()), ending, still_reading)

    def _wait(self, child: "subprocess.Popen[bytes]", output: IO[bytes], *, patient: bool) -> bool:
        """Wait for the child's end or the limit, and return whether it was then still reading torch's files.

        From a cold network disk, the import alone can take minutes. That is no hang, so a `patient` wait goes on.
        """
        before, importing = None, patient
        for _ in range(_MAX_WAITS):
            with suppress(subprocess.TimeoutExpired):
                child.wait(self.timeout)
                return False
            if not importing:
                return False
            if _IMPORTED in os.pread(output.fileno(), _TAIL, 0):
                importing = False  # the task itself still gets the whole limit
                continue
            before, earlier = _progress(child.pid), before
            if before == earlier and not _waits_for_a_disk(child.pid):
                return False
        return importing


def _progress(pid: int) -> tuple[int, int] | None:
    """Return figures that grow as a process reads files and maps libraries."""
    try:
        process = psutil.Process(pid)
        return process.io_counters().read_chars, process.memory_info().rss
    except (psutil.Error, AttributeError):  # some kernels keep no such counters
        return None


def _waits_for_a_disk(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_DISK_SLEEP
    except psutil.Error:
        return False
