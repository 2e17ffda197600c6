"""Put a sweep's values into the script of a shell's -c, so that each stays one piece of text.

A value that means anything to a shell is assigned to a variable at the script's start, and its placeholder becomes a
use of that variable. A shell never runs what a variable holds. So the script's syntax tree only decides which quotes
the variable needs, and a mistake in reading the script cannot turn a value into code.
"""

import os
import re
import shlex
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from gpupin.base.errors import bad_usage

if TYPE_CHECKING:
    from tree_sitter import Node

POSIX_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh", "mksh")
SHELLS = (*POSIX_SHELLS, "csh", "tcsh", "fish")

_PLAIN = re.compile(r"[\w@%+:,./-][\w@%+=:,./-]*", re.ASCII)
_HERE_DOCUMENT = re.compile(r"""<<-?\s*['"\\]?([\w.-]+)""")
# How to use a variable inside each kind of syntax node. In any other, it needs double quotes of its own.
_USES = {"string": "{}", "heredoc_body": "{}", "raw_string": "'\"{}\"'", "ansi_c_string": "'\"{}\"$'"}
_UNQUOTED_AGAIN = ("command_substitution", "process_substitution", "expansion")


class Piece(NamedTuple):
    text: str
    name: str | None = None  # of the placeholder, if the text is a value


class Script(NamedTuple):
    shell: str
    position: int  # among the command's words
    is_text: bool  # that word is the script itself, as after -c, and not the name of its file


def joined(pieces: Sequence[Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def script_of(words: Sequence[str], at: int) -> Script | None:
    """The script of the shell that `words[at]` names. None if it reads one from stdin."""
    position, is_text = at + 1, False
    while position < len(words) and re.fullmatch(r"[-+][\w-]*", option := words[position]):
        position += 1
        if option in ("-", "--"):
            break
        if option.startswith("--"):
            is_text |= option == "--command"
            position += option in ("--rcfile", "--init-file")
        else:
            is_text |= "c" in option
            position += option.lower().count("o")  # each takes a value, as in `-euo pipefail`
    return Script(os.path.basename(words[at]), position, is_text) if position < len(words) else None


def find_script(words: Sequence[str]) -> Script | None:
    """The text that the command gives to a shell's -c. Any program may come before the shell, as `docker run` does."""
    shells = (at for at, word in enumerate(words) if os.path.basename(word) in SHELLS)
    return next((script for at in shells if (script := script_of(words, at)) and script.is_text), None)


def fill_script(pieces: Sequence[Piece], shell: str) -> str:
    if all(_is_harmless(pieces, index) for index in range(len(pieces))):
        return joined(pieces)
    variables: dict[str, str] = {}  # by their values
    filled = []
    uses = _uses(tuple(None if piece.name else piece.text for piece in pieces))
    for index, (piece, use) in enumerate(zip(pieces, uses, strict=True)):
        can_quote = use is not None and shell in POSIX_SHELLS
        if _is_harmless(pieces, index) or (not can_quote and _is_plain(piece.text, pieces)):
            filled.append(piece.text)
        elif use and can_quote:
            variable = variables.setdefault(piece.text, f"gpupin_value{len(variables) + 1}")
            filled.append(use.format(f"${{{variable}}}"))
        else:
            raise bad_usage(
                f"{shell} could read the value {piece.text[:80]!r} as code, where its script has {{{piece.name}}}",
                f"""the value as an argument, as in bash -c '... "$1"' bash {{{piece.name}}}""",
            )
    assignments = (f"{variable}={shlex.quote(value)}; " for value, variable in variables.items())
    return "".join([*assignments, *filled])


def _is_harmless(pieces: Sequence[Piece], index: int) -> bool:
    """Even a plain value would lengthen the name in `$x{n}`, or be the descriptor in `{n}>file`."""
    if not pieces[index].name:
        return True
    before, piece, after = pieces[index - 1 : index + 2]
    would_merge = re.search(r"\$\w+\Z", before.text) or after.text.startswith(("<", ">"))
    return _is_plain(piece.text, pieces) and not would_merge


def _is_plain(value: str, pieces: Sequence[Piece]) -> bool:
    """A word that ends one of the script's here-documents is not."""
    ends = (end for piece in pieces if not piece.name for end in _HERE_DOCUMENT.findall(piece.text))
    return bool(_PLAIN.fullmatch(value)) and value not in ends


def parse(script: str) -> "Node":
    import tree_sitter_bash  # imported late, because most commands need no parser and must start fast
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language())).parse(os.fsencode(script)).root_node


def text_of(node: "Node") -> str:
    return os.fsdecode(node.text or b"")


@cache
def _uses(template: tuple[str | None, ...]) -> list[str | None]:
    """For each gap in the template: how to write a variable there, or None where that cannot be done."""
    parts = ["value" if text is None else text for text in template]
    root, offset = parse("".join(parts)), 0
    uses = []
    for index, part in enumerate(parts):
        is_gap = template[index] is None
        is_escaped = is_gap and re.search(r"(?<!\\)(\\\\)*\\\Z", parts[index - 1])
        use = _use_at(root, offset) if is_gap else None
        uses.append(None if is_escaped and use != _USES["raw_string"] else use)
        offset += len(os.fsencode(part))
    return uses


def _use_at(root: "Node", offset: int) -> str | None:
    use, node = None, root.descendant_for_byte_range(offset, offset + 1)
    while node:
        if _is_read_again(node, offset):
            return None
        if use is None and (node.type in _USES or node.type in _UNQUOTED_AGAIN):
            use = _USES.get(node.type, '"{}"')
        node = node.parent
    return use or '"{}"'


def _is_read_again(node: "Node", offset: int) -> bool:
    """Whether a variable at that offset would be evaluated as code, or would not be expanded at all."""
    if node.type == "command":
        words = [child for child in node.named_children if not child.type.endswith("redirect")]
        inner = find_script([text_of(word) for word in words])
        return inner is not None and offset in range(*words[inner.position].byte_range)
    if node.type == "heredoc_body" and node.parent:
        starts = (text_of(child) for child in node.parent.children if child.type == "heredoc_start")
        return any(re.search(r"""['"\\]""", start) for start in starts)
    is_arithmetic = node.type == "arithmetic_expansion" or any(child.type == "((" for child in node.children)
    return is_arithmetic or node.type == "ERROR"
