"""Load the C++ files, work out which includes which, and expand each with the macros that it can see."""

import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache

from gpupin.command.check.cpp.api import touches_gpus
from gpupin.command.check.cpp.index import Index, closure
from gpupin.command.check.cpp.lexing import Macro, Unit
from gpupin.command.check.cpp.macros import MAX_DEPTH, MAX_TOKENS, Expansion, Lookup
from gpupin.command.check.cpp.outline import Outline
from gpupin.command.check.cpp.words import words_in
from gpupin.command.check.files import is_header, read
from gpupin.command.check.source import CannotCheck, Source, Unchecked

_MAX_EXTRA_HEADERS = 2000


class Units:
    def __init__(self, sources: Iterable[Source]) -> None:
        self.unchecked: list[Unchecked] = []
        self._units: dict[str, Unit] = {}
        self._macros: Index[Unit] = Index()
        for source in sources:
            self._load(source)
        self.asked_for = {unit.source for unit in self._units.values()}
        self._link_includes()
        for unit in self._units.values():
            for name in unit.macros:
                if not name.startswith("__"):  # CPU builds define __global__ away
                    self._macros.add(name, unit, unit)

    def outlines(self) -> Iterator[tuple[Unit, Outline]]:
        for unit in self._units.values():
            lookup = self._macros_for(unit)
            expansion, unit.code = Expansion(unit.code, self._macros.names.keys(), lookup), ""
            try:
                outline = Outline(unit, expansion)
                gaps = list(_gaps(unit.source, expansion, outline, lookup))
                yield unit, outline
            except CannotCheck as error:
                gaps = [str(error)]
            if unit.source in self.asked_for:
                self.unchecked += (Unchecked(unit.source.path, gap) for gap in gaps)

    def _load(self, source: Source) -> Unit | None:
        folders = [os.path.dirname(path := os.path.abspath(source.path))]
        while (parent := os.path.dirname(folders[-1])) != folders[-1]:
            folders.append(parent)
        try:
            self._units[path] = Unit(source, tuple(folders))
        except CannotCheck as error:
            self.unchecked.append(Unchecked(source.path, str(error)))
        return self._units.get(path)

    def _link_includes(self) -> None:
        """Resolve each #include. Headers next to a file are read even if not asked for, as they may hold guards."""
        by_name: Index[Unit] = Index()
        units = list(self._units.values())
        for path, unit in self._units.items():
            by_name.add(os.path.basename(path), unit, unit)
        limit = len(units) + _MAX_EXTRA_HEADERS
        for unit in units:
            for include in unit.includes:
                path = os.path.normpath(os.path.join(unit.folders[0], include.path))
                found = self._units.get(path)
                if not found and len(units) < limit and is_header(path) and os.path.isfile(path):
                    try:
                        found = self._load(read(os.path.relpath(path)))
                    except CannotCheck:
                        continue
                    units += filter(None, [found])
                by_folder, ending = by_name.names.get(os.path.basename(path), {}), f"/{include.path}"
                near = (other for folder in unit.folders for other in by_folder.get(folder, ()))
                fitting = (other for other in near if f"/{other.source.path}".endswith(ending))
                unit.sees += filter(None, [found or next(fitting, None)])

    def _macros_for(self, unit: Unit) -> Lookup:
        names = self._macros.names

        @cache
        def included(name: str) -> Macro | None:
            for distance, owners in enumerate(self._macros.candidates(name, unit)):
                for owner in owners:
                    # A header may be on the build's include path, or rely on the file that includes it.
                    plausible = not distance or (name.isupper() and is_header(owner.source.path))
                    if plausible and owner is not unit:
                        return owner.macros[name][-1]
            return None

        def lookup(name: str, at: int) -> Macro | None:
            if name not in names:
                return None
            own = unit.macros.get(name, ())
            return own[index - 1] if (index := bisect_right(own, at, key=lambda m: m.at)) else included(name)

        return lookup


def _gaps(source: Source, expansion: Expansion, outline: Outline, lookup: Lookup) -> Iterator[str]:
    """Yield a reason for each part of the file that could not be read and might hide a problem."""
    used = set().union(*(words_in(function.body) for function in outline.functions if expansion.skipped))

    def text(word: str) -> str:
        return macro.body if (macro := lookup(word, len(source.text))) else ""

    for count, name in enumerate(sorted(expansion.skipped)):
        # Libraries such as GLM generate thousands of accessors, which do no GPU work.
        words = closure([name], lambda word: words_in(text(word)))
        if name in used or count > 20 or touches_gpus(" ".join(map(text, words)), words):
            yield f"{name} expands beyond {MAX_TOKENS} tokens or {MAX_DEPTH} levels, or the file's limit"
            break
    for at, reason in (
        (outline.unmatched, "the brace on line {} has no partner, so the file was checked only in part"),
        (outline.stray, "the launch on line {} is in no function that could be recognised"),
    ):
        if at is not None:
            yield reason.format(source.position(expansion.origin(at))[0])
