"""`@pytest.mark.gpus(...)`, read and checked."""

from typing import Any, NamedTuple

from gpupin.base.errors import bad_usage
from gpupin.base.units import parse_duration, parse_size
from gpupin.gpus.devices.simulated import MAX_GPUS

MODES = ("auto", "real", "simulated")


class Needs(NamedTuple):
    gpus: int
    ranks: int | None  # None for one plain process, without rank variables
    memory: str | None
    mode: str
    strict: bool
    independent: bool
    timeout: float | None

    @property
    def machine(self) -> str:
        return f"{self.gpus}x{self.memory}" if self.memory else str(self.gpus)


def read_marker(
    count: Any = None,
    *,
    ranks: Any = None,
    memory: Any = None,
    mode: Any = "auto",
    strict: Any = False,
    independent: Any = False,
    timeout: Any = None,
) -> Needs:
    if count is None:
        count = ranks if type(ranks) is int and ranks > 0 else 1
    if isinstance(timeout, str):
        timeout = parse_duration(timeout)
    if type(count) is not int or not 1 <= count <= MAX_GPUS:
        raise bad_usage(f"gpus() takes a count from 1 to {MAX_GPUS}, not {count!r}")
    if ranks is not None and (type(ranks) is not int or not 1 <= ranks <= count):
        raise bad_usage(f"each rank needs a GPU, so ranks must be from 1 to {count}, not {ranks!r}")
    if mode not in MODES:
        raise bad_usage(f"mode must be one of {MODES}, not {mode!r}")
    if strict and ranks is None:
        raise bad_usage("strict=True keeps each rank on its GPU, so it needs ranks=")
    if independent and ranks is None:
        raise bad_usage("independent=True lets each rank work alone, so it needs ranks=")
    if timeout is not None and (type(timeout) not in (int, float) or not timeout > 0):
        raise bad_usage(f"timeout must be a number of seconds, not {timeout!r}")
    if memory is not None:
        parse_size(memory := str(memory))
    return Needs(count, ranks, memory, mode, bool(strict), bool(independent), timeout)
