"""Split a file's expanded code into functions, and read each function's signature.

A real parse would need the build's headers, so this pass pairs the braces and then walks the punctuation outside
function bodies. The text before a `{` decides what it opens: a namespace or a class, which is entered; an
initialiser, which is skipped; or a function body, which is recorded. Device-only functions are left out.

Code that is not understood must not pass as clean. An unpaired brace, or a launch outside any recognised function,
is recorded so that the file is listed as not fully checked.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property

from gpupin.command.check.cpp.lexing import MAX_NESTING, Unit
from gpupin.command.check.cpp.macros import Expansion
from gpupin.command.check.cpp.syntax import Parameter, Tree, descendants
from gpupin.command.check.source import CannotCheck

_MAX_HEAD = 16 << 10
CHEVRONS = re.compile(r"<<(?<!operator<<)(?<!operator <<)\s*<")
_BRACE = re.compile(r"[{}]")
_PUNCTUATION = re.compile(r"[{}();]")
_SCOPE = re.compile(r"\b(namespace|class|struct|union|extern)\b")
_ANGLED = re.compile(r"<[^<>;]*>")
_LEADING = re.compile(
    r"\s*(?:[A-Z_0-9]+\s*\((?:[^()]|\([^()]*\))*\)(?=\s*\w[^(]*\()|(?:public|private|protected)\s*:)|\s+"
)
_NAME = re.compile(r"(?<!\w)((?:\w+\s*::\s*){0,9})(operator\s*\(\s*\)|operator[^\w\s(]+|~?\w+)\s*\(")
_NOT_A_NAME = re.compile(r"__\w+__|decltype|alignas|noexcept|requires|sizeof|void|bool|int|static_assert")
_ATTRIBUTE = re.compile(
    r"__(?:attribute__|declspec)\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\[\[[^\[\]]*\]\]"
)
_MEMBER_INITIALIZER = re.compile(r"[:,]\s*\w+\s*$")
_ON_DEVICE = re.compile(r"\b__(global|device)__\b")
GUARD_TYPE = r"\w*(CUDA|Cuda|Device|HIP|GPU)(Stream)?Guard\w*"
_GUARD_ALIAS = re.compile(rf"using\s+(\w+)\s*=[\w\s:]{{1,80}}{GUARD_TYPE}\s*$")
_GUARD_DECLARED = re.compile(rf"\b{GUARD_TYPE}[\s>]+\w+\s*$")
_TENSOR = re.compile(
    r"(?<![\w:])(?:const)?(?:(?:::)?(?:at|torch)::(?:autograd::)?)?(?:Tensor|Variable)(?:List)?\b"
)


@dataclass(eq=False)
class Function:
    """A function, a bound lambda, or a statement outside any function. Its offsets are in the expansion."""

    unit: Unit
    expansion: Expansion
    name: str
    at: int  # the offset of the name
    start: int  # the offset of the body's opening brace
    end: int
    head: str = ""
    scopes: tuple[str, ...] = ()
    private: bool = False  # static, or in an anonymous namespace
    parameters: list[Parameter] = field(default_factory=list)

    @property
    def body(self) -> str:
        return self.expansion.text[self.start : self.end]

    @cached_property
    def takes_tensors(self) -> bool:
        return any(_TENSOR.search(kind.replace("const", " ")) for kind, _ in self.parameters)


class Outline:
    def __init__(self, unit: Unit, expansion: Expansion) -> None:
        self.functions: list[Function] = []  # those that run on the host
        self.statements: list[Function] = []  # outside any function: calls, prototypes and method tables
        self.classes: set[str] = set()
        self.guards: set[str] = set()  # aliases of a guard, classes that hold one, functions that return one
        self.unmatched: int | None = None  # a brace without its partner
        self.stray: int | None = None  # a launch in what was not recognised as a function
        self._unit, self._expansion, self._text = unit, expansion, expansion.text
        self._scopes: list[tuple[str, list[str]]] = []  # kinds and names
        self._walk(self._pair_braces())

    def _pair_braces(self) -> dict[int, int]:
        ends, opened = {}, []
        for brace in _BRACE.finditer(self._text):
            if brace[0] == "{":
                opened.append(brace.start())
                if len(opened) > MAX_NESTING:
                    raise CannotCheck(f"its braces nest more than {MAX_NESTING} deep")
            elif opened:
                ends[opened.pop()] = brace.end()
            else:
                self.unmatched = brace.start()
        for start in opened:
            self.unmatched = start
            closing = self._text.find("\n}", start)  # a brace in the first column probably ends the function
            ends[start] = closing + 2 if closing >= 0 else len(self._text)
        return ends

    def _walk(self, ends: dict[int, int]) -> None:
        text = self._text
        # `head` is where the current declaration starts, and `tail` is just after its last parenthesis.
        head = tail = position = depth = 0
        while mark := _PUNCTUATION.search(text, position):
            at, position = mark.span()
            if mark[0] in "()":
                depth, tail = max(0, depth + (1 if mark[0] == "(" else -1)), position
                continue
            if mark[0] == ";" and text.find("Guard", max(head, at - 200), at) >= 0:
                self._note_guard(text[max(head, at - 200) : at])
            if mark[0] == ";" and (tail > head or text.find("METH_", head, at) >= 0):
                self.statements.append(Function(self._unit, self._expansion, "", head, head, position))
            elif mark[0] == "}":
                del self._scopes[-1:]
            elif mark[0] == "{":
                last = _without_templates(text[max(tail, at - 2000) : at])
                if not depth and (scope := _SCOPE.search(last)) and "=" not in last.partition(":")[0]:
                    self._enter(scope[1], last[scope.end() :])
                elif depth or tail == head or last.rstrip().endswith("=") or _initializes(last):
                    position = ends[at]
                    self._pass_over(at, at if depth else position)
                    tail = position if tail > head else tail
                    continue
                else:
                    position = ends[at]
                    self._add(max(head, at - _MAX_HEAD), at, position)
            head, tail, depth = position, position, 0

    def _note_guard(self, statement: str) -> None:
        if alias := _GUARD_ALIAS.search(statement):
            self.guards.add(alias[1])
        elif self._in_class() and _GUARD_DECLARED.search(statement):
            self.guards.update(self._scopes[-1][1])

    def _in_class(self) -> bool:
        return bool(self._scopes) and self._scopes[-1][0] in ("class", "struct")

    def _pass_over(self, start: int, end: int) -> None:
        if launch := CHEVRONS.search(self._text, start, end):
            self.stray = launch.start()

    def _enter(self, kind: str, rest: str) -> None:
        words = re.findall(r"\w+", re.split(r"<|(?<!:):(?!:)|\bfinal\b", rest)[0])
        if kind in ("class", "struct", "union"):
            self.classes.update(words := words[-1:])
        self._scopes.append((kind, [] if kind == "extern" else words))

    def _add(self, start: int, body: int, end: int) -> None:
        while leading := _LEADING.match(self._text, start, body):  # such as a macro without a semicolon
            start = leading.end()
        head = self._text[start:body]
        if _ON_DEVICE.search(head) and "__host__" not in head:
            return
        if not (named := name_in(head)):
            self._pass_over(body, end)
            return
        scopes = [name for _, names in self._scopes for name in names]
        scopes += re.findall(r"\w+", named[1])
        if "Guard" in head and _GUARD_DECLARED.search(head[: named.end(2)][-200:]):
            self.guards.add(named[2])
        private = ("namespace", []) in self._scopes or (not self._in_class() and "static" in head.split())
        # The parameters are parsed alone, so that unknown macros before the name cannot mislead the parser.
        tree = Tree(f"void f{head[named.end() - 1 :]}{{}}")
        parameters = tree.parameters(next(descendants(tree.root, "parameter_list", 4), None))
        name, at = "".join(named[2].split()), start + named.start(2)
        function = Function(
            self._unit, self._expansion, name, at, body, end, head, tuple(scopes), private, parameters
        )
        self.functions.append(function)


def name_in(head: str) -> re.Match[str] | None:
    """Match the qualifiers (group 1) and the name (group 2) that a signature declares."""
    head = _ATTRIBUTE.sub(lambda match: " " * len(match[0]), head)
    names = _NAME.finditer(_without_templates(head))
    return next((match for match in names if not _NOT_A_NAME.fullmatch(match[2])), None)


def _without_templates(text: str) -> str:
    for _ in range(8):
        if "<" in text:
            text = _ANGLED.sub(lambda match: " " * len(match[0]), text)
    return text


def _initializes(last: str) -> bool:
    """Whether a `{` after this text opens a member's initialiser in a constructor, and not the body."""
    return "::" not in last and bool(_MEMBER_INITIALIZER.search(last))
