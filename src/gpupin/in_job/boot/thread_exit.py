"""End a rank soon after an exception. Python would wait for its threads, and the other ranks would wait for it."""

import atexit
import os
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_EXIT_PATIENCE = 10  # seconds


def limit_wait_at_exit(job: object) -> None:
    join_threads = threading._shutdown  # type: ignore[attr-defined]

    def shut_down() -> None:
        if isinstance(getattr(sys, "last_value", None), Exception):
            import faulthandler

            nowhere = os.open(os.devnull, os.O_WRONLY)
            faulthandler.dump_traceback_later(_EXIT_PATIENCE, file=nowhere, exit=True)
            # The timer ends before the script's own exit handlers run, since those may take longer.
            atexit.register(faulthandler.cancel_dump_traceback_later)
            _skip_destroying_groups()
        join_threads()

    threading._shutdown = shut_down  # type: ignore[attr-defined]


def _skip_destroying_groups() -> None:
    """NCCL would wait there for the other ranks, which wait for this one. Lightning makes that call at exit."""
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "destroy_process_group"):
        atexit.unregister(distributed.destroy_process_group)
        distributed.destroy_process_group = lambda *args, **kwargs: None
