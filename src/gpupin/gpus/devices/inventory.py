"""The machine as a process with a given environment sees it."""

from collections.abc import Mapping, Sequence

from gpupin.base import variables
from gpupin.gpus.devices.model import Gpu, Machine


def look(env: Mapping[str, str], *, links: bool = False) -> Machine:
    """The GPUs now, real or simulated. Raises GpupinError where there are none."""
    if spec := env.get(variables.SIMULATE):
        from gpupin.gpus.devices.simulated import simulated_machine

        return simulated_machine(spec)
    from gpupin.gpus.devices.nvml import read_machine

    return read_machine(links=links)


def look_again(env: Mapping[str, str], gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those of the GPUs that can still be read, as they are now. It wakes no others, unless numbers have changed."""
    wanted = {gpu.uuid for gpu in gpus}
    if not env.get(variables.SIMULATE):
        from gpupin.gpus.devices.nvml import read_only

        found = [gpu for gpu in read_only(sorted({gpu.index for gpu in gpus})) if gpu.uuid in wanted]
        if len(found) == len(wanted):
            return found
    return [gpu for gpu in look(env).gpus if gpu.uuid in wanted]
