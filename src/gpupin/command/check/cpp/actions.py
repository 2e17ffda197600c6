"""List a function's actions: its device guards, its GPU work, and the calls that may lead to either.

Only identifiers that `api` or the program knows are visited, and the syntax tree around each one decides what it
does. Kernel launches are found in the text, so that a parse error cannot hide them.

Actions must be listed in the order in which they run, and a guard must say where its scope ends, because `graph`
uses both to decide what is guarded. Offsets in an action are in the file's expansion.
"""

import re
from collections.abc import Container, Iterator
from functools import cached_property
from typing import NamedTuple

from tree_sitter import Node

from gpupin.command.check.cpp.api import Kind, bare_cuda_texts, kind_of, library_launches
from gpupin.command.check.cpp.outline import CHEVRONS, Function
from gpupin.command.check.cpp.syntax import Tree, Use
from gpupin.command.check.cpp.words import occurrences_of, words_in


class Call(NamedTuple):
    """A call to a function, or only a mention of it, as when it is passed to another function."""

    name: str
    scope: str = ""
    receiver: str | None = None  # for a method: its object's type, or "" if that is not known
    arity: int | None = None
    outer: str = ""  # the qualifier before `scope`: `a` in `a::b::f`


class Action(NamedTuple):
    kind: Kind
    what: str
    at: int
    statement: tuple[int, int]  # the span of the body's top-level statement that contains the action
    until: int = 0  # for a guard, the offset at which its scope ends
    call: Call | None = None
    passed_to: str = ""  # if the action is in a callback, the function that receives the callback


_WORK = (Kind.LAUNCH, Kind.STREAM, Kind.ALLOCATION)
_VARIABLE = re.compile(r"\b(\w+)(?:\s*<[^;(){}]{0,200}>[\s&*]*|[\s&*]+)(\w+)\s*(?=[=;({:,)])")
NAMED_LAMBDA = re.compile(r"(?:const\s+)?auto\s+(\w+)\s*=\s*\[")
_KEYWORDS = {"return", "else", "new", "case", "throw", "do", "struct", "class", "typename", "template"}
_MAKES_TENSORS = re.compile(
    r"device|Device|TensorOptions|to|empty\w*|zeros\w*|ones\w*|full\w*|rand\w*|arange|tensor"
)
_CURRENT = re.compile(r"[({]\s*(?:-1|[\w:]*(?:kCUDA|current_device\s*\(\s*\)))\s*[)}]")
_ARMS = r"\s*(?:\.\s*(?:set_device|reset_device|set_index|emplace)\s*\(|=(?!=))"


