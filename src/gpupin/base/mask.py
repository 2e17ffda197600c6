"""The grammar of CUDA_VISIBLE_DEVICES.

NVIDIA documents only part of it. For the rest this follows torch's imitation of the driver.
"""

from __future__ import annotations  # the start-up hooks load this in older Pythons too

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpupin.base import variables

_LEADING_NUMBER = re.compile(r"[+-]?[0-9]+")
_HIDES_ON_PURPOSE = ("", "-1", "NoDevFiles")
_VARIABLE_LOOKALIKE = (
    r"(?i)(CUDA|GPU|NV)S?_?(VIS[A-Z]*|AVAI[A-Z]*)_?(DE?V[A-Z]*|GPUS?)|CUDA_?DEVICES?_?VIS[A-Z]*"
)


class Reading(NamedTuple):
    """What CUDA makes of a mask."""

    positions: tuple[int, ...]  # into the devices that it was read against; cuda:0 first
    surprise: str | None = None  # how that differs from what its author must have meant
    unknown_uuid: bool = False  # it has a UUID that fits none of the devices, or several


def names_uuids(mask: str) -> bool:
    return mask.startswith(("GPU-", "MIG-"))


def read_mask(mask: str, uuids: Sequence[str]) -> Reading:
    """Read a mask against devices with these UUIDs, in the order in which CUDA numbers them."""
    return _read_uuids(mask, uuids) if names_uuids(mask) else _read_indices(mask, len(uuids))


def _read_indices(mask: str, total: int) -> Reading:
    entries = [entry.strip() for entry in mask.split(",")]
    indices: list[int] = []
    surprise = None
    for position, entry in enumerate(entries):
        match = _LEADING_NUMBER.match(entry)
        # Slicing keeps int() within its limit on digits.
        index = int(match[0][:100]) if match else -1
        if index in indices:
            return Reading((), f"{index} is repeated, which voids the whole list")
        if index < 0:
            if entry not in _HIDES_ON_PURPOSE or any(entries[position + 1 :]):
                surprise = surprise or f"CUDA stops reading at {entry!r}"
            break
        if match and match[0] != entry:
            surprise = surprise or f"CUDA reads {entry!r} as just {index}"
        indices.append(index)
    for position, index in enumerate(indices):
        if index >= total:
            return Reading(
                tuple(indices[:position]), f"there is no GPU {index}, and CUDA stops reading there"
            )
    return Reading(tuple(indices), surprise)


def _read_uuids(mask: str, uuids: Sequence[str]) -> Reading:
    entries = mask.split(",")
    prefixes: list[str] = []
    surprise = None
    for position, entry in enumerate(entries):
        if entry in prefixes:
            return Reading((), f"{entry} is repeated, which voids the whole list")
        if not entry.startswith(mask[:4]):
            surprise = f"CUDA stops reading at {entry!r}" if any(entries[position:]) else None
            break
        prefixes.append(entry)
    positions: list[int] = []
    for prefix in prefixes:
        matches = [position for position, uuid in enumerate(uuids) if uuid.startswith(prefix)]
        if len(matches) != 1:
            fault = "fits several GPUs" if matches else "fits no GPU here"
            return Reading(tuple(positions), f"{prefix} {fault}, and CUDA stops reading there", True)
        if matches[0] in positions:
            return Reading((), f"{prefix} names a GPU again, which voids the whole list")
        positions.append(matches[0])
    return Reading(tuple(positions), surprise)


def misspelt_variables(env: Mapping[str, str]) -> list[str]:
    """Notices for variables that were probably meant to be the mask or the order."""
    notices = []
    for name in env:
        # Beside the mask, LSF sets CUDA_VISIBLE_DEVICES1 and so on, for each of the job's tasks.
        numbered = name.rstrip("0123456789") == variables.MASK and variables.MASK in env
        if numbered or name in (variables.MASK, variables.ORDER):
            continue
        # The first test spares most launches a millisecond, for compiling the pattern.
        may_be = "VIS" in name.upper() or "AVAI" in name.upper()
        if (may_be and re.fullmatch(_VARIABLE_LOOKALIKE, name)) or _one_slip_apart(
            name.upper(), variables.MASK
        ):
            notices.append(f"{name} is set, but CUDA ignores it: the name is {variables.MASK}")
        elif _one_slip_apart(name.upper(), variables.ORDER):
            notices.append(f"{name} is set, but CUDA ignores it: the name is {variables.ORDER}")
    return notices


def _one_slip_apart(typed: str, meant: str) -> bool:
    """Equal but for at most two neighbouring letters: one dropped, added, changed, or two swapped."""
    if abs(len(typed) - len(meant)) > 1:
        return False
    while typed and meant and typed[0] == meant[0]:
        typed, meant = typed[1:], meant[1:]
    while typed and meant and typed[-1] == meant[-1]:
        typed, meant = typed[:-1], meant[:-1]
    return max(len(typed), len(meant)) <= 2
