"""Expand a project's own macros, which can hide guards, launches, bindings and whole functions.

This is a small preprocessor. Only the uses of macros are tokenised, and the text between them is copied unchanged.
A token carries its offset in the file: a token from an argument keeps its own, and a token from a macro's body gets
the offset of the macro's use.

Two things must hold. Every offset in the expansion maps back to the file, for reports and edits. And expansion is
bounded, because macros can grow exponentially: a macro that exceeds a limit is left as it is and recorded in
`skipped`.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence, Set
from functools import lru_cache

from gpupin.command.check.cpp.lexing import Macro
from gpupin.command.check.cpp.words import occurrences_of, words_in

MAX_TOKENS, MAX_DEPTH = 200_000, 60  # for one use of a macro
_LONG_ARGUMENT = 40
_TOKEN = re.compile(
    r'\.?\d[\w.]*(?:[-+](?<=[eE].)\w+)?|\w+|"[^"]*"|##|::|->|\.\.\.|<<<|>>>|[-+*/%&|^<>=!]+|\S'
)

Token = tuple[str, int]
Lookup = Callable[[str, int], Macro | None]


class _TooLarge(Exception):
    pass


class Expansion:
    """A file's code with its macros expanded, and a map from offsets in that text to offsets in the file."""

    def __init__(self, code: str, names: Set[str], lookup: Lookup) -> None:
        self.skipped: set[str] = set()  # macros whose expansion was beyond the limits
        self._lookup = lookup
        self._allowance = MAX_TOKENS + 20 * len(code)  # for the whole file
        self._starts, self._origins, self._written = [0], [0], [True]
        pieces, size, done = [], 0, 0
        for at, name in occurrences_of(words_in(code) & names, code):
            if at < done or not (macro := lookup(name, at)):
                continue
            if not (use := self._expand_use(code, (name, at), macro)):
                continue
            pieces.append(f"{code[done:at]} ")
            size += len(pieces[-1])
            tokens, done = use
            for text, origin in tokens:
                self._mark(size, origin, written=False)
                pieces.append(f"{text} ")
                size += len(text) + 1
            self._mark(size, done, written=True)
        self.text = "".join([*pieces, code[done:]])

    def origin(self, offset: int) -> int:
        index = bisect_right(self._starts, offset) - 1
        if not self._written[index]:
            return self._origins[index]
        return self._origins[index] + offset - self._starts[index]

    def is_written(self, offset: int) -> bool:
        """Whether the text at `offset` was copied from the file and not produced by a macro, so it can be edited."""
        return self._written[bisect_right(self._starts, offset) - 1]

    def _mark(self, start: int, origin: int, *, written: bool) -> None:
        if written or self._written[-1] or origin != self._origins[-1]:
            self._starts.append(start)
            self._origins.append(origin)
            self._written.append(written)

    def _expand_use(self, code: str, use: Token, macro: Macro) -> tuple[list[Token], int] | None:
        """Return the tokens that replace one use of a macro, and the offset in `code` at which the use ends."""
        name, at = use
        if name in self.skipped:
            return None
        self._left = min(MAX_TOKENS, self._allowance)
        tokens = [use]
        try:
            if macro.parameters is not None or macro.body.isidentifier():  # perhaps another macro's alias
                tokens += self._bracket(code, at + len(name))
            return self._expand(tokens, frozenset(), 0), tokens[-1][1] + len(tokens[-1][0])
        except _TooLarge:
            self.skipped.add(name)
            return None

    def _bracket(self, code: str, start: int) -> Iterator[Token]:
        """Yield the tokens of the parenthesised argument list at `start`, if there is one."""
        depth = 0
        for match in _TOKEN.finditer(code, start):
            depth += (match[0] == "(") - (match[0] == ")")
            if depth <= 0 and (depth or match[0] != ")"):
                return
            self._spend(1)
            yield match[0], match.start()
            if not depth:
                return

    def _spend(self, tokens: int) -> None:
        self._left -= tokens
        self._allowance -= tokens
        if self._left < 0:
            raise _TooLarge

    def _expand(self, tokens: Sequence[Token], hidden: frozenset[str], depth: int) -> list[Token]:
        """Expand the macros in `tokens`, except those in `hidden`, which are already being expanded."""
        if depth > MAX_DEPTH:
            raise _TooLarge
        self._spend(len(tokens) + 1)
        result: list[Token] = []
        index = 0
        while index < len(tokens):
            text, at = tokens[index]
            index += 1
            macro = None if text in hidden else self._lookup(text, at)
            if macro and macro.parameters is None and macro.body.isidentifier():
                _, end = self._split(tokens, index)
                result += self._expand([(macro.body, at), *tokens[index:end]], hidden | {text}, depth + 1)
                index = end
                continue
            arguments: list[list[Token]] = []
            if macro and macro.parameters is not None:
                arguments, index = self._split(tokens, index)
            if macro and (arguments or macro.parameters is None):
                body = self._substitute(macro, arguments, at, hidden, depth)
                result += self._expand(body, hidden | {text}, depth + 1)
            else:
                result.append((text, at))
        return result

    def _split(self, tokens: Sequence[Token], start: int) -> tuple[list[list[Token]], int]:
        """Return the arguments in the parentheses at `start`, if there are any, and the index after them."""
        arguments: list[list[Token]] = [[]]
        depth = 0
        for index in range(start, len(tokens)):
            text = tokens[index][0]
            depth += (text == "(") - (text == ")")
            self._spend(1)
            if depth <= 0:
                return (arguments, index + 1) if index > start else ([], start)
            if text == "," and depth == 1:
                arguments.append([])
            elif index > start:
                arguments[-1].append(tokens[index])
        return [], start

    def _substitute(
        self, macro: Macro, arguments: list[list[Token]], at: int, hidden: frozenset[str], depth: int
    ) -> list[Token]:
        values: dict[str, list[Token]] = {}
        for position, name in enumerate(macro.parameters or ()):
            given = arguments[position:] if name.endswith("...") else arguments[position : position + 1]
            joined = [token for argument in given for token in ((",", at), *argument)][1:]
            values[name.removesuffix("...") or "__VA_ARGS__"] = joined
        body = _tokens(macro.body)
        result: list[Token] = []
        for before, text, after in zip(("", *body), body, (*body[1:], ""), strict=False):
            if text in ("#", "##"):
                continue
            value = values.get(text, [(text, at)])
            if before == "#":
                value = [(f'"{"".join(word for word, _ in value[:9] if word.isidentifier())}"', at)]
            elif text in values and "##" not in (before, after):
                if len(value) > _LONG_ARGUMENT:
                    # Dispatch macros repeat a lambda for each dtype, and they nest. One copy is enough to check.
                    values[text] = [("0", at)] if value[-1][0] == "}" else value
                value = self._expand(value, hidden, depth + 1)
            if before == "##" and result and value and result[-1][0] != ",":
                self._spend(len(result[-1][0]))
                value = [(result.pop()[0] + value[0][0], at), *value[1:]]
            self._spend(len(value) + 1)
            result += value
        return result


@lru_cache(maxsize=1024)
def _tokens(body: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(body))