class Body:
    def __init__(self, function: Function, known: Container[str], guards: Container[str]) -> None:
        self._function, self._known, self._guards = function, known, guards
        self._text = function.body

    @cached_property
    def _tree(self) -> Tree:
        return Tree(self._text)

    @cached_property
    def _variables(self) -> dict[str, str]:
        """Map each parameter and local variable to the last identifier of its type."""
        found = {name: kind for kind, name in _VARIABLE.findall(self._text) if kind not in _KEYWORDS}
        for kind, name in self._function.parameters:
            found[name] = "".join(re.findall(r"\w+", kind.removeprefix("const").partition("<")[0])[-1:])
        return found

    def actions(self) -> list[Action]:
        text = self._text
        wanted = {
            word for word in words_in(text) if word in self._known or word in self._guards or kind_of(word)
        }
        actions: list[Action] = []
        for at, word in occurrences_of(wanted, text):
            actions += self._word(word, at, self._tree.go_to(at))
        # These are found in the text, so that a parse error cannot hide them.
        for match in CHEVRONS.finditer(text):
            actions += self._launch(match)
        for match in library_launches(text):
            self._tree.go_to(match.start())
            actions.append(self._action(Kind.LAUNCH, "".join(match[0].split()), match.start()))
        for match in bare_cuda_texts(text):
            self._tree.go_to(match.start())
            actions.append(self._action(Kind.BARE_CUDA, match[1], match.start(1)))
        runs_at = {
            start: self._runs_at(start, end) for start, end in {action.statement for action in actions}
        }
        return sorted(actions, key=lambda action: (runs_at[action.statement[0]] or action.at, action.at))

    def _runs_at(self, start: int, end: int) -> int | None:
        """If this statement stores a lambda in a variable, return the variable's first use, where the lambda runs."""
        text = self._function.expansion.text
        if not (named := NAMED_LAMBDA.match(text, start)):
            return None
        used = re.compile(rf"\b{named[1]}\b").search(text, end, min(end + 20_000, self._function.end))
        return used.start() if used else None

    def _action(self, kind: Kind, what: str, at: int, until: int = 0, call: Call | None = None) -> Action:
        path, base = self._tree.path, self._function.start
        statement = path[2] if len(path) > 2 and path[1].type == "compound_statement" else path[0]
        span = base + statement.start_byte, base + statement.end_byte
        taker = self._callback_receiver(mentioned=call is not None and call.arity is None)
        return Action(kind, what, base + at, span, base + until, call, taker)

    def _after(self, node: Node) -> str:
        return self._text[node.end_byte : node.end_byte + 200].lstrip()

    def _callback_receiver(self, mentioned: bool) -> str:
        """Return the function that receives the current node as a callback or inside one, or "" if none does."""
        path = self._tree.path[-60:]
        for depth in range(len(path) - 1, 0, -1):
            mentioned |= path[depth].type == "lambda_expression"
            passed = mentioned and path[depth].type.endswith("argument_list")
            if passed and (name := _last_name(self._tree.of(path[depth - 1].child(0)))) in self._known:
                return name
        return ""

    def _word(self, name: str, at: int, use: Use) -> Iterator[Action]:
        kind, arguments = Kind.GUARD if name in self._guards else kind_of(name), _arguments(use)
        member = use.node.type == "field_expression"
        if kind is Kind.GUARD and (until := self._guard_end(name, use)):
            yield self._action(kind, name, at, until)
        elif kind is Kind.BARE_CUDA and self._allocates(use, arguments):
            yield self._action(kind, "".join(self._tree.of(use.node).split()), at)
        elif kind is Kind.SET_DEVICE and arguments and not member:
            yield self._action(kind, name, at, len(self._text))
        elif kind in _WORK and name not in self._known and arguments is not None:
            indexed = kind is Kind.STREAM and arguments and name.endswith("Stream") and "THC" not in name
            indexed = indexed and not _CURRENT.match(self._text, use.node.end_byte)
            yield self._action(Kind.OWN_STREAM if indexed else kind, name, at)
        elif name in self._known and (call := self._call(name, at, use, arguments)):
            yield self._action(Kind.CALL, name, at, call=call)

    def _call(self, name: str, at: int, use: Use, arguments: list[Node] | None) -> Call | None:
        prefix = self._text[max(use.node.start_byte, at - 200) : at]
        after = self._text[at + len(name) : at + 300]
        if re.match(r"\s*(<[^;(){}]*>\s*)?::\s*apply\b", after):  # of an autograd Function
            return Call("forward", name)
        if re.match(r"\s*(::|[&*]|<<\s*<|<[^;(){}]*\bk?CPU\b)", after):
            return None
        arity = None if arguments is None else len(arguments)
        if use.node.type == "field_expression":
            owner = re.search(r"(?<![\w.>])(\w+)\s*\.\s*(template\s+)?$", prefix)
            receiver = self._variables.get(owner[1], "") if owner else ""
            return None if arity is None else Call(name, "", receiver, arity)
        scope = re.search(r"(\w+)\s*(<.*>\s*)?::\s*(template\s+)?$", prefix, re.DOTALL)
        if not scope and name in self._variables:
            return None
        if use.above[-1].type == "declaration" and (made := use.above[-1].child_by_field_name("declarator")):
            given = made.child_by_field_name("value") or made.child_by_field_name("parameters")
            arity = 0
            if given is not None:
                arity = given.named_child_count if given.type.endswith("_list") else -1
        return Call(name, scope[1] if scope else "", None, arity)

    def _guard_end(self, name: str, use: Use) -> int:
        """Return the offset at which a guard's scope ends.

        The result is 0 for a guard that protects nothing: an unnamed temporary, or one that is never given a device
        other than the current one.
        """
        above = list(reversed(use.above))
        block = next((node for node in above if node.type == "compound_statement"), self._tree.root)
        if name.isupper() and self._after(use.node).startswith("("):  # a macro whose definition was not found
            return block.end_byte
        nearest = next((node for node in above if node.type.endswith(("declaration", "_statement"))), block)
        declarator = nearest.child_by_field_name("declarator")
        if nearest.type != "declaration" or declarator is None or self._tree.of(declarator).startswith(name):
            return 0
        _, variable, given = re.split(r"^(\w*)\s*", self._tree.of(declarator), maxsplit=1)
        if given in ("", "{}") or _CURRENT.fullmatch(given):
            armed = re.compile(variable + _ARMS).search(self._text, nearest.end_byte, nearest.end_byte + 5000)
            return block.end_byte if armed else 0
        return block.end_byte

    def _allocates(self, use: Use, arguments: list[Node] | None) -> bool:
        """Whether this use of kCUDA, with no device index, decides where a tensor is allocated."""
        if arguments is not None:  # torch::CUDA(dtype)
            return True
        if len(use.above) < 2 or use.above[-1].type not in ("argument_list", "parameter_declaration"):
            return False
        holder = use.above[-3 if use.above[-1].type == "parameter_declaration" and len(use.above) > 2 else -2]
        around = self._after(holder).partition(";")[0]
        if holder.type == "call_expression":
            taker = _last_name(self._tree.of(holder.children[0]))
        else:  # kCUDA is a constructor's argument in a declaration
            declaration = next((node for node in reversed(use.above) if node.type == "declaration"), holder)
            taker = _last_name(self._tree.of(declaration.child_by_field_name("type")))
        indexed = taker.lower() == "device" and not self._after(use.node).startswith(")")
        before = self._text[max(0, holder.start_byte - 20) : holder.start_byte].rstrip()
        compared = around.startswith(("==", "!=")) or before.endswith(("==", "!="))
        return bool(_MAKES_TENSORS.fullmatch(taker)) and not (indexed or compared or "device_index" in around)

    def _launch(self, chevrons: re.Match[str]) -> Iterator[Action]:
        at = chevrons.start()
        kernel = _last_name(self._text[max(0, at - 400) : at]) or "a kernel"
        self._tree.go_to(at)
        yield self._action(Kind.LAUNCH, kernel, at)
        if len(path := self._tree.path) > 1 and path[-2].type == "kernel_call_syntax":
            settings = path[-2].named_children
            if len(settings) < 4 or self._tree.of(settings[3]) in ("0", "NULL", "nullptr"):
                yield self._action(Kind.DEFAULT_STREAM, kernel, at)


def _arguments(use: Use) -> list[Node] | None:
    """Return the arguments that the name is called with, or None if it is not called."""
    parent = use.above[-1]
    if parent.type in ("call_expression", "new_expression", "compound_literal_expression"):
        return parent.children[-1].named_children
    return None


def _last_name(text: str) -> str:
    """Return the last name outside template arguments: `f` for `a::f<T, g<U>>`."""
    text, depth = text[-400:].rstrip(), 0
    while text and (depth or text[-1] == ">"):
        depth += (text[-1] == ">") - (text[-1] == "<")
        text = text[:-1].rstrip()
    return "".join(re.findall(r"\w+", text[-100:])[-1:])
