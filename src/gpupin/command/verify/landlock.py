"""Forbid a process, and all that it starts, to write or remove files. Landlock works where namespaces are forbidden."""

import errno
import os
import struct
from collections.abc import Sequence
from pathlib import Path

from gpupin.command.verify.kernel import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, alike on all architectures
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38  # for prctl()
_WRITE_FILE = 1 << 1
# Writing, and bits 4 to 14: removing, making and moving each kind of file, and truncating.
_CHANGES = _WRITE_FILE | sum(1 << bit for bit in range(4, 15))
_CONNECT = 1 << 16  # to a socket's file, behind which a server could write for the script
_KNOWS_TRUNCATE, _KNOWS_CONNECT = 3, 9  # versions of Landlock
SHARED_MEMORY = Path("/dev/shm")


def enter(writable: Sequence[Path]) -> None:
    """Call this between fork and exec. It raises OSError where the machine does not allow it."""
    version = call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    if version < _KNOWS_TRUNCATE:
        raise OSError(errno.ENOSYS, "before Linux 6.2 it lets a file be truncated")
    forbidden = _CHANGES | (_CONNECT if version >= _KNOWS_CONNECT else 0)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("=Q", forbidden), 8, 0)
    devices = [path for path in Path("/dev").iterdir() if path != SHARED_MEMORY and not path.is_symlink()]
    allowed = dict.fromkeys([*devices, Path("/proc")], _WRITE_FILE) | dict.fromkeys(writable, forbidden)
    for path, rights in allowed.items():
        descriptor = os.open(path, os.O_PATH)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
