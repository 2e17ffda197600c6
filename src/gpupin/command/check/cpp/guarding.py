"""Write the edits that add or move a device guard.

The guard is at::OptionalDeviceGuard, as in torch's own operators. It needs no CUDA header and does nothing for a
CPU tensor, so it is safe in CPU-only builds and in functions that serve both devices. Its device comes from the
tensor parameter that the body most clearly treats as a GPU tensor. The patterns below recognise that treatment, and
`#` in them stands for the parameter's name.

An edit must compile in every build and must fix the whole problem. When that is uncertain, as inside a macro or
where no parameter is a suitable tensor, no edit is offered.
"""

import re
from functools import cache, lru_cache

from gpupin.command.check.cpp.actions import Action
from gpupin.command.check.cpp.api import Kind
from gpupin.command.check.cpp.graph import Graph
from gpupin.command.check.cpp.index import visible
from gpupin.command.check.cpp.lexing import Unit
from gpupin.command.check.cpp.outline import Function
from gpupin.command.check.cpp.syntax import Parameter
from gpupin.command.check.source import Edit, Source

_HEADER = "ATen/DeviceGuard.h"
_MAX_DEPTH, _MAX_EDITS = 40, 200
_ONE = r"(?:(?:::)?(?:at|torch)::(?:autograd::)?)?(?:Tensor|Variable)"
_MANY = rf"(?:(?:std::|at::|c10::|torch::)?(?:vector|ArrayRef)<{_ONE}>|(?:at::|torch::)?TensorList)"
# How to get a device from a parameter of each type.
_DEVICES = {
    rf"{_ONE}|{_MANY}": "at::device_of(#)",
    rf"(?:std::)?vector<{_MANY}>": "#.empty() ? c10::nullopt : at::device_of(#[0])",
}
# Where this matches, a bare `Tensor` is a template parameter, the project's own type or the stable ABI's.
_OTHER_TENSOR = re.compile(
    r"(?:struct|class|typename)\s+Tensor\b(?!\s*;)|using\s+Tensor\s*=(?!\s*(?:at|torch)::Tensor)|stable::Tensor"
)
_DATA = r"#\s*\.\s*(?:\w*data_ptr|data)\s*<[^;()]{0,40}>\s*\(\s*\)"
_IS_CUDA = r"#\s*\.\s*(?:\w+\s*\(\s*\)\s*\.\s*)?is_cuda"
_IS_CPU = r"#\s*\.\s*(?:(?:device\s*\(\s*\)\s*\.\s*)?is_cpu|[\w\s().]{0,40}==[\w\s:]{0,40}CPU)"
_ON_HOST = (
    r"#\s*\.\s*(?:accessor\b|item\b|cuda\s*\(|to\s*\([^;]{0,80}(?:CUDA|device))|CHECK_(?:CPU|HOST)\w*\s*\(\s*#"
    rf"|(?<!if \()(?<!if\(){_IS_CPU}|(?:CHECK|ASSERT)\w*\s*\(\s*!\s*{_IS_CUDA}\s*\(\s*\)\s*[,)]"
    rf"|{_IS_CUDA}\s*\(\s*\)\s*==\s*false"
)
# Signs that a tensor may be an empty placeholder, an output that is not yet allocated, or on the CPU.
_DOUBTFUL = (
    r"#\s*\.\s*defined\b|if\s*\(\s*#\s*\.\s*numel\s*\(\s*\)\s*(?:\)|>|!=)|#\s*=(?!=|[^;]{0,200}#)"
    rf"|{_IS_CPU}|{_DATA}\s*\[|\b(\w+)\s*=\s*{_DATA}\s*;(?s:.{{0,2000}}?)(?<![&\w.])\1\s*\["
)
# Signs that a tensor is on the kernel's GPU, the strongest first.
_ON_GPU = (
    rf"{_IS_CUDA}|CHECK_(?:CUDA|INPUT)\w*\s*\(\s*#",
    r"#\s*\.\s*(?:options|get_device|device)\b|_like\s*\(\s*#",
    r"#\s*\.[\w\s().]{0,40}(?:data_ptr|data\s*<|packed_accessor)",
)
_USED = r"#(?!\s*\.\s*(?:sizes?|numel|dim)\b)"


