"""Run every rule over the given paths.

Python and shell files are read one at a time, and the Python rules that need facts from other files keep those facts
until the end. C++ files are checked last and together, because calls cross files, and because a
`with torch.cuda.device(...)` around the Python calls makes up for a missing device guard in C++.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpupin.base.text import listed
from gpupin.command.check import files, shell
from gpupin.command.check.cpp import problems as cpp
from gpupin.command.check.python import devices, loads, masks, ranks, triton, wrappers
from gpupin.command.check.python.module import Module
from gpupin.command.check.python.parsing import parse, split_notebook
from gpupin.command.check.settings import Settings
from gpupin.command.check.source import CannotCheck, Problem, Source, Unchecked


class Result(NamedTuple):
    problems: list[Problem]
    unchecked: list[Unchecked]
    files: int  # how many were found, whether or not they could be checked


def check(paths: Sequence[str], settings: Settings) -> Result:
    problems: list[Problem] = []
    unchecked: list[Unchecked] = []
    cpp_sources: list[Source] = []
    python = _Python(unchecked)
    found = files.find(paths, settings.excluded, unchecked)
    for path, language in found.items():
        try:
            if language == "c++":
                cpp_sources.append(files.read(path, language))
            elif language == "shell":
                problems += shell.check(files.read(path, language))
            elif language == "python":
                problems += python.check(files.read(path, language))
            else:
                code, commands = split_notebook(path, files.data_of(path, language))
                problems += shell.check(commands)
                problems += python.check(code)
        except CannotCheck as error:
            unchecked.append(Unchecked(path, str(error)))
    problems += (problem for rule in python.across_files for problem in rule.problems())
    guarded = dict.fromkeys(python.launches.guards.covered(), True) if cpp_sources else {}
    in_cpp, unchecked_cpp = cpp.check(cpp_sources, guarded)
    # One place can be reported more than once, such as a header that several files include.
    distinct = {
        (problem.source.path, problem.line, problem.column, problem.rule, problem.function or ""): problem
        for problem in [*problems, *in_cpp]
        if settings.shows(problem)
    }
    return Result(
        [distinct[key] for key in sorted(distinct)], sorted([*unchecked, *unchecked_cpp]), len(found)
    )


class _Python:
    """The Python rules, and what they have learnt from the files so far."""

    def __init__(self, unchecked: list[Unchecked]) -> None:
        self._unchecked = unchecked
        self.launches = triton.Launches()
        self.across_files = (self.launches, ranks.GlobalRanks(), ranks.LocalRankFlags(), loads.Loads())

    def check(self, source: Source) -> list[Problem]:
        """Return the problems that this file shows by itself."""
        tree, unparsed_lines = parse(source)
        if unparsed_lines:
            lines = listed(source.describe(line) for line in unparsed_lines[:3])
            self._unchecked.append(
                Unchecked(source.path, f"a syntax error hides {lines}; the rest was checked")
            )
        module = Module(source, tree)
        for rule in self.across_files:
            rule.read(module)
        # These hold the rules about devices, about CUDA_VISIBLE_DEVICES, and about DDP and DataParallel.
        return [problem for rules in (devices, masks, wrappers) for problem in rules.check(module)]
