"""A prefilter for substring search: find which of several hundred patterns occur in a block of a log.

The block is cut into 8-byte words once. A pattern can start at any of 8 alignments to those words, so it is cut
into words in 8 ways. If the pattern occurs in the block, then for one of its alignments all its whole words are
among the block's. Only patterns that pass this test get a real search.

The test must never reject a pattern that occurs. A pattern shorter than 15 bytes has an alignment with no whole
word, so it always passes and costs a search in every block.
"""

from array import array
from collections.abc import Iterable

_WORD = 8


def _words(text: bytes) -> "array[int]":
    return array("Q", text[: len(text) // _WORD * _WORD])


class Sieve:
    """A set of patterns, prepared once for testing against many blocks."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        self._short: set[bytes] = set()
        # Each pattern with its words in one alignment, by the first of those words.
        self._by_first: dict[int, list[tuple[bytes, array[int]]]] = {}
        self._wanted: set[int] = set()
        for text in texts:
            for shift in range(_WORD):
                if words := _words(text[shift:]):
                    self._by_first.setdefault(words[0], []).append((text, words))
                    self._wanted.update(words)
                else:
                    self._short.add(text)

    def found_in(self, block: bytes) -> set[bytes]:
        seen = self._wanted.intersection(_words(block))
        candidates = (each for first in seen for each in self._by_first.get(first, ()))
        passed = {text for text, words in candidates if seen.issuperset(words)}
        return {text for text in passed | self._short if text in block}
