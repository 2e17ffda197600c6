"""What the doctor has seen so far."""

from gpupin.base.text import printable
from gpupin.command.explain.causes import CAUSES
from gpupin.command.explain.finding import Finding


class Report:
    def __init__(self) -> None:
        self.facts: list[tuple[str, str]] = []
        self.findings: list[Finding] = []

    def note(self, topic: str, fact: str) -> None:
        self.facts.append((topic, printable(fact, 300)))

    def find(self, cause: str, summary: str, *evidence: str, fix: str | None = None) -> None:
        """Without a `fix`, the cause is one of `explain`'s, and has its fix."""
        shown = tuple(printable(line, 300) for line in evidence)
        self.findings.append(Finding(cause, printable(summary), shown, fix or CAUSES[cause].fix))
