"""What the parts of the recorder share in one process: the tapes, how far the script is, and what has been found."""

import random
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from gpupin.in_job.recording import steps
from gpupin.in_job.recording.steps import Findings
from gpupin.in_job.recording.tape import Tape


class Following:
    def __init__(self, run: Path, rank: int, size: int) -> None:
        self.rank, self.orders = rank, steps.read_orders(run)
        self.is_alone = size == 1
        self.tape = Tape(run, rank)
        self.ranks_tapes = [Tape(Path(self.orders.follows), number) for number in range(self.orders.ranks)]
        self.findings = Findings()
        self.backwards = 0
        self.has_begun = False  # the script has made an optimizer, started a loader or run a backward
        self.has_loader = False
        self.has_drawn = False  # from a global generator, by a call that is not followed
        self._generators = generators_checksum()
        self._thread = threading.local()

    def note(self, **found: Any) -> None:
        self.findings = self.findings._replace(**found)

    def doubt(self, reason: str) -> None:
        if self.has_begun and not self.findings.doubt:
            self.note(doubt=reason)

    def suggest(self, kind: str, item: str) -> None:
        if item not in (items := getattr(self.findings, kind)):
            self.note(**{kind: (*items, item)})

    def begin(self) -> None:
        self.look_for_draws()
        self.has_begun = True

    def look_for_draws(self) -> None:
        earlier, self._generators = self._generators, generators_checksum()
        self.has_drawn |= self.has_begun and earlier != self._generators

    @property
    def is_paused(self) -> bool:
        return getattr(self._thread, "is_paused", False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What is drawn in this block is accounted for: it is neither followed, nor a reason for doubt."""
        if self.is_paused:
            yield
            return
        if self.is_alone:
            self.look_for_draws()
        self._thread.is_paused = True
        try:
            yield
        finally:
            self._thread.is_paused = False
            if self.is_alone:
                self._generators = generators_checksum()


def generators_checksum() -> int:
    states = [hash(random.getstate()[1]), *torch.get_rng_state().tolist()]
    if numpy := sys.modules.get("numpy.random"):
        _, keys, position, *_ = numpy.get_state()
        states += [zlib.crc32(keys), position]
    if torch.cuda.is_initialized():
        states += torch.cuda.get_rng_state().tolist()
    return hash(tuple(states))
