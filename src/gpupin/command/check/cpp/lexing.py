"""Blank out a C++ file's comments and directives, keeping all offsets, and record its macros and includes.

The build's flags are unknown, so only `#if 0` is evaluated. All other branches are kept, unless together they would
unbalance the brackets; then only the first is kept.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gpupin.command.check.source import CannotCheck, Source

MAX_NESTING = 200
_LITERAL = re.compile(
    r"""//(?:[^\n\\]+|\\.)*|/\*.*?(?:\*/|\Z)|R"([^\s()\\"]{0,16})\(.*?(?:\)\1"|\Z)"""
    r"""|"(?:[^"\\\n]+|\\.)*"?|'(?<![0-9A-Fa-f]')(?:[^'\\\n]|\\.){1,8}'""",
    re.DOTALL,
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)((?:.*\\ *\n)*.*)", re.MULTILINE)
_DEFINE = re.compile(r"\s*(\w+)(?:\(([^)]*)\))?(.*)", re.DOTALL)
_INCLUDED = re.compile(r'\s*[<"]([^>"\n]{1,400})')
_NOT_OF_A_NAME = re.compile(r"[^\w:]")


class Macro(NamedTuple):
    parameters: tuple[str, ...] | None
    body: str
    at: int


@dataclass(eq=False)
class Branch:
    """One arm of an #if, or the whole file."""

    start: int
    end: int
    dead: bool = False
    macros: set[str] = field(default_factory=set)


class Include(NamedTuple):
    path: str
    end: int
    branch: Branch


class Unit:
    """One C++ source file or header. `code` is its text without comments and directives."""

    def __init__(self, source: Source, folders: tuple[str, ...]) -> None:
        self.source = source
        self.folders = folders  # the file's folder, then each folder above it
        self.macros: dict[str, list[Macro]] = {}
        self.includes: list[Include] = []
        self.sees: list[Unit] = []  # the files that it includes
        code = _LITERAL.sub(_blank, source.text.encode("ascii", "replace").decode())
        self._code = bytearray(code.encode())
        groups = [[Branch(0, len(code))]]
        for match in _DIRECTIVE.finditer(code):
            self._erase(*match.span())
            self._read(match, groups)
        self.code = self._code.decode()
        del self._code

    def _read(self, match: re.Match[str], groups: list[list[Branch]]) -> None:
        word, rest, group = match[1], match[2], groups[-1]
        if word.startswith("if"):
            if len(groups) > MAX_NESTING:
                raise CannotCheck(f"its conditions nest more than {MAX_NESTING} deep")
            dead = group[-1].dead or (word == "if" and rest.strip() in ("0", "false"))
            groups.append([Branch(match.end(), len(self._code), dead)])
        elif word.startswith(("el", "endif")) and len(groups) > 1:
            group[-1].end = match.start()
            if word == "endif":
                self._close(groups.pop())
            else:
                group.append(Branch(match.end(), len(self._code), groups[-2][-1].dead))
        elif group[-1].dead:
            pass
        elif word == "include" and (named := _INCLUDED.match(self.source.text, match.start(2))):
            self.includes.append(Include(named[1], match.end(), group[-1]))
        elif word == "define" and (defined := _DEFINE.match(re.sub(r"\\ *\n", " ", rest))):
            name, parameters, body = defined.groups()
            names = None if parameters is None else tuple(re.findall(r"\w*\.\.\.|\w+", parameters))
            known = self.macros.setdefault(name, [])
            known.append(Macro(names, body.strip(), match.start()))
            # When two branches define a macro, the shorter is usually a stub for builds without CUDA.
            if name in group[0].macros and len(group) > 1:
                known[-2:] = [max(known[-2:], key=lambda macro: len(macro.body))]
            group[0].macros.add(name)

    def _close(self, group: list[Branch]) -> None:
        live = [branch for branch in group if not branch.dead]
        if len(live) > 1 and not self._balanced(live[0]):
            live = live[:1]
        for branch in set(group).difference(live):
            self._erase(branch.start, branch.end)

    def _balanced(self, branch: Branch) -> bool:
        text = self._code[branch.start : branch.end]
        return text.count(b"{") == text.count(b"}") and text.count(b"(") == text.count(b")")

    def _erase(self, start: int, end: int) -> None:
        self._code[start:end] = b" " * (end - start)


def _blank(match: re.Match[str]) -> str:
    """Blank out a comment or a literal. A string keeps its words, which may name a binding, but no brackets."""
    text = match[0]
    if text[0] == "/" or len(text) < 2:
        return " " * len(text)
    return "0".ljust(len(text)) if text[0] == "'" else f'"{_NOT_OF_A_NAME.sub(" ", text[1:-1])}"'
