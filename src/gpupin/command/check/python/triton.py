"""`missing-device-guard` for Triton, which launches a kernel on the current device, as CUDA does."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpupin.command.check.python.guards import Guards
from gpupin.command.check.python.module import Module
from gpupin.command.check.source import Problem

_MAKES_A_KERNEL = re.compile(r"triton\.([\w.]+\.)?(jit|autotune|heuristics)")
_ADVICE = "put the launch inside `with torch.cuda.device(x.device):`, where x is one of its tensors"


class _Launch(NamedTuple):
    kernel: str
    around: tuple[str, ...]
    problem: Problem


class Launches:
    """A kernel can be defined in one file, launched in a second, and guarded in a third."""

    def __init__(self) -> None:
        self.guards = Guards()
        self._kernels: set[str] = set()
        self._launches: list[_Launch] = []

    def read(self, module: Module) -> None:
        for function in module.all(ast.FunctionDef):
            if any(map(_MAKES_A_KERNEL.fullmatch, module.decorators(function))):
                self._kernels.add(function.name)
        for call, around in self.guards.read(module):
            if isinstance(call.func, ast.Subscript) and _is_given_arguments(module, call):
                kernel = call.func.value
                if isinstance(kernel, ast.Call) and kernel.args:  # wrap_triton(kernel)[grid]
                    kernel = kernel.args[0]
                name = module.name(kernel).rpartition(".")[2]
                self._launches.append(_Launch(name, around, _problem(module, call, name)))

    def problems(self) -> Iterator[Problem]:
        launches = [launch for launch in self._launches if launch.kernel in self._kernels]
        if not launches:
            return
        guarded = self.guards.covered()
        # Autograd sets the device for backward, so what only it reaches is safe until something else calls it.
        safe_today = self.guards.covered(["backward"])
        for _, around, problem in launches:
            if safe_today.isdisjoint(around):
                yield problem
            elif guarded.isdisjoint(around):
                yield problem._replace(opt_in=True)


def _problem(module: Module, call: ast.Call, kernel: str) -> Problem:
    function = module.functions_around(call)[0].name
    message = f"{function} launches the Triton kernel {kernel} with no device guard in scope"
    problem = module.problem("missing-device-guard", call, message, opt_in=module.is_unit_test)
    return problem._replace(calls=(function,), advice=_ADVICE)


def _is_given_arguments(module: Module, call: ast.Call) -> bool:
    """Code that takes no arguments makes its own tensors, and so knows their device."""
    return any(any(ast.iter_child_nodes(function.args)) for function in module.functions_around(call))
