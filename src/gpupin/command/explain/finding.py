"""What `explain` and `doctor` report."""

from typing import NamedTuple

from gpupin.base.text import printable


class Finding(NamedTuple):
    cause: str  # an id that stays the same across releases
    summary: str
    evidence: tuple[str, ...]
    fix: str

    def __str__(self) -> str:
        lines = [f"{self.cause}: {self.summary}", *(f"  {line}" for line in self.evidence)]
        return "\n".join(map(printable, [*lines, f"  try: {self.fix}"]))
