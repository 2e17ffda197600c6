"""Tell the keeper whether an exception has ended this process, and which."""

import sys

from gpupin.in_job.hooking import channel


def report_exit(job: object) -> None:
    import atexit

    atexit.register(_say_goodbye)


def _say_goodbye() -> None:
    if not hasattr(sys, "last_value"):
        channel.tell(channel.NO_EXCEPTION)
    # The keeper does not see a traceback that goes straight to a terminal, so it is sent. KeyboardInterrupt is left
    # out, because an import at this point would make CPython forget to exit with SIGINT.
    elif isinstance(sys.last_value, Exception):
        import traceback

        frames = (f'File "{f.filename[-30:]}", in {f.name}' for f in traceback.extract_tb(sys.last_traceback))
        error = "".join(traceback.format_exception_only(sys.last_type, sys.last_value))[:1500]
        channel.tell(channel.RAISED, f"Traceback: {' '.join(frames)[-2000:]}\n{error}")
