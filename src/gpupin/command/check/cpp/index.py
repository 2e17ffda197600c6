"""Look a name up as a build probably would: in the file and its includes, then in ever wider folders."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

from gpupin.command.check.cpp.lexing import Unit

T = TypeVar("T")
_MAX_SEEN, _MAX_CANDIDATES = 1000, 200  # these keep the time linear where thousands of files share a name


def closure(start: Iterable[T], following: Callable[[T], Iterable[T]]) -> set[T]:
    """Return everything that is reachable from `start` by applying `following` repeatedly."""
    found = set(start)
    queue = list(found)
    for item in queue:
        for other in following(item):
            if other not in found:
                found.add(other)
                queue.append(other)
    return found


@lru_cache(maxsize=64)
def visible(unit: Unit) -> dict[Unit, None]:
    """Return `unit` and the files that it includes, directly or not, the nearest first."""
    found = {unit: None}
    queue = [unit]
    for current in queue:
        for other in current.sees:
            if other not in found and len(found) < _MAX_SEEN:
                found[other] = None
                queue.append(other)
    return found


class Index(Generic[T]):
    def __init__(self) -> None:
        self.names: dict[str, dict[Unit | str, list[T]]] = {}

    def add(self, name: str, unit: Unit, item: T) -> None:
        by_owner = self.names.setdefault(name, {})
        keys: tuple[Unit | str, ...] = unit, *unit.folders
        for owner in keys:
            if len(items := by_owner.setdefault(owner, [])) < _MAX_CANDIDATES:
                items.append(item)

    def candidates(self, name: str, unit: Unit) -> Iterator[Sequence[T]]:
        """Yield groups of items called `name`: those that `unit` includes, then those under each folder above it."""
        by_owner, seen = self.names.get(name, {}), visible(unit)
        shared = [owner for owner in by_owner if owner in seen] if len(by_owner) < len(seen) else seen
        yield [item for owner in shared for item in by_owner.get(owner, ())]
        yield from (by_owner[folder] for folder in unit.folders if folder in by_owner)