class Guarding:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._covers: dict[Function, tuple[Edit, ...]] = {}
        self.at_top = cache(self._at_top)
        self._has_other_tensor = cache(_has_other_tensor)

    def cover(self, function: Function, depth: int = 0) -> tuple[Edit, ...]:
        """Return edits that guard all GPU work reachable from `function`, in the deepest callees that take a
        tensor.

        The result is empty if any of that work cannot be guarded.
        """
        if function not in self._covers:
            self._covers[function] = ()  # ends the search if the function is recursive
            graph, steps = self._graph, self._graph.steps[function]
            working = {f: None for step in steps for f in step.callees if graph.routes_to_work(f)}
            itself = any(step.action.kind not in (Kind.CALL, Kind.DEFAULT_STREAM) for step in steps)
            below = []
            if not itself and depth <= _MAX_DEPTH:
                below = [self.cover(callee, depth + 1) for callee in working]
            edits = (*dict.fromkeys(edit for edits in below for edit in edits),)
            complete = below and all(below) and len(edits) <= _MAX_EDITS
            self._covers[function] = edits if complete else self.at_top(function)
        return self._covers[function]

    def move_up(self, function: Function, early: Action, guard: Action) -> tuple[Edit, ...]:
        """Return edits that move `guard` above `early`, or that add a guard at the top if moving is unsafe.

        Moving is safe if the guard has its lines to itself, and uses only parameters that the lines in between
        neither change nor check.
        """
        source, origin = function.unit.source, function.expansion.origin
        target = _line_start(source, origin(early.statement[0]))
        start, end = _line_start(source, origin(guard.statement[0])), origin(guard.statement[1] - 1) + 1
        rest = re.compile(r"[ \t]*(//.*)?\n").match(source.text, end)
        if guard.until != function.end or target is None or start is None or not rest or target >= start:
            return self.at_top(function)
        between, statement = source.text[target:start], source.text[start:end]
        arguments = re.split(r"[({]", statement, maxsplit=1)[-1]
        used = set(re.findall(r"(?<![\w.:>])(?!device_of|char|int)[A-Za-z_]\w*\b(?!\s*::)", arguments))
        plain = statement.count(";") == 1 and not re.search(r"\b(if|for|while)\b", statement)
        # A check above the guard may be what keeps a CPU tensor or an empty list from reaching the guard.
        touched = r"#" if re.search(r"\b(return|throw|assert)\b|CHECK|ASSERT", between) else r"#\s*=(?!=)"
        changed = any(_matches(touched, name, between) for name in used)
        movable = self._editable(function, early.statement[0]) and "#" not in between
        if plain and movable and not changed and used <= {name for _, name in function.parameters}:
            moved = source.exact[start : rest.end()]
            return Edit(source, target, target, moved), Edit(source, start, rest.end(), "")
        return self.at_top(function)

    def _editable(self, function: Function, offset: int) -> bool:
        """Whether the code at `offset` is outside any macro, in a file that the user asked to check."""
        return function.expansion.is_written(offset) and function.unit.source in self._graph.program.asked_for

    def _at_top(self, function: Function) -> tuple[Edit, ...]:
        source, expansion = function.unit.source, function.expansion
        editable = self._editable(function, function.start)
        brace = expansion.origin(function.start)
        if not editable or "constexpr" in function.head or not (device := self._device(function)):
            return ()
        name = "device_guard"
        while re.search(rf"\b{name}\b", function.head + function.body):
            name = f"outer_{name}"
        statement = f"const at::OptionalDeviceGuard {name}({device});"
        if opening := re.compile(r"\{[ \t]*(//.*|/\*.*\*/[ \t]*)?\n").match(source.text, brace):
            first = re.compile(r"^([ \t]*)[^\s#]", re.MULTILINE).search(source.text, opening.end())
            text = f"{first[1] if first else ''}{statement}{_line_end(source, opening.end())}"
            guard = Edit(source, opening.end(), opening.end(), text)
        else:
            guard = Edit(source, brace + 1, brace + 1, f" {statement}")
        return guard, *_include(function, brace)

    def _device(self, function: Function) -> str | None:
        """Return C++ for the device of the parameter that is likeliest to be on the kernel's GPU.

        The choice matters, because a guard on a CPU tensor would do nothing.
        """
        body, candidates = function.body, {}
        for kind, name in _in_every_build(function):
            kind = re.sub(r"^const|(const)?&*$", "", kind)
            device = next((device for kinds, device in _DEVICES.items() if re.fullmatch(kinds, kind)), None)
            if device and name and ("::Tensor" in kind or self._tensor_is_aten(function.unit)):
                on_host = re.search(r"(^|_)(cpu|host|h)($|_)", name) or _matches(_ON_HOST, name, body)
                if not on_host:
                    candidates[name] = device.replace("#", name)
        doubtful = cache(lambda name: _matches(_DOUBTFUL, name, body))
        best = (
            candidates[name]
            for signs in (_ON_GPU, [_USED])
            for doubt in (False, True)
            for sign in signs
            for name in candidates
            if _matches(sign, name, body) and doubtful(name) == doubt
        )
        return next(best, None)

    def _tensor_is_aten(self, unit: Unit) -> bool:
        """Whether a bare `Tensor` in `unit` is at::Tensor."""
        seen = visible(unit)
        uses_torch = any(re.match("torch|ATen|c10", i.path) for other in seen for i in other.includes)
        return uses_torch and not any(map(self._has_other_tensor, seen))


