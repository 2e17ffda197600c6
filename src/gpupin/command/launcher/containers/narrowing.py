"""Turn a container's own choice of GPUs into some of the job's. It may narrow what the job has, and never widen it."""

from collections.abc import Sequence

from gpupin.base import variables
from gpupin.base.errors import GpupinError
from gpupin.base.text import count
from gpupin.gpus.devices.model import Gpu, numbers
from gpupin.gpus.placement.plan import Plan, ProcessSpec

_NONE = ("", "none", "void", "-1")


def visible_to(process: ProcessSpec, plan: Plan) -> list[Gpu]:
    """The GPUs that the process's mask shows, in its order. A rank sees the other ranks' too."""
    by_entry = {entry: gpu for gpu in plan.gpus for entry in (gpu.number, gpu.uuid)}
    return [by_entry[entry] for entry in process.env[variables.MASK].split(",") if entry in by_entry]


def named(choice: str, gpus: Sequence[Gpu], setting: str, *, by_place: bool) -> list[Gpu]:
    """The GPUs that a list of nvidia-smi's numbers or UUIDs names. `setting` is how the user wrote it.

    With `by_place`, numbers that are not the job's own count from 0 among its GPUs.
    """
    entries = [entry.strip() for entry in choice.strip("\"' ").split(",")]
    if entries[0] in _NONE or not gpus:
        return []
    if entries == ["all"]:
        return list(gpus)
    found = [gpu for entry in entries for gpu in gpus if _names(entry, gpu)]
    if len(found) == len(entries):
        return list(dict.fromkeys(found))
    if by_place and all(entry in map(str, range(len(gpus))) for entry in entries):
        return [gpus[int(entry)] for entry in dict.fromkeys(entries)]
    raise GpupinError(
        f"the container's {setting[:200]} reaches outside the job's GPUs",
        [f"the job has GPU {numbers(gpus)}"],
        [f"--on {','.join(entries)[:200]}, to give the job what it asks for", "remove that setting"],
    )


def _names(entry: str, gpu: Gpu) -> bool:
    return entry == gpu.number or (len(entry) > len("GPU-") and gpu.uuid.startswith(entry))


def first(wanted: int, gpus: Sequence[Gpu], setting: str) -> list[Gpu]:
    if gpus and wanted > len(gpus):
        summary = f"the container's {setting[:200]} asks for {wanted} GPUs, and the job has {count(len(gpus), 'GPU')}"
        raise GpupinError(summary, fixes=[f"gpupin run --gpus {wanted} ...", "remove that setting"])
    return list(gpus[:wanted])
