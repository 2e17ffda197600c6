"""All the checked C++ as one program: its functions, and which of them a call may refer to."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, islice

from gpupin.command.check.cpp.actions import Call
from gpupin.command.check.cpp.api import touches_gpus
from gpupin.command.check.cpp.index import Index, closure, visible
from gpupin.command.check.cpp.lexing import Unit
from gpupin.command.check.cpp.outline import Function, Outline, name_in
from gpupin.command.check.cpp.units import Units
from gpupin.command.check.cpp.words import words_in
from gpupin.command.check.source import Source

_LIBRARIES = {"std", "at", "c10", "torch", "thrust", "cub", "cuda", "py", "pybind11", "cute", "cutlass"}
_LIBRARY_TYPES = {"Tensor", "TensorOptions", "vector", "string", "map", "unordered_map", "set", "array"}
# On an object of unknown type, these are far likelier to be torch's or the standard library's.
_LIBRARY_METHODS = re.compile(
    r"index\w*|to|cpu|cuda|sizes?|view|reshape|contiguous|clone|copy_|sum|m(in|ax|ean)|select|slice|narrow|fill_|zero_"
    r"|data|get|set|at|find|insert|erase|push_back|resize|reserve|reset|clear|swap|sort|(add|sub|mul|div)_?|value"
)
_REGISTRATION = re.compile(r"\s*\w*REGISTER\w*\s*\(\s*(\w+)\s*,.*?(\w+)\s*\)\s*;", re.DOTALL)


class Program:
    def __init__(self, sources: Iterable[Source]) -> None:
        units = Units(sources)
        self.unchecked, self.asked_for = units.unchecked, units.asked_for
        self.functions: list[Function] = []
        self.statements: list[Function] = []
        self.classes: set[str] = set()
        self.guards: set[str] = set()  # the names of the project's own guard types
        # Prototypes that take a tensor or a pointer, and whose definitions are outside the checked files.
        self.declared: set[str] = set()
        self._by_name: Index[Function] = Index()
        self._specialised: Index[Function] = Index()
        self._registered: dict[str, set[str]] = {}
        for unit, outline in units.outlines():
            self._add(unit, outline)
        self.declared -= self._by_name.names.keys() | self._registered.keys()
        self.names = self._names_that_matter()
        self._resolved = cache(self._look_up)

    def _add(self, unit: Unit, outline: Outline) -> None:
        self.functions += outline.functions
        self.classes |= outline.classes
        self.guards |= outline.guards
        members = Counter(function.scopes for function in outline.functions)
        for function in outline.functions:
            self._by_name.add(function.name, unit, function)
            if re.match(r"template\s*<\s*>", function.head):
                self._specialised.add(function.name, unit, function)
            # Code that names a functor's class, even as a template argument, is taken to call it.
            small = members[function.scopes] <= 2 and "static" in function.head and self.is_method(function)
            if function.scopes and (function.name == "operator()" or small):
                self._by_name.add(function.scopes[-1], unit, function)
        for statement in outline.statements:
            text = statement.body[:4000]
            if registered := _REGISTRATION.fullmatch(text):
                self._registered.setdefault(registered[1], set()).add(registered[2])
            elif '"' in text.replace('extern "C"', "") or "EXPORT_TYPED_FUNC" in text:
                self.statements.append(statement)
            elif re.search(r"Tensor|\*", text.partition("(")[2]) and (named := name_in(text)):
                is_prototype = not re.search(r"=|__|typedef\b", text[: named.start()])
                if is_prototype and not named[2].isupper():  # a name in capitals is a macro
                    self.declared.add(named[2])

    def _names_that_matter(self) -> set[str]:
        """Return the names that may lead to GPU work, judged by names alone. Other calls need no resolving."""
        known = {*self._by_name.names, *self._registered, *self.classes, *self.declared}
        users: dict[str, set[str]] = {}
        found = set(self.declared)
        for key, targets in self._registered.items():
            for target in targets:
                users.setdefault(target, set()).add(key)
        for function in self.functions:
            words = words_in(body := function.body)
            names = {function.name}
            if self.is_method(function):
                names.add(function.scopes[-1])
            if touches_gpus(body, words):
                found |= names
            for word in words & known:
                users.setdefault(word, set()).update(names)
        return closure(found, lambda name: users.get(name, ()))

    def is_method(self, function: Function) -> bool:
        return bool(function.scopes) and function.scopes[-1] in self.classes

    def resolve(self, call: Call, caller: Function) -> Sequence[Function]:
        """Return the functions that `call` may refer to from inside `caller`."""
        home = caller.scopes[-1] if self.is_method(caller) else ""
        found = self._resolved(call, caller.unit, home, caller if caller.name == call.name else None)
        for name in self._registered.get(call.name, ()):
            found = [*found, *self._resolved(Call(name), caller.unit, home, None)]
        return found

    def _look_up(self, call: Call, unit: Unit, home: str, excluded: Function | None) -> list[Function]:
        seen = visible(unit)

        def fitting(group: Sequence[Function], exactly: bool) -> list[Function]:
            usable = (f for f in group if f is not excluded and (not f.private or f.unit in seen))
            return [function for function in usable if self._fits(call, function, home, exactly)]

        for exactly in (True, False):
            for group in self._by_name.candidates(call.name, unit):
                if found := fitting(group, exactly):
                    # A template's specialisations can be in files that the caller does not see.
                    near = (
                        fitting(wider, exactly) for wider in self._specialised.candidates(call.name, unit)
                    )
                    return list(dict.fromkeys(chain(found, *islice(filter(None, near), 3))))
        return []

    def _fits(self, call: Call, function: Function, home: str, exactly: bool) -> bool:
        """Whether `call` can refer to `function`, from a method of the class `home` ("" for a free function).

        With `exactly`, default arguments, inheritance, aliases and template parameters cannot explain a mismatch.
        """
        count = len(function.parameters)
        if function.name != call.name:  # a functor
            return True
        any_number = call.arity is None or any(kind == "..." for kind, _ in function.parameters)
        if not any_number and call.arity not in range(count if exactly else 0, count + 1):
            return False
        scope, method = "".join(function.scopes[-1:]), self.is_method(function)
        if method and function.name == scope:  # a constructor
            return call.arity is not None and call.receiver is None
        if call.receiver is not None:
            if not method or call.receiver in _LIBRARY_TYPES:
                return False
            if call.receiver not in self.classes and _LIBRARY_METHODS.fullmatch(call.name):
                return False
            return scope == call.receiver or "override" in function.head or not exactly
        if exactly and call.outer and function.scopes[-2:-1] not in ((), (call.outer,)):
            return False
        if call.scope:
            return scope == call.scope or (not exactly and call.scope not in _LIBRARIES)
        return not method or scope == home or (bool(home) and not exactly)