def _in_every_build(function: Function) -> list[Parameter]:
    """Return the parameters that every build has: those before any #if in the signature.

    Any other directive, such as #else, means that the signature has an alternative, so no parameter is certain.
    """
    origin = function.expansion.origin
    head = function.unit.source.text[origin(function.at) : origin(function.start)]
    if not (directive := re.search(r"\n[ \t]*#\s*(if)?", head)):
        return function.parameters
    before = head[: directive.start()] if directive[1] else ""
    return [parameter for parameter in function.parameters if _matches("#", parameter.name, before)]


def _has_other_tensor(unit: Unit) -> bool:
    return bool(_OTHER_TENSOR.search(unit.source.text))


def _matches(sign: str, name: str, body: str) -> bool:
    return bool(re.search(sign, _marked(name, body)))


@lru_cache(maxsize=64)
def _marked(name: str, body: str) -> str:
    """Replace `name` by `#` in `body`, so that one compiled pattern serves every parameter."""
    return re.sub(rf"{name}\b(?<![\w.]{name})", "#", body.replace("#", " ")) if name else ""


def _include(function: Function, brace: int) -> list[Edit]:
    """Return the edit that includes the guard's header, unless the function already sees it.

    The line goes after the last #include that applies to the function and comes before the file's first brace.
    """
    source = function.unit.source
    in_force = [i for i in function.unit.includes if i.end < brace < i.branch.end]
    if any(include.path == _HEADER for include in in_force):
        return []
    first_brace = function.expansion.origin(function.expansion.text.find("{"))
    # Prefer the outermost #if branch, so that one new line serves all of the file's functions.
    early = [include for include in in_force if include.end < first_brace]
    widest = min(early, key=lambda include: (include.branch.start, -include.end), default=None)
    at = widest.end + 1 if widest else 0
    line_end = _line_end(source, at or source.text.find("\n") + 1)
    return [Edit(source, at, at, f"#include <{_HEADER}>{line_end}")]


def _line_start(source: Source, offset: int) -> int | None:
    """Return the start of the line that holds `offset`, or None if code precedes `offset` on that line."""
    start = source.text.rfind("\n", 0, offset) + 1
    return None if source.text[start:offset].strip() else start


def _line_end(source: Source, end: int) -> str:
    """Return the line ending (LF, CRLF or CR) of the line that ends at `end`."""
    ending = source.exact[max(0, end - 2) : end]
    if ending == "\r\n":
        return ending
    return "\r" if ending.endswith("\r") else "\n"
