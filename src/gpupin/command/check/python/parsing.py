"""Parse as much of a Python file or a notebook as can be parsed."""

import ast
import re
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from gpupin.base.units import MIB
from gpupin.command import ipynb
from gpupin.command.check.source import CannotCheck, Source

_MAX_REPAIRS = 20
_MAX_CODE = 2 * MIB
_MAX_TOKENS = 250_000  # parsing and checking need up to 900 bytes for each
_TOKEN = re.compile(r"\w+|[^\w \t]")
_SETS_VARIABLE = re.compile(r"%(?:set_)?env\s+(\w+)\s*[= ]\s*(.*)")
_MAGIC = re.compile(r"(\s*)(?:\w+\s*=\s*)?([%!][\w%./].*|[\w.]+\?\??\s*$)")
_RUNS_PYTHON = re.compile(r"%%(time|capture|prun|writefile\s+\S+\.py)")
_RUNS_SHELL = re.compile(r"%%(bash|sh|script\s+(ba)?sh|writefile\s+\S+\.(sh|sbatch))\b")


def parse(source: Source) -> tuple[ast.Module, list[int]]:
    """Return the syntax tree, and the lines that were replaced by stand-ins because of syntax errors."""
    if len(source.text) > _MAX_TOKENS and any(islice(_TOKEN.finditer(source.text), _MAX_TOKENS, None)):
        raise CannotCheck(f"it has more than {_MAX_TOKENS:,} words, symbols and lines, the limit for python")
    lines = source.text.encode(errors="replace").decode().split("\n")
    if source.cells:
        lines = list(map(_as_python, lines))
    # `Source.text` has a space for the CR of a CRLF, which would break a line continuation.
    lines = [line.replace("\\ ", "\\") if line.endswith("\\ ") else line for line in lines]
    dropped: list[int] = []
    while len(dropped) <= _MAX_REPAIRS:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _parse("\n".join(lines)), sorted(set(dropped))
        except SyntaxError as error:
            dropped.append(number := min(error.lineno or 1, len(lines)))
            line = lines[number - 1]
            indent = line[: len(line) - len(line.lstrip())]
            stand_in = f"{indent}if 1:" if line.rstrip().endswith(":") else f"{indent}pass"
            lines[number - 1] = "" if stand_in == line else stand_in
        except (RecursionError, MemoryError):
            raise CannotCheck("it nests too deep for Python's parser") from None
        except ValueError:
            raise CannotCheck("it is not text") from None
    raise CannotCheck(f"it has too many syntax errors, the first on line {min(dropped)}")


def _parse(text: str) -> ast.Module:
    if sys.version_info >= (3, 11):
        return ast.parse(text)
    # Python 3.10's parser does not limit a tree's depth, and would overflow a stack of the usual size.
    usual = threading.stack_size(512 * MIB)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(ast.parse, text).result()
    finally:
        threading.stack_size(usual)


def _as_python(line: str) -> str:
    """Translate a line that has an IPython magic or a shell escape into plain Python."""
    if not (magic := _MAGIC.match(line)):
        return line
    if sets := _SETS_VARIABLE.match(magic[2]):
        return f"{magic[1]}os.environ[{sets[1]!r}] = {sets[2].strip()!r}"
    return magic[1] + (re.sub(r"^%time(it)?\s+", "", magic[2]) if re.match(r"%time\s", magic[2]) else "pass")


def split_notebook(path: str, data: bytes) -> tuple[Source, Source]:
    """Return a notebook's Python code and its shell commands, as two sources with the same line numbers."""
    try:
        code = {number: cell.source for number, cell in enumerate(ipynb.cells(data), 1) if cell.is_code}
    except ValueError as error:
        raise CannotCheck(str(error)) from None
    if sum(map(len, code.values())) > _MAX_CODE:
        raise CannotCheck("its code is larger than 2 MiB")
    python: list[str] = []
    shell: list[str] = []
    cells = []
    for number, source in code.items():
        lines = source.splitlines()
        cells.append((len(python) + 1, number))
        first, blank = lines[0] if lines else "", [""] * len(lines)
        if _RUNS_SHELL.match(first):
            python, shell = python + blank, [*shell, "", *lines[1:]]
        elif first.startswith("%%") and not _RUNS_PYTHON.match(first):
            python, shell = python + blank, shell + blank
        else:
            python += lines
            shell += (line.replace("!", " ", 1) if line.lstrip().startswith("!") else "" for line in lines)
    texts = ["\n".join(lines).encode(errors="replace") for lines in (python, shell)]
    return Source(path, texts[0], cells), Source(path, texts[1], cells)
