"""The call graph: which GPU work can Python reach with no device guard in scope?

Each function's actions are reduced to its steps, the actions that no guard covers. A guard covers everything called
within its scope, so only steps are edges of the graph. A breadth-first search backwards from the GPU work then
gives each function its shortest unguarded route to that work.

Calls are resolved by name, so one call may have several callees. A call counts as a guard only if all of its
callees set the device, and it counts as work if any callee does work. Each search visits a function once, so
recursion is safe and the time is linear.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpupin.base.units import MIB
from gpupin.command.check.cpp.actions import Action, Body, Call
from gpupin.command.check.cpp.api import Kind
from gpupin.command.check.cpp.bindings import bindings_in
from gpupin.command.check.cpp.index import closure
from gpupin.command.check.cpp.outline import Function
from gpupin.command.check.cpp.program import Program
from gpupin.command.check.source import Unchecked

_MAX_BODY = MIB
_NUMBER = re.compile(r"(const)?(std::)?(u?int\d*(_t)?|size_t|long|bool|float|double|string)&?")
_GUARDS = (Kind.GUARD, Kind.SET_DEVICE)


class Step(NamedTuple):
    """An action with no guard in scope."""

    action: Action
    callees: Sequence[Function]
    guard: Action | None  # the function's next guard, which comes too late for this action


# Maps a function to its next step towards GPU work, and to the callee there (None if the step is the work).
Routes = dict[Function, tuple[Action, Function | None]]


class Graph:
    """The unguarded calls of a program.

    `exposed` holds the functions that Python calls with no guard around the call. `reached` holds all that any
    binding leads to, and `unreached` those that nothing calls or binds. `unguarded` holds those that may run while
    the wrong device is current. Each `to_*` table holds the routes to one kind of work.
    """

    def __init__(self, program: Program, guarded_in_python: Mapping[str, bool]) -> None:
        self.program = program
        self.actions: dict[Function, list[Action]] = {}
        self.steps: dict[Function, list[Step]] = {}
        self.exposed: dict[Function, None] = {}
        self._callees: dict[Function, list[Function]] = {}
        bound = self._read_bodies(guarded_in_python)
        for function in self.actions:
            self.steps[function] = list(self._steps(function))
        for functions, guarded in bound:
            if not guarded:
                self.exposed.update(dict.fromkeys(functions))
        called = {callee for callees in self._callees.values() for callee in callees}
        self.reached = closure((f for functions, _ in bound for f in functions), self._callees.__getitem__)
        # A program with its own main() chooses its device itself, and Python never calls it.
        programs = {f.unit for f in program.functions if f.name == "main" and not f.scopes}
        self.unreached = [
            f for f in self.actions if f not in called and f not in self.reached and f.unit not in programs
        ]
        roots = filter(self.may_be_given_a_device, [*self.exposed, *self.unreached])
        self.unguarded = closure(roots, self._unguarded_callees)
        self.to_launch = self._routes(lambda action: action.kind is Kind.LAUNCH, late_too=True)
        self.to_stream = self._routes(lambda action: action.kind is Kind.STREAM, late_too=False)
        self.to_sign = self._routes(
            lambda action: action.kind in (Kind.STREAM, Kind.OWN_STREAM), late_too=False
        )
        self.to_unknown = self._routes(lambda action: action.what in program.declared, late_too=True)

    def _read_bodies(self, guarded_in_python: Mapping[str, bool]) -> list[tuple[list[Function], bool]]:
        """Fill `actions`, and return each binding's functions with whether their caller sets the device."""
        program, bindings = self.program, []
        for function in [*program.functions, *program.statements]:
            self.actions[function] = []
            if function.end - function.start > _MAX_BODY:
                reason = f"{function.name or 'a statement'} is longer than 1 MiB"
                program.unchecked.append(Unchecked(function.unit.source.path, reason))
            elif own := list(bindings_in(function)):
                bindings += [(function, binding) for binding in own]
            elif function.name:
                self.actions[function] = Body(function, program.names, program.guards).actions()
        # Autograd sets the gradient's device before it calls backward.
        bound = [
            ([f], True) for f in program.functions if f.name == "backward" and "AutogradContext" in f.head
        ]
        for binder, (name, mentions, inline) in bindings:
            guarded = guarded_in_python.get(name, False)
            if inline:
                self.actions[inline] = Body(inline, program.names, program.guards).actions()
                bound.append(([inline], guarded))
            elif resolved := [found for call in mentions if (found := program.resolve(call, binder))]:
                # When a binding names several functions, the first may be a wrapper that guards the others.
                wrapped = len(resolved) > 1 and all(map(self._has_guard, resolved[0]))
                bound.append(([function for found in resolved for function in found], guarded or wrapped))
            program.unchecked += [
                Unchecked(binder.unit.source.path, f"it binds {call.name}, which is defined elsewhere")
                for call in mentions
                if call.name in program.declared
            ]
        return bound

    def routes_to_work(self, function: Function) -> Routes | None:
        return next(
            (routes for routes in (self.to_launch, self.to_stream, self.to_sign) if function in routes), None
        )

    def may_be_given_a_device(self, function: Function) -> bool:
        """Whether the arguments can imply a device. A function of plain numbers can only mean the current one."""
        return self.program.is_method(function) or not all(
            _NUMBER.fullmatch(kind) for kind, _ in function.parameters
        )

    def _has_guard(self, function: Function) -> bool:
        return any(action.kind in _GUARDS for action in self.actions[function])

    def _only_sets_device(self, function: Function) -> bool:
        kinds = [action.kind for action in self.actions[function] if action.kind is not Kind.CALL]
        return kinds == [Kind.SET_DEVICE]

    def _steps(self, function: Function) -> Iterator[Step]:
        program, until = self.program, 0
        waiting: list[Step] = []
        self._callees[function] = []
        for action in self.actions[function]:
            callees = program.resolve(action.call, function) if action.call else ()
            self._callees[function] += callees
            if callees and all(map(self._only_sets_device, callees)):
                action = action._replace(kind=Kind.SET_DEVICE, until=function.end)
            if action.kind in _GUARDS:
                yield from (step._replace(guard=action) for step in waiting)
                waiting, until = [], max(until, action.until)
            elif action.at >= until:
                takers = program.resolve(Call(action.passed_to), function) if action.passed_to else ()
                if not takers or not all(map(self._has_guard, takers)):
                    waiting.append(Step(action, callees, None))
        delegates = any(map(self._has_guard, self._callees[function]))
        yield from (step for step in waiting if not (delegates and step.action.kind is Kind.OWN_STREAM))

    def _unguarded_callees(self, function: Function) -> Iterator[Function]:
        return (callee for step in self.steps[function] for callee in step.callees)

    def _routes(self, is_work: Callable[[Action], bool], *, late_too: bool) -> Routes:
        """Search backwards from the steps that are work, to give each function its shortest route in linear time.

        With `late_too`, steps that come before a guard in their own function count as well.
        """
        routes: Routes = {}
        callers: dict[Function, list[tuple[Function, Action]]] = {}
        for function, steps in self.steps.items():
            for action, callees, guard in steps:
                if late_too or not guard:
                    if is_work(action):
                        routes.setdefault(function, (action, None))
                    for callee in callees:
                        callers.setdefault(callee, []).append((function, action))
        queue = list(routes)
        for callee in queue:
            for caller, action in callers.get(callee, ()):
                if caller not in routes:
                    routes[caller] = action, callee
                    queue.append(caller)
        return routes
