"""Find given identifiers in C++ code quickly. Tokenising all of the code would take most of a check's time."""

import re
from collections.abc import Collection, Iterator

_TO_SPACES = {code: " " for code in range(128) if not (chr(code).isalnum() or chr(code) == "_")}
_WORD = re.compile(r"\w+")
_FEW = 30


def words_in(code: str) -> set[str]:
    return set(code.translate(_TO_SPACES).split())


def occurrences_of(words: Collection[str], code: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and the text of each occurrence of `words` outside string literals, in order."""
    if len(words) > _FEW:
        found = [(match.start(), match[0]) for match in _WORD.finditer(code) if match[0] in words]
    else:
        spaced = f" {code.translate(_TO_SPACES)} "
        found = sorted((at, word) for word in words for at in _find_all(f" {word} ", spaced))
    quotes = done = 0
    for at, word in found:
        quotes, done = quotes + code.count('"', done, at), at
        if quotes % 2 == 0:
            yield at, word


def _find_all(piece: str, text: str) -> Iterator[int]:
    at = -1
    while (at := text.find(piece, at + 1)) >= 0:
        yield at
