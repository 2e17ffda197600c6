"""The grant: the GPUs that the inherited CUDA_VISIBLE_DEVICES (the mask) allows, and their CUDA ordinals."""

from collections.abc import Mapping
from typing import NamedTuple

from gpupin.base import variables
from gpupin.base.mask import misspelt_variables, names_uuids, read_mask
from gpupin.gpus.devices import driver
from gpupin.gpus.devices.model import Gpu, Machine, numbers


class Grant(NamedTuple):
    gpus: tuple[Gpu, ...]
    order: tuple[str, ...] | None  # the UUIDs of cuda:0, cuda:1..., if known
    mask: str | None = None
    unknown: str | None = None  # why the mask's numbers could not be matched to GPUs
    notices: tuple[str, ...] = ()

    def ordinal(self, gpu: Gpu) -> int | None:
        return self.order.index(gpu.uuid) if self.order and gpu.uuid in self.order else None


def find_grant(machine: Machine, env: Mapping[str, str], *, need_order: bool = False) -> Grant:
    """Asking the CUDA driver is slow, so without `need_order` it is asked only if the mask's meaning is in doubt."""
    mask = env.get(variables.MASK)
    doubt = _doubt_about_order(machine, env)
    notices = misspelt_variables(env)

    if mask is None:
        counted = None if doubt else machine.gpus
        if doubt and need_order:
            counted = _ask_driver(machine, env)
        return Grant(machine.gpus, _uuids(counted) if counted else None, notices=tuple(notices))

    devices = machine.gpus if names_uuids(mask) else machine.whole_gpus
    by_alias = {gpu.alias: gpu.uuid for gpu in devices}
    by_uuid = ",".join(by_alias.get(entry, entry) for entry in mask.split(","))
    reading = read_mask(by_uuid, [gpu.uuid for gpu in devices])
    named = tuple(devices[position] for position in reading.positions)
    grant = Grant(named, _uuids(named), mask)
    if doubt and grant.gpus and not names_uuids(mask):
        asked = _ask_driver(machine, env)
        if asked is not None:
            grant = Grant(asked, _uuids(asked), mask)
        elif len(grant.gpus) == len(machine.gpus):
            grant = Grant(named, None, mask)
        else:
            grant = Grant((), None, mask, unknown=f"{doubt}, and the CUDA driver could not be asked")
    if reading.surprise:
        left = f"only GPU {numbers(grant.gpus)}" if grant.gpus else "no GPU"
        result = "" if grant.unknown else f", so it shows {left}"
        notices.append(f"{variables.MASK}={mask[:200]!r}: {reading.surprise}{result}")
    return grant._replace(notices=tuple(notices))


def _uuids(gpus: tuple[Gpu, ...]) -> tuple[str, ...]:
    return tuple(gpu.uuid for gpu in gpus)


def _doubt_about_order(machine: Machine, env: Mapping[str, str]) -> str | None:
    """Why CUDA's numbers may not be nvidia-smi's here."""
    if machine.simulated:
        return None
    if not machine.plain_numbers:
        return "CUDA counts in its own way beside MIG, MPS or a GPU that cannot be opened"
    if env.get(variables.ORDER) != variables.BUS_ORDER and len({gpu.name for gpu in machine.gpus}) > 1:
        return "on mixed cards CUDA counts the fastest first, not as nvidia-smi does"
    return None


def _ask_driver(machine: Machine, env: Mapping[str, str]) -> tuple[Gpu, ...] | None:
    by_digits = {gpu.uuid.removeprefix("GPU-").removeprefix("MIG-"): gpu for gpu in machine.gpus}
    answer = driver.ask_visible(env)
    if answer is None or not all(digits in by_digits for digits in answer):
        return None
    return tuple(by_digits[digits] for digits in answer)
