"""A script that works without gpupin must work under it. So a hook that fails is reported, and the job goes on."""

from gpupin.in_job.hooking import channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def attempt(name: str, action: "Callable[[], object]") -> None:
    """Run part of a hook. If it fails, warn the user and let the job go on."""
    try:
        action()
    except Exception as error:
        if error in channel.refused:  # the hook has worked, and is stopping the job
            raise
        if _is_from_a_signal_handler(error):  # it is the script's, and only happened to interrupt the hook
            raise
        report_failure(name, error)


def _is_from_a_signal_handler(error: Exception) -> bool:
    import signal
    import traceback

    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def report_failure(name: str, error: Exception) -> None:
    channel.note(f"warning: the {name} hook is off: {error!r}")
