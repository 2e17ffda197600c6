"""What a machine's users have agreed on, in /etc/gpupin.toml. As with claims, only gpupin observes it."""

import os
import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from gpupin.base import variables
from gpupin.base.errors import GpupinError
from gpupin.base.text import printable, say
from gpupin.gpus.cluster.scheduler import find_scheduler
from gpupin.gpus.devices.model import Gpu, Machine
from gpupin.gpus.placement.request import make_request

_DEFAULT_PATH = "/etc/gpupin.toml"
_MAX_BYTES = 64 * 1024
_MAX_WARNINGS = 10
_STATEMENT = r"[^\s=]+[^\S\n]*=\s*\[[^\]=]*\].*|\S.*"  # a list may take several lines
_EXAMPLE = "the file takes spare = [0] and per_user = 4"


class Agreements(NamedTuple):
    path: str = _DEFAULT_PATH
    spare: tuple[str, ...] = ()  # the GPUs that are never chosen unless named, as --on names them
    per_user: int | None = None  # the most GPUs that one user holds at a time

    def is_spare(self, gpu: Gpu) -> bool:
        return any(_names(name, gpu) for name in self.spare)


def find_agreements(env: Mapping[str, str]) -> Agreements:
    """There are none for simulated GPUs, or where a scheduler or an outer job has already given out the GPUs."""
    path = env.get(variables.CONFIG) or _DEFAULT_PATH
    if path == _DEFAULT_PATH and not os.path.lexists(path):
        return Agreements()
    if variables.SIMULATE in env or variables.CLAIMS in env or find_scheduler(env).in_allocation:
        return Agreements()
    return _read(path)


def check_spare(agreements: Agreements, machine: Machine) -> None:
    for name in agreements.spare:
        if not any(_names(name, gpu) for gpu in machine.gpus):
            _warn(f"{agreements.path} keeps GPU {name} spare, but there is no such GPU here")


@cache
def _warn(mistake: str) -> None:
    """A mistake in the file is only a warning, because an error would stop every user's jobs."""
    say(printable(f"warning: {mistake}", 400))


@cache
def _read(path: str) -> Agreements:
    """Each setting is parsed alone, so that a mistake in one does not lift the others."""
    from gpupin.base.toml import read_text

    try:
        text = read_text(path, _MAX_BYTES, errors="replace")
    except (GpupinError, ImportError) as error:  # `pin()` may run in a Python without gpupin's dependencies
        reason = error.summary if isinstance(error, GpupinError) else f"cannot read {path}: {error}"
        if path == _DEFAULT_PATH:
            _warn(f"{reason}; going on without it")
            return Agreements()
        _warn(f"{reason}, so {variables.CONFIG} is ignored")
        return find_agreements({})

    agreements, mistakes = Agreements(path), []
    text = "\n".join(line.partition("#")[0] for line in text.splitlines())  # no value here has a #
    for statement in re.finditer(_STATEMENT, text):
        agreements, mistake = _with_setting(agreements, statement[0])
        if mistake:
            mistakes.append((text.count("\n", 0, statement.start()) + 1, mistake))
    for line, mistake in mistakes[:_MAX_WARNINGS]:
        _warn(f"{path}:{line}: {mistake}")
    return agreements


def _with_setting(agreements: Agreements, statement: str) -> tuple[Agreements, str | None]:
    """Apply what can be read of one statement, and describe the rest."""
    from gpupin.base.toml import parse_toml

    plain = " ".join(statement.split())  # a space that was pasted from a web page is none to TOML
    shown = printable(plain, 80)
    try:
        ((key, value),) = parse_toml(plain).items()
    except ValueError:
        return agreements, f"ignoring `{shown}`, which is not TOML; {_EXAMPLE}"
    if key == "per_user" and re.fullmatch(r"[1-9][0-9]{0,8}", str(value)):
        value = int(value)
        if agreements.per_user is None:
            return agreements._replace(per_user=value), None
        lower = min(value, agreements.per_user)
        return agreements._replace(per_user=lower), f"per_user is set twice, and {lower} holds"
    if key != "spare":
        return agreements, f"ignoring `{shown}`; {_EXAMPLE}"
    mistake = "spare is set twice, and both hold" if agreements.spare else None
    for entry in value if isinstance(value, list) else [value]:
        if names := _gpu_names(entry):
            agreements = agreements._replace(spare=(*agreements.spare, *names))
        else:
            mistake = f"ignoring {entry!r} in spare, which takes nvidia-smi's numbers or UUIDs"
    return agreements, mistake


def _gpu_names(entry: object) -> tuple[str, ...]:
    try:
        names = make_request(on=str(entry)).on
    except GpupinError:
        return ()
    return () if any(name.startswith("cuda:") for name in names) else names


def _names(name: str, gpu: Gpu) -> bool:
    return name in (gpu.number, str(gpu.index)) or (
        not name.isdecimal() and gpu.uuid.lower().startswith(name)
    )
