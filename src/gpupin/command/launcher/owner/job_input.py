"""The input that a command was given. One that finds it empty usually does nothing, and exits with status 0."""

import fcntl
import os
import re
import stat
import termios
from collections.abc import Sequence
from contextlib import suppress

from gpupin.command.launcher.command import reads_program_from_stdin


class JobInput:
    """Make it before the command starts."""

    def __init__(self, command: Sequence[str]) -> None:
        self.is_program = reads_program_from_stdin(command)
        self.on_stdin = self.is_program or _is_stdin_for_this_command()
        self.pipes = [f"/dev/fd/{number}" for number in named_descriptors(command) if _is_input_pipe(number)]
        self._offset: int | None = None
        with suppress(OSError):
            self._offset = os.lseek(0, 0, os.SEEK_CUR)

    def __bool__(self) -> bool:
        return self.on_stdin or bool(self.pipes)

    def rewind(self) -> bool:
        """Make the input ready for another attempt. Return False if it could be read only once."""
        if self._offset is not None:
            os.lseek(0, self._offset, os.SEEK_SET)
        return not self.pipes and (self._offset is not None or not self.on_stdin)


def named_descriptors(command: Sequence[str]) -> list[int]:
    """Those that the shell's `<(...)` and `>(...)` have put into the command."""
    return [int(number) for number in re.findall(r"/fd/([0-9]{1,9})", " ".join(command))]


def _is_stdin_for_this_command() -> bool:
    """Whether stdin has data that is not the caller's own, as the rest of a list is in a loop of `while read`."""
    try:
        status = os.fstat(0)
        if os.isatty(0) or not any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
            return False
        if stat.S_ISREG(status.st_mode) and os.lseek(0, 0, os.SEEK_CUR) == 0:
            return True
        return not os.path.samestat(status, os.stat(f"/proc/{os.getppid()}/fd/0"))
    except OSError:
        return False


def _is_input_pipe(number: int) -> bool:
    try:
        is_input = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        return is_input and stat.S_ISFIFO(os.fstat(number).st_mode)
    except OSError:
        return False
