"""Which rules apply to which files. Command-line flags override `[tool.gpupin]` in pyproject.toml."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpupin.base.errors import bad_usage
from gpupin.base.text import listed
from gpupin.base.toml import read_toml
from gpupin.base.units import MIB
from gpupin.command.check.files import Ignores, patterns
from gpupin.command.check.rules import RULES
from gpupin.command.check.source import Problem

KEYS = ("select", "extend-select", "ignore", "exclude")


class Settings(NamedTuple):
    rules: set[str]
    selected: set[str]  # the rules that the user asked for explicitly
    excluded: Ignores

    def shows(self, problem: Problem) -> bool:
        wanted = problem.rule in (self.selected if problem.opt_in else self.rules)
        places = [(problem.source, problem.line), *filter(None, [problem.origin])]
        return wanted and not any(source.ignores(problem.rule, line) for source, line in places)


def settings_for(path: str, flags: Mapping[str, Sequence[str]]) -> Settings:
    folder, table = _nearest_table(Path(os.path.abspath(path)))
    chosen = flags["select"] or table.get("select")
    selected = rules_named([*(chosen or ()), *flags["extend-select"]])
    if not flags["select"]:
        selected |= rules_named(table.get("extend-select", ()))
    ignored = rules_named(table.get("ignore", ())) - rules_named([*flags["select"], *flags["extend-select"]])
    ignored |= rules_named(flags["ignore"])
    usual = {rule.id for rule in RULES.values() if not rule.opt_in and chosen is None}
    excluded = (os.getcwd(), patterns(flags["exclude"])), (folder, patterns(table.get("exclude", ())))
    return Settings((usual | selected) - ignored, selected - ignored, excluded)


def rules_named(words: Iterable[str]) -> set[str]:
    names = {name for word in words for name in word.lower().replace("_", "-").replace(",", " ").split()}
    for name in sorted(names - RULES.keys() - {"all"}):
        close = difflib.get_close_matches(name[:80], RULES, 1)
        raise bad_usage(f"there is no rule {name[:80]!r}", *close or [listed(RULES, "or")])
    return set(RULES) if "all" in names else names


def _nearest_table(path: Path) -> tuple[str, dict[str, list[str]]]:
    """Return the folder and the contents of the first `[tool.gpupin]` table at or above `path`."""
    for folder in (path, *path.parents):
        if not os.path.isfile(file := str(folder / "pyproject.toml")):
            continue
        tools = read_toml(file, MIB).get("tool")
        if not isinstance(tools, dict) or "gpupin" not in tools:
            continue
        table = tools["gpupin"]
        if not isinstance(table, dict):
            raise bad_usage(f"{file}: tool.gpupin must be a table")
        for key, value in table.items():
            if key not in KEYS:
                raise bad_usage(f"{file}: [tool.gpupin] takes {listed(KEYS)}, and not {key[:80]!r}")
            if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
                raise bad_usage(f"{file}: {key} in [tool.gpupin] must be a list of strings")
        return str(folder), table
    return str(path), {}
