"""The place in the script at which an operator runs. The ranks know each other's operators by it."""

import linecache
import os
import sys
import zlib
from collections.abc import Sequence
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

import torch

import gpupin
from gpupin.in_job.training.loss import internals

# A helper may divide by a count for one caller, and by a constant for another. So callers are a part of the place.
_DEPTH = 4
_LIBRARIES = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, gpupin))


class Site(NamedTuple):
    key: int  # it is the same on all ranks, wherever their files lie
    frames: tuple[tuple[str, int], ...]  # files and lines, the innermost first

    def lines(self) -> list[str]:
        """The innermost line and, if that is an installed package's, the script's own."""
        own = [frame for frame in self.frames if "-packages" + os.sep not in frame[0]]
        shown = dict.fromkeys([*self.frames[:1], *own[:1]])
        return [
            f"{os.path.basename(file)}:{line}: {linecache.getline(file, line).strip()[:120]}".rstrip(": ")
            for file, line in shown
        ]


class _Graph:
    site: Site | None = None  # while a captured graph runs, that of its current node


graph = _Graph()
# Each entry keeps its code objects alive, so that their ids are not used again.
_known: dict[tuple[int, ...], tuple[Site, list[CodeType]]] = {}


@cache
def is_scripts(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def here() -> Site:
    if graph.site:
        return graph.site
    frames: list[FrameType] = []
    positions: list[int] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and len(frames) < _DEPTH:
        if is_scripts(frame.f_code.co_filename):
            frames.append(frame)
            positions += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    key = tuple(positions)
    if key not in _known:
        # The compiler's bytecode depends on the shapes that a rank has seen.
        offsets = [0 if internals.is_rewritten(each.f_code) else each.f_lasti for each in frames]
        lines = [(each.f_code.co_filename, each.f_lineno or 0) for each in frames]
        _known[key] = site_at(lines, offsets), [each.f_code for each in frames]
    return _known[key][0]


def site_at(frames: Sequence[tuple[str, int]], detail: object) -> Site:
    """`detail` tells the operators of one line apart."""
    names = [(os.path.basename(file), line) for file, line in frames]
    return Site(zlib.crc32(repr((names, detail)).encode()), tuple(frames))
