"""A source file's text, and the problems and edits that refer to it."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import webencodings

_IGNORE = re.compile(r"(?:#|//|/\*)\s*gpupin:\s*ignore(-file)?(?:\s*\[([^\]\n]{0,400})\])?(?![\w-])")


class CannotCheck(Exception):
    """A file cannot be checked. The message is the reason that the report gives."""


class Source:
    """A decoded file that can be encoded back to the same bytes.

    `exact` is the text as it was saved. In `text`, which the rules read, every line ends in a line feed. The two
    have the same offsets, so an edit that was worked out on `text` can be applied to `exact`.
    """

    def __init__(self, path: str, data: bytes, cells: Sequence[tuple[int, int]] = ()) -> None:
        """For a notebook, `cells` holds each cell's first line in `data`, and that cell's number."""
        self.path = path
        self.cells = cells
        try:
            # --fix must write bytes that are not UTF-8 back unchanged.
            text, encoding = webencodings.decode(data, "utf-8", "surrogateescape")
        except UnicodeError:
            raise CannotCheck("it is damaged UTF-16") from None
        self.data, self._encoding = data, encoding.name
        self.exact: str = text
        # The CR of a CRLF becomes a space, to keep the offsets.
        self.text: str = self.exact.replace("\r\n", " \n").replace("\r", "\n")

    def encode(self, text: str) -> bytes:
        """Encode `text` with this file's own encoding and BOM."""
        bom = "\ufeff".encode(self._encoding)
        return (bom if self.data.startswith(bom) else b"") + text.encode(self._encoding, "surrogateescape")

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def position(self, offset: int) -> tuple[int, int]:
        """Return the line and the column of `offset`, both counted from 1."""
        line = bisect_right(self._starts, offset)
        return line, offset - self._starts[line - 1] + 1

    def line(self, number: int, limit: int = 2000) -> str:
        start = self._starts[min(number, len(self._starts)) - 1]
        return self.text[start : start + limit].partition("\n")[0].rstrip()

    def in_cell(self, line: int) -> tuple[int | None, int]:
        """Return the cell that holds `line` (None outside notebooks), and the line's number in that cell."""
        if not (index := bisect_right(self.cells, line, key=lambda cell: cell[0])):
            return None, line
        first, number = self.cells[index - 1]
        return number, line - first + 1

    def describe(self, line: int) -> str:
        cell, line = self.in_cell(line)
        return f"line {line} of cell {cell}" if cell else f"line {line}"

    @cached_property
    def _ignored(self) -> dict[int, set[str]]:
        """The rules that comments silence, by line. Line 0 means the whole file, and `*` means every rule."""
        ignored: dict[int, set[str]] = {}
        if "gpupin" not in self.text:
            return ignored
        for match in _IGNORE.finditer(self.text):
            line, column = self.position(match.start())
            alone = column < 200 and not self.line(line)[: column - 1].strip()
            target = line + 1 if alone else line
            rules = re.findall(r"[\w-]+", match[2]) if match[2] else ["*"]
            ignored.setdefault(0 if match[1] else target, set()).update(rules)
        return ignored

    def ignores(self, rule: str, line: int) -> bool:
        return any(not self._ignored.get(key, set()).isdisjoint((rule, "*")) for key in (0, line))


class Edit(NamedTuple):
    source: Source
    start: int
    end: int
    text: str


class Origin(NamedTuple):
    """The line behind a problem, which other problems may share."""

    source: Source
    line: int


class Problem(NamedTuple):
    """One violation of a rule. The command's output calls it a finding."""

    rule: str
    source: Source
    line: int
    column: int
    message: str
    function: str | None = None
    calls: tuple[str, ...] = ()
    edits: tuple[Edit, ...] = ()
    opt_in: bool = False  # this case is reported only if the user selects its rule
    advice: str = ""  # replaces the rule's usual advice, if set
    origin: Origin | None = None


class Unchecked(NamedTuple):
    file: str
    reason: str
