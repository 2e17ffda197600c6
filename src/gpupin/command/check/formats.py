"""The reports that programs read: JSON, GitHub's workflow commands, and SARIF 2.1.0. None leaves anything out."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gpupin import __version__
from gpupin.base.text import printable
from gpupin.command.check.project import Result
from gpupin.command.check.rules import RULES
from gpupin.command.check.source import Problem, Source


def as_json(result: Result) -> Iterator[str]:
    findings = [
        {
            "rule": problem.rule,
            **_json_place(problem.source, problem.line),
            "column": problem.column,
            "function": problem.function,
            "calls": problem.calls,
            "message": problem.message,
            "fixable": bool(problem.edits),
            "origin": problem.origin and _json_place(*problem.origin),
        }
        for problem in result.problems
    ]
    unchecked = [entry._asdict() for entry in result.unchecked]
    return _encoded({"findings": findings, "unchecked": unchecked})


def _json_place(source: Source, line: int) -> dict[str, Any]:
    cell, line = source.in_cell(line)
    return {"file": source.path, "line": line, "cell": cell}


def _encoded(document: object) -> Iterator[str]:
    yield from json.JSONEncoder(indent=2).iterencode(document)
    yield "\n"


def as_github(result: Result) -> Iterator[str]:
    for problem in result.problems:
        line, column = _position(problem)
        place = f"file={_property(problem.source.path)},line={line},col={column}"
        yield f"::error title=gpupin ({problem.rule}),{place}::{_data(_message(problem))}\n"
    for file, reason in result.unchecked:
        yield f"::warning title=gpupin (not checked),file={_property(file)}::{_data(f'{file}: {reason}')}\n"


def _data(text: str) -> str:
    return printable(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def as_sarif(result: Result) -> Iterator[str]:
    rules = [
        {"id": rule.id, "shortDescription": {"text": rule.harm}, "help": {"text": str(rule)}}
        for rule in RULES.values()
    ]
    notifications = [
        {"level": "warning", "message": {"text": f"not checked: {reason}"}, "locations": [_location(file)]}
        for file, reason in result.unchecked
    ]
    run = {
        "tool": {"driver": {"name": "gpupin", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "columnKind": "unicodeCodePoints",
        "results": [
            {
                "ruleId": problem.rule,
                "level": "error",
                "message": {"text": _message(problem)},
                "locations": [_location(problem.source.path, _position(problem))],
            }
            for problem in result.problems
        ],
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return _encoded({"$schema": schema, "version": "2.1.0", "runs": [run]})


def _location(path: str, position: tuple[int, int] | None = None) -> dict[str, Any]:
    uri = Path(path).as_uri() if os.path.isabs(path) else quote(os.fsencode(path))
    region = {"region": {"startLine": position[0], "startColumn": position[1]}} if position else {}
    return {"physicalLocation": {"artifactLocation": {"uri": uri}, **region}}


def _position(problem: Problem) -> tuple[int, int]:
    """A cell's lines are not the file's, so a notebook is marked at its start, and the message names the cell."""
    return (1, 1) if problem.source.cells else (problem.line, problem.column)


def _message(problem: Problem) -> str:
    text = f"{problem.source.describe(problem.line)}: " if problem.source.cells else ""
    text += problem.message
    if problem.origin and problem.origin != (problem.source, problem.line):
        source, line = problem.origin
        text += f"; it comes from {source.describe(line)} of {source.path}"
    return f"{text}\ntry: {problem.advice or RULES[problem.rule].advice}"
