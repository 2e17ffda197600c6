"""Run the script once, under `gpupin launch` and with the user's files protected, and read what it recorded."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpupin.base import variables
from gpupin.command.launcher.command import GPUPIN
from gpupin.command.launcher.outcome import Ending, read_outcome
from gpupin.command.launcher.owner.job import make_log_dir
from gpupin.command.verify import protection
from gpupin.command.verify.protection import Protection
from gpupin.in_job.recording import steps
from gpupin.in_job.recording.steps import Orders, Step

_TAIL = 4096


class Run(NamedTuple):
    folder: Path
    ranks: list[list[Step]]
    failure: str | None
    last_words: str
    protection: Protection


class Runner:
    """The runs' records stay in `folder`, since later runs read those of the first."""

    def __init__(
        self, folder: Path, command: Sequence[str], wanted: int, log_dir: str | None, *, protect: bool
    ) -> None:
        self._folder, self._command, self._wanted = folder, command, wanted
        self._log_dir, self._protect = log_dir, protect
        self._numbers = itertools.count()
        if log_dir is not None:
            make_log_dir(log_dir)

    def run(self, options: Sequence[str], orders: Orders) -> Run:
        (folder := self._folder / str(next(self._numbers))).mkdir()
        steps.write_orders(folder, orders)
        (outcome_file := folder / "outcome").touch()
        env = {"PYTHONHASHSEED": "0", **os.environ, variables.VERIFY: f"{self._wanted}:{folder}"}
        env[variables.OUTCOME] = str(outcome_file)
        # The script must not be able to write in the user's folder, so the logs are copied there afterwards.
        if self._log_dir:
            options = [*options, f"--log-dir={folder / 'logs'}"]
        # It stays on this machine, where the records are, even inside an allocation of several.
        command = [*GPUPIN, "launch", "--nodes", "1", "--node-rank", "0", *options, "--", *self._command]
        with (
            tempfile.TemporaryDirectory(prefix="gpupin-verify-") as scratch,
            tempfile.TemporaryFile() as output,
        ):
            job, protected_by = protection.start(
                command, env, output, self._folder, Path(scratch).resolve(), protect=self._protect
            )
            try:
                status = job.wait()
            finally:
                job.terminate()
                job.wait()
            output.seek(max(0, output.seek(0, os.SEEK_END) - _TAIL))
            last_words = output.read().decode(errors="replace")
        self._keep_logs(folder / "logs")
        outcome = read_outcome(str(outcome_file), status)
        if outcome.ending is Ending.REFUSED and outcome.error:
            raise outcome.error
        failure = outcome.error.summary if outcome.error else f"exit status {status}"
        return Run(folder, steps.read_run(folder), failure if status else None, last_words, protected_by)

    def _keep_logs(self, logs: Path) -> None:
        for log in logs.glob("*.log"):
            (copy := Path(self._log_dir or "", log.name)).touch(0o600)
            with log.open("rb") as source, copy.open("ab") as target:
                shutil.copyfileobj(source, target)
