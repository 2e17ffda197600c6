"""Which files a check reads, and in which language."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from typing import Literal

from pathspec import GitIgnoreSpec

from gpupin.base.errors import bad_usage
from gpupin.base.units import MIB
from gpupin.command import ipynb
from gpupin.command.check import submodules
from gpupin.command.check.source import CannotCheck, Source, Unchecked

Language = Literal["c++", "python", "notebook", "shell"]
Ignores = tuple[tuple[str, GitIgnoreSpec], ...]  # each set of patterns, with the folder it is relative to

_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".tpp")
_SUFFIXES: dict[Language, tuple[str, ...]] = {
    "c++": (".cu", ".cpp", ".cc", ".cxx", ".hip", *_HEADERS),
    "python": (".py",),
    "notebook": (".ipynb",),
    "shell": (".sh", ".bash", ".sbatch", ".slurm", ".sub", ".job", ".pbs"),
}
_MAX_MIB = {"c++": 16, "python": 2, "shell": 1, "notebook": ipynb.MAX_MIB}
_NOT_SOURCE = {"node_modules", "site-packages", "__pycache__"}
_SHEBANG = re.compile(rb"#![^\n]*?\b(?:(python)|(?:ba|z|k|da)?sh\b)")


def is_header(path: str) -> bool:
    return path.lower().endswith(_HEADERS)


def language_of(path: str) -> Language | None:
    suffix = os.path.splitext(path)[1].lower()
    if suffix or not os.path.isfile(path):
        return next((language for language, suffixes in _SUFFIXES.items() if suffix in suffixes), None)
    try:
        with open(path, "rb") as file:
            shebang = _SHEBANG.match(file.read(100))
    except OSError:
        return None
    if not shebang:
        return None
    return "python" if shebang[1] else "shell"


def read(path: str, language: Language = "c++") -> Source:
    source = Source(path, data_of(path, language))
    if "\0" in source.exact:  # no rule would find anything, and the file would seem clean
        raise CannotCheck("it has NUL bytes, so it is not text, or is UTF-16 without a BOM")
    return source


def data_of(path: str, language: Language) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise CannotCheck("it is not a regular file")
        if status.st_size > _MAX_MIB[language] * MIB:
            raise CannotCheck(f"it is larger than {_MAX_MIB[language]} MiB, the limit for {language}")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise CannotCheck(f"it cannot be read: {error.strerror}") from None


def patterns(lines: Sequence[str]) -> GitIgnoreSpec:
    """Compile .gitignore patterns. Invalid patterns are skipped, as git skips them."""
    valid = []
    for line in lines:
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error):
            continue
        valid.append(line)
    return GitIgnoreSpec.from_lines(valid)


def find(paths: Sequence[str], excluded: Ignores, unchecked: list[Unchecked]) -> dict[str, Language]:
    """Return the files under `paths` with their languages, and add absent or unreadable folders to `unchecked`.

    A path that the user names is checked even if a pattern ignores it. A file is returned once, however many links
    lead to it.
    """
    found: dict[str, tuple[str, Language]] = {}
    for path in map(os.path.normpath, paths):
        if not os.path.lexists(path):
            raise bad_usage(f"{path!r} does not exist")
        named = not os.path.isdir(path)
        for file in [path] if named else _walk(path, (*_ignores_above(path), *excluded), unchecked):
            if language := language_of(file):
                found.setdefault(os.path.realpath(file), (file, language))
            elif named:
                unchecked.append(Unchecked(file, "it is not C++, CUDA, Python, a notebook or a shell script"))
    return dict(found.values())


def _walk(top: str, ignores: Ignores, unchecked: list[Unchecked]) -> Iterator[str]:
    pending = [(top, ignores)]
    unchecked += _not_checked_out(submodules.absent_above(top), top, ignores)
    while pending:
        folder, ignores = pending.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_symlink(), entry.name))
        except OSError as error:
            unchecked.append(Unchecked(folder, f"it cannot be read: {error.strerror}"))
            continue
        if folder != top and any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries):
            continue
        ignores = (*_gitignore(os.path.abspath(folder)), *ignores)
        unchecked += _not_checked_out(submodules.absent(folder), top, ignores)
        for entry in entries:
            path, is_folder = os.path.normpath(entry.path), entry.is_dir(follow_symlinks=False)
            if is_folder and (entry.name.startswith(".") or entry.name in _NOT_SOURCE):
                continue
            if not _is_ignored(os.path.abspath(path), is_folder, ignores):
                if is_folder:
                    pending.append((path, ignores))
                elif not os.path.isdir(path):
                    yield path


def _not_checked_out(paths: list[str], top: str, ignores: Ignores) -> Iterator[Unchecked]:
    reason = "it is a submodule that is not checked out; `git submodule update --init --recursive` fetches it"
    for path in paths:
        if not _is_ignored(path, True, ignores):
            yield Unchecked(os.path.normpath(os.path.join(top, os.path.relpath(path, top))), reason)


def _is_ignored(path: str, is_folder: bool, ignores: Ignores) -> bool:
    """Whether `path` is ignored. `ignores` is ordered nearest first, and the first matching set decides."""
    if is_folder:
        path += "/"
    for folder, spec in ignores:
        if path.startswith(prefix := os.path.join(folder, "")) and path != prefix:
            verdict = spec.check_file(path[len(prefix) :]).include
            if verdict is not None:
                return verdict
    return False


def _gitignore(folder: str) -> Ignores:
    try:
        return ((folder, patterns(read(os.path.join(folder, ".gitignore"), "shell").exact.splitlines())),)
    except CannotCheck:
        return ()


def _ignores_above(top: str) -> Ignores:
    """Return the patterns of the .gitignore files above `top`, up to the root of its repository.

    If they ignore `top` itself, none are returned, because the user asked for that folder.
    """
    folder = top = os.path.abspath(top)
    found: Ignores = ()
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == (folder := os.path.dirname(folder)):
            return ()
        found += _gitignore(folder)
    return () if _is_ignored(top, True, found) else found
