"""What the simulator's modules share: an untyped `torch._C`, type aliases and the "cannot be simulated" error."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from gpupin.base.errors import GpupinError

C: Any = torch._C

Function = Callable[..., Any]
Arguments = Sequence[Any]
Keywords = dict[str, Any]


def cannot_simulate(what: str) -> GpupinError:
    return GpupinError(f"{what} cannot be simulated", fixes=["run this part on a real GPU, or skip it"])


def refusing(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise cannot_simulate(what)

    return refuse
