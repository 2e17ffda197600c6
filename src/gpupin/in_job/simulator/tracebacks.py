"""Keep the simulator's own frames out of the traceback of an error that CUDA would raise too."""

import os
import sys
from types import TracebackType
from typing import Any

from gpupin.in_job.hooking.patching import around

_HERE = os.path.dirname(__file__) + os.sep


def install() -> None:
    @around(sys, "excepthook")
    def show(
        original: Any, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # Any other type of error may be the simulator's own fault, so its frames stay.
        if issubclass(kind, RuntimeError):
            entries = []
            while trace:
                entries.append(trace)
                trace = trace.tb_next
            for entry in reversed(entries):
                if not entry.tb_frame.f_code.co_filename.startswith(_HERE):
                    trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        original(kind, error.with_traceback(trace), trace)
