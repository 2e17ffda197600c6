"""Turn the signs in the table of causes into patterns.

Signs are matched against "squeezed" text: lower case, with all white space removed, so that a hard wrap cannot hide
one.
"""

import re
from functools import cache
from string import ascii_lowercase, ascii_uppercase, whitespace
from typing import Literal, NamedTuple

from gpupin.command.explain.causes import CAUSES

Weight = Literal["signs", "warnings", "fallout"]

_LOWER = bytes.maketrans(ascii_uppercase.encode(), ascii_lowercase.encode())
_WILDCARD = re.compile(rb"(\.\.\.|\*)")
_STANDS_FOR = {b"...": rb".{0,300}?", b"*": rb"[\w.]{0,80}?"}


class Sign(NamedTuple):
    cause: str
    weight: Weight
    text: str
    frames: tuple[str, ...] = ()  # if there are any, the traceback above the sign must hold one

    @property
    def key(self) -> bytes:
        """The longest part that has no wildcard."""
        return max(_WILDCARD.split(squeeze(self.text.encode())), key=len)


def all_signs() -> list[Sign]:
    weights: tuple[Weight, ...] = ("signs", "warnings", "fallout")
    signs: list[Sign] = []
    for cause in CAUSES.values():
        signs += (Sign(cause.id, weight, text) for weight in weights for text in getattr(cause, weight))
        for errors, frames, vague in cause.traced:
            signs += (Sign(cause.id, "fallout" if vague else "signs", error, frames) for error in errors)
    return signs


def squeeze(text: bytes) -> bytes:
    return text.translate(_LOWER, whitespace.encode())


@cache
def pattern(sign: str, squeezed: bool = True) -> re.Pattern[bytes]:
    """Return the pattern for squeezed text, or else for text in lower case that still has its white space."""
    between = b"" if squeezed else rb"\s{0,200}"
    atoms = []
    for part in _WILDCARD.split(squeeze(sign.encode())):
        if part in _STANDS_FOR:
            atoms.append(_STANDS_FOR[part])
        else:
            atoms += (re.escape(bytes([byte])) for byte in part)
    return re.compile(between.join(atoms), re.DOTALL)


def holds_any(text: bytes, signs: tuple[str, ...]) -> bool:
    squeezed = squeeze(text)
    return any(pattern(sign).search(squeezed) for sign in signs)


def has_word(text: bytes, choices: str) -> bool:
    """Whether the text has one of these signs as whole words. `|` divides them."""
    text, squeezed = text.lower(), squeeze(text)
    for sign in choices.split("|"):
        if all(part in squeezed for part in _WILDCARD.split(squeeze(sign.encode()))[::2]):
            before = rb"(?<![\w-])" * sign[0].isalnum()
            after = rb"(?![\w-])" * sign[-1].isalnum()
            if re.search(before + pattern(sign, squeezed=False).pattern + after, text, re.DOTALL):
                return True
    return False
