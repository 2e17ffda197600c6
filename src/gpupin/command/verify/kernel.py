"""The calls of the C library that Python's `os` lacks."""

import ctypes
import os


def call(function: str, *arguments: int | str | bytes | None) -> int:
    """Raise OSError where the function returns -1."""
    words = [os.fsencode(word) if isinstance(word, str) else word for word in arguments]
    libc = ctypes.CDLL(None, use_errno=True)
    result: int = getattr(libc, function)(*(ctypes.c_long(w) if isinstance(w, int) else w for w in words))
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
