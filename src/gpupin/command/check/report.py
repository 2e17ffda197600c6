"""The report that people read: the worst first, and what repeats folded into a count."""

from collections import Counter
from collections.abc import Iterator

from gpupin.base.text import count, listed, printable
from gpupin.command.check.project import Result
from gpupin.command.check.rules import RULES
from gpupin.command.check.source import Problem, Source

_GUARD_BUGS = ("missing-device-guard", "late-device-guard", "unindexed-allocation")
# How many findings of one rule are shown before the rest are folded. Each guard bug needs a fix of its own.
_SHOWN, _SHOWN_OF_GUARD_BUGS = 5, 25
_EXCERPT = 160
_SEE_ALL = "--output-format full shows each"


def lines(result: Result, *, folded: bool) -> Iterator[str]:
    if folded:
        yield from _folded(result.problems)
    else:
        yield from (line for problem in result.problems for line in _finding([problem]))
    yield from (f"{file}: not checked: {reason}" for file, reason in result.unchecked)
    yield summary(result)


def summary(result: Result) -> str:
    fixable = sum(bool(problem.edits) for problem in result.problems)
    parts = [f"{count(len(result.problems), 'finding')} in {count(result.files, 'file')}"]
    if fixable:
        parts.append(f"{fixable} fixable with --fix")
    if unchecked := {entry.file for entry in result.unchecked}:
        parts.append(f"{count(len(unchecked), 'file')} not fully checked")
    return "; ".join(parts)


def _folded(problems: list[Problem]) -> Iterator[str]:
    groups: dict[tuple[str, object], list[Problem]] = {}
    for problem in sorted(problems, key=lambda problem: problem.rule not in _GUARD_BUGS):
        groups.setdefault((problem.rule, problem.origin or id(problem)), []).append(problem)
    sizes = Counter(rule for rule, _ in groups)
    seen: Counter[str] = Counter()
    hidden: dict[str, list[Problem]] = {}
    for (rule, _), group in groups.items():
        seen[rule] += 1
        limit = _SHOWN_OF_GUARD_BUGS if rule in _GUARD_BUGS else _SHOWN
        if seen[rule] <= limit or sizes[rule] <= limit + 2:  # a count of two would save nothing
            yield from _finding(group)
        else:
            hidden.setdefault(rule, []).extend(group)
    totals = Counter(problem.rule for problem in problems)
    for rule, rest in hidden.items():
        yield f"{rule}: {len(rest)} more, of {totals[rule]}, in {_files(rest)}; {_SEE_ALL}"


def _finding(group: list[Problem]) -> Iterator[str]:
    """Describe the first of some problems that have one origin."""
    problem = group[0]
    yield f"{_place(problem.source, problem.line)}:{problem.column}: {problem.rule} {problem.message}"
    text = problem.source.line(problem.line).replace("\t", " ")
    start = max(len(text) - len(text.lstrip()), problem.column - _EXCERPT // 2)
    if excerpt := text[start : start + _EXCERPT]:
        yield f"  | {excerpt}"
        yield f"  | {' ' * len(printable(text[start : problem.column - 1]))}^"
    if len(problem.calls) > 1:
        yield f"  calls: {' -> '.join(problem.calls)}"
    if problem.origin and (len(group) > 1 or problem.origin != (problem.source, problem.line)):
        source, line = problem.origin
        what = f"{len(group)} findings, in {_files(group)}, come" if len(group) > 1 else "it comes"
        yield f"  {what} from {_place(source, line)}"
        yield f"  | {source.line(line).strip()[:_EXCERPT]}"
    advice = "gpupin check --fix" if problem.edits else problem.advice or RULES[problem.rule].advice
    yield from (f"  try: {advice}", "")


def _place(source: Source, line: int) -> str:
    cell, line = source.in_cell(line)
    return f"{source.path}:cell {cell}:{line}" if cell else f"{source.path}:{line}"


def _files(problems: list[Problem]) -> str:
    files = [file for file, _ in Counter(problem.source.path for problem in problems).most_common()]
    return listed(files if len(files) <= 3 else [*files[:2], f"{len(files) - 2} other files"])
