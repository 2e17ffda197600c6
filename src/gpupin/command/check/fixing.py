"""Apply the edits that fix problems, or show them as a patch."""

import difflib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpupin.command.check.source import Edit, Problem, Source


def edited(problems: Iterable[Problem]) -> dict[Source, str]:
    """Return each file's new text. An edit that several problems share is applied once."""
    edits: dict[Source, list[Edit]] = {}
    for edit in dict.fromkeys(edit for problem in problems for edit in problem.edits):
        edits.setdefault(edit.source, []).append(edit)
    texts = {}
    for source, own in edits.items():
        pieces: list[str] = []
        done = 0
        for edit in sorted(own, key=lambda edit: (edit.start, edit.end)):
            pieces += source.exact[done : edit.start], edit.text
            done = max(done, edit.end)
        texts[source] = "".join([*pieces, source.exact[done:]])
    return texts


def diff(source: Source, text: str) -> Iterator[str]:
    old, new = (re.findall(r".*\n|.+", version) for version in (source.exact, text))
    for line in difflib.unified_diff(old, new, source.path, source.path):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def write(source: Source, text: str) -> None:
    """Replace the file atomically, following symbolic links and keeping its mode and owner."""
    path = os.path.realpath(source.path)
    # A rename would replace even a read-only file, so first prove that the file is writable.
    with open(path, "r+b") as file:
        if file.read() != source.data:
            raise OSError(0, "it changed during the check")
        status = os.fstat(file.fileno())
    descriptor, draft = tempfile.mkstemp(prefix=".gpupin-", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            file.write(source.encode(text))
            file.flush()
            os.fsync(descriptor)
        with suppress(OSError, AttributeError):
            os.chown(draft, status.st_uid, status.st_gid)
        shutil.copymode(path, draft)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
