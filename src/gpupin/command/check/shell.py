"""The rules for shell and sbatch scripts.

Regular expressions find the candidates. tree-sitter's syntax tree then tells real assignments from comments and
messages. The "mask" is CUDA_VISIBLE_DEVICES.
"""

import re
from collections.abc import Iterator

from tree_sitter import Node

from gpupin.base.variables import MASK
from gpupin.command.check.python.masks import REPLACED
from gpupin.command.check.python.ranks import ACROSS_NODES, GLOBAL_RANKS
from gpupin.command.check.source import Problem, Source
from gpupin.command.shell import parse

_SETS = re.compile(rf"(?<![\w{{])({MASK}|LOCAL_RANK)=((?:\"[^\"\n]*\"|\$\([^\n]{{0,400}}\)|[^\s;&|])*)")
_READS = re.compile(rf"\$\{{?{MASK}\b|-v\s+{MASK}\b|printenv\s+{MASK}|\$\{{?SLURM_(?:JOB|STEP)_GPUS")
_NAMED = re.compile(r"\b(\w+)=|\bfor\s+(\w+)\s+in\b|\bread\s+(?:-\w+\s+)*(\w+)")
_GLOBAL_RANK = re.compile(rf"\"?\$\{{?({'|'.join(GLOBAL_RANKS)})(:?-\d+)?\}}?\"?")
_RANK_FLAG = re.compile(rf"--local[-_]rank[= ]({_GLOBAL_RANK.pattern})(?![^\s;&|])")
_ARITHMETIC = re.compile(rf"\(\([^()\n]{{0,200}}\b(?<!#){MASK}\b(?![:/%#])")
_PASSES_VARIABLES = re.compile(
    r"(\S*/)?(env|srun|mpirun|sudo|nohup|time|exec|export|eval|(ba)?sh\s+-c)\s(?!.{0,200}\b(docker|podman|echo)\b)"
)


def check(source: Source) -> Iterator[Problem]:
    if MASK not in source.text and "LOCAL_RANK" not in source.text and "--local" not in source.text:
        return
    # Non-ASCII characters become `?`, so that byte offsets equal text offsets. `Source.text` has a space for the CR
    # of a CRLF, which would break a line continuation.
    text = source.text.encode("ascii", "replace").decode().replace("\\ \n", " \\\n")
    root = parse(text)
    derived = _derived_from_mask(text)
    for match in _SETS.finditer(text):
        path = _path(root, match.start())
        if not _assigns(path, text):
            continue
        name, value = match.groups()
        if _GLOBAL_RANK.fullmatch(value):
            yield Problem("global-rank-as-device", source, *source.position(match.start(2)), ACROSS_NODES)
        elif name == MASK and not _is_harmless(value, _conditions(path, text), derived):
            yield Problem("mask-overwritten", source, *source.position(match.start()), REPLACED)
    for match in _RANK_FLAG.finditer(text):
        if _path(root, match.start())[-1].type == "word":
            yield Problem("global-rank-as-device", source, *source.position(match.start(1)), ACROSS_NODES)
    for match in _ARITHMETIC.finditer(text):
        if _path(root, match.start())[-1].type not in ("comment", "string_content"):
            message = f"{MASK} can hold a list, or UUIDs"
            yield Problem("mask-parsed-as-int", source, *source.position(match.start()), message)


def _is_harmless(value: str, conditions: Iterator[str], derived: re.Pattern[str]) -> bool:
    """Whether an assignment hides all GPUs, or depends on the old mask through its value or a condition."""
    return value.strip("\"'") in ("", "-1") or any(map(derived.search, (value, *conditions)))


def _derived_from_mask(text: str) -> re.Pattern[str]:
    """Return a pattern for text that reads the old mask, directly or through up to three other variables."""
    code = [line for line in text.split("\n") if not line.lstrip().startswith("#")]
    reads = _READS
    for _ in range(3):
        lines = filter(reads.search, code)
        names = {name for line in lines for found in _NAMED.findall(line) for name in found if name} - {"IFS"}
        reads = re.compile(rf"{_READS.pattern}|\$\{{?(?:{'|'.join([MASK, *sorted(names)[:200]])})\b")
    return reads


def _path(root: Node, offset: int) -> list[Node]:
    """Return the syntax nodes from the root down to the leaf at `offset`."""
    path, leaf = [root], root.descendant_for_byte_range(offset, offset + 1)
    while leaf and len(path) < 200 and (child := path[-1].child_with_descendant(leaf)):
        path.append(child)
        if child == leaf:
            return path
    return [*path, leaf or root]


def _assigns(path: list[Node], text: str) -> bool:
    """Whether the text at the end of `path` sets a variable, and is not a comment, message or here-document."""
    if path[-1].type == "variable_name":
        return True
    command = next((node for node in reversed(path[-4:]) if node.type.endswith("command")), None)
    if not command or path[-1].type == "comment":
        return False
    end = max(path[-1].start_byte, command.start_byte) + 1
    return bool(_PASSES_VARIABLES.match(text, command.start_byte, end))


def _conditions(path: list[Node], text: str) -> Iterator[str]:
    """Yield the text of each test that decides whether the last node of `path` runs."""
    for node in path[:-1]:
        if node.type in ("if_statement", "elif_clause", "case_statement"):
            statement = text[node.start_byte : min(node.end_byte, node.start_byte + 2000)]
            yield re.split(r"\b(?:then|in)\b", statement)[0]
        elif node.type == "list" and node.children[0].end_byte <= path[-1].start_byte:
            end = node.children[0].end_byte
            before = text[max(node.start_byte, end - 2000) : end]
            yield before if re.search(r"\[|\btest\b", before) else ""
