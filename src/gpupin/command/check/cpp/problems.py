"""Apply the C++ rules to the call graph."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from gpupin.base.text import listed
from gpupin.command.check.cpp.actions import Action
from gpupin.command.check.cpp.api import Kind
from gpupin.command.check.cpp.graph import Graph, Routes
from gpupin.command.check.cpp.guarding import Guarding
from gpupin.command.check.cpp.index import visible
from gpupin.command.check.cpp.lexing import Unit
from gpupin.command.check.cpp.outline import Function
from gpupin.command.check.cpp.program import Program
from gpupin.command.check.source import Edit, Origin, Problem, Source, Unchecked

_MAX_PATH = 100
_NUMBERED = re.compile(
    r'(?:SetDevice\s*\(|CUDAGuard\s+\w+\s*[({]|kCUDA\s*,|\b(?:[dD]evice|to)\s*\(\s*"cuda:)\s*(\d+)"?\s*[)}]'
)
_CPU_TWIN = re.compile(r"(?<!to)(?<!To)(?<!to_)(_cpu|CPU|Cpu)$")
_STABLE_GUARD = (
    "start the function with "
    "`const torch::stable::accelerator::DeviceGuard guard(a_gpu_tensor.get_device_index());`"
)
_TAKEN = (Kind.STREAM, Kind.ALLOCATION, Kind.BARE_CUDA)


def check(
    sources: Iterable[Source], guarded_in_python: Mapping[str, bool]
) -> tuple[list[Problem], list[Unchecked]]:
    program = Program(sources)
    graph = Graph(program, guarded_in_python)
    guarding = Guarding(graph)
    problems = list(_missing_guards(graph, guarding))
    for function in graph.actions:
        problems += _opt_in_rules(graph, function)
        if function in graph.reached and function.takes_tensors:
            problems += _numbered(function)
        if function in graph.unguarded:
            problems += _taken_unguarded(graph, guarding, function)
    # A missing guard is reported even in a header that was not asked for, if its GPU work is in a file that was.
    return (
        [f for f in problems if f.source in program.asked_for or f.rule == "missing-device-guard"],
        [*dict.fromkeys(program.unchecked), *_unknown(graph)],
    )


def _problem(
    rule: str,
    function: Function,
    at: int,
    message: str,
    edits: Iterable[Edit] = (),
    calls: Iterable[str] = (),
) -> Problem:
    source = function.unit.source
    line, column = source.position(function.expansion.origin(at))
    path = tuple(calls) or (function.name,)
    found = Problem(rule, source, line, column, message, function.name, path, tuple(edits))
    needs_guard = rule in ("missing-device-guard", "unindexed-allocation") and not found.edits
    if needs_guard and _uses_stable_abi(function.unit):
        return found._replace(advice=_STABLE_GUARD)
    return found


@lru_cache(maxsize=8)
def _uses_stable_abi(unit: Unit) -> bool:
    return any("torch::stable" in seen.source.text for seen in visible(unit))


def _follow(routes: Routes, function: Function) -> tuple[list[Function], Action]:
    """Return the chain of calls from `function` to GPU work, and the action that is that work."""
    path = [function]
    while (callee := routes[path[-1]][1]) and len(path) < _MAX_PATH:
        path.append(callee)
    return path, routes[path[-1]][0]


def _missing_guards(graph: Graph, guarding: Guarding) -> Iterator[Problem]:
    for function in graph.exposed:
        if not (routes := graph.routes_to_work(function)):
            continue
        if routes is not graph.to_launch and not graph.may_be_given_a_device(function):
            continue
        path, work = _follow(routes, function)
        if all(step.unit.source not in graph.program.asked_for for step in path):
            continue
        # Types are unknown, so a CPU function's call to a template's method may resolve to the GPU specialisation.
        if _CPU_TWIN.search(function.name) and any(map(graph.program.is_method, path[1:])):
            continue
        source = path[-1].unit.source
        where = f"{source.path}:{source.position(path[-1].expansion.origin(work.at))[0]}"
        verb = "launches" if work.kind is Kind.LAUNCH else "calls"
        message = f"{function.name} {verb} {work.what} ({where}) with no device guard in scope"
        calls, edits = [step.name for step in path], guarding.cover(function)
        yield _problem("missing-device-guard", function, function.at, message, edits, calls)


def _taken_unguarded(graph: Graph, guarding: Guarding, function: Function) -> Iterator[Problem]:
    """Report streams, handles and allocations that come before the function's guard, or have no guard."""
    late = False
    for action, callees, guard in graph.steps[function]:
        fetches = any(callee in graph.to_stream and callee not in graph.to_launch for callee in callees)
        if guard and not late and (action.kind in _TAKEN or fetches):
            late = True
            line = function.unit.source.position(function.expansion.origin(guard.at))[0]
            message = f"{action.what} comes before the guard on line {line}, so it uses the caller's device"
            edits = guarding.move_up(function, action, guard)
            yield _problem("late-device-guard", function, action.at, message, edits)
        elif not guard and action.kind is Kind.BARE_CUDA:
            message = f"{action.what} without an index allocates on whichever device is current"
            problem = _problem(
                "unindexed-allocation", function, action.at, message, guarding.at_top(function)
            )
            head = problem.source.position(function.expansion.origin(function.at))[0]
            yield problem._replace(origin=Origin(problem.source, head))  # one guard there cures them all


def _numbered(function: Function) -> Iterator[Problem]:
    for match in _NUMBERED.finditer(function.body):
        message = f"this is cuda:{match[1]}, whichever GPU the tensors are on"
        yield _problem("hard-coded-device", function, function.start + match.start(1), message)


def _opt_in_rules(graph: Graph, function: Function) -> Iterator[Problem]:
    actions = graph.actions[function]
    for action in actions:
        if action.kind is Kind.DEFAULT_STREAM:
            message = f"{action.what} is launched on the default stream, not on torch's current one"
            yield _problem("default-stream", function, action.at, message)
    changes = [action for action in actions if action.kind is Kind.SET_DEVICE]
    in_guard_class = function.name.lstrip("~") in function.scopes[-1:]
    if len(changes) == 1 and not in_guard_class and not any(action.kind is Kind.GUARD for action in actions):
        message = f"{changes[0].what} changes the caller's current device, and nothing restores it"
        yield _problem("unrestored-device", function, changes[0].at, message)


def _unknown(graph: Graph) -> Iterator[Unchecked]:
    """Report the files in which names alone cannot trace the calls from Python to the GPU."""
    reasons: dict[tuple[Source, str], dict[str, None]] = {}
    for function in graph.unreached:
        if function.takes_tensors and graph.routes_to_work(function):
            _note(reasons, function, "no binding was found for unguarded GPU work in {}", function.name)
    for function in graph.exposed:
        if function.takes_tensors and function in graph.to_unknown and not graph.routes_to_work(function):
            callee = _follow(graph.to_unknown, function)[1].what
            _note(reasons, function, "it calls {}, defined elsewhere, with no guard in scope", callee)
    for (source, reason), names in reasons.items():
        if source in graph.program.asked_for:
            shown = [*list(names)[:3], f"{len(names) - 3} more"] if len(names) > 4 else names
            yield Unchecked(source.path, reason.format(listed(shown)))


def _note(
    reasons: dict[tuple[Source, str], dict[str, None]], function: Function, reason: str, name: str
) -> None:
    source = function.unit.source
    if not source.ignores("missing-device-guard", source.position(function.expansion.origin(function.at))[0]):
        reasons.setdefault((source, reason), {})[name] = None
