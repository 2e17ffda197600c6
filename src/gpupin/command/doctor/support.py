"""Say which parts of gpupin cannot work on this Python and torch."""

from collections.abc import Mapping

from gpupin.base import variables, versions
from gpupin.command.doctor.child import Probe
from gpupin.command.doctor.report import Report


def check_python(report: Report, probe: Probe) -> bool:
    """Return whether the Python is new enough to be asked about torch."""
    python = probe.python_release()
    if python is None or not (shortfall := versions.HOOKS.shortfall(python)):
        return True
    report.note("python", f"{versions.dotted(python)}, {probe.python}")
    fix = (
        f"the same torch on Python {versions.dotted(versions.HOOKS.python)} or newer, or go on without hooks"
    )
    report.find("too-old", shortfall, versions.WITHOUT_HOOKS, fix=fix)
    return False


def check_simulator(report: Report, probe: Probe) -> bool:
    """After torch has failed to start on the simulator: return whether that is because the environment is too old."""
    if variables.SIMULATE not in probe.env:
        return False
    facts = probe.run("facts", **{variables.SIMULATE: ""}).answer
    shortfall = facts and versions.SIMULATOR.shortfall(*_releases(facts))
    if shortfall:
        report.find("too-old", shortfall, fix="; or ".join(versions.WITHOUT_SIMULATOR))
    return bool(shortfall)


def note_missing_parts(report: Report, facts: Mapping[str, str]) -> None:
    """These are no findings, because they do not keep a job from its GPUs."""
    for part in (versions.HOOKS, versions.LOOPBACK, versions.LIBRARY, versions.SIMULATOR):
        if shortfall := part.shortfall(*_releases(facts)):
            report.note("not here", shortfall)
    if not facts["distributed"]:
        report.note("not here", "this build has no torch.distributed, which ranks need to work together")


def _releases(facts: Mapping[str, str]) -> tuple[tuple[int, int], tuple[int, int]]:
    return versions.parse_release(facts["python"]), versions.parse_release(facts["version"])
