"""Who holds each GPU, as the calling process sees it. What the caller and its ancestors hold does not block it."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gpupin.base import variables
from gpupin.base.procfs import age, lineage
from gpupin.base.text import printable
from gpupin.base.units import format_age, format_size
from gpupin.gpus.claims.claim import Claim
from gpupin.gpus.devices.model import Gpu, GpuProcess
from gpupin.gpus.devices.processes import identify, pid_space, user_name
from gpupin.gpus.placement.idle import judge


class Occupancy(NamedTuple):
    """A GPU together with whatever holds it. Variables of this type are called `card`."""

    gpu: Gpu
    claims: tuple[Claim, ...] = ()  # the claims that compete with the caller
    busy: bool = False  # in use by processes that are not the caller's
    owned: bool = False  # held by a job that the caller runs inside
    spare: int | None = None  # free memory, less what sharers have claimed and not yet used
    doubt: str | None = None  # why it is only a guess that the GPU is not busy
    assured: bool = False  # `--force` or a scheduler has said that the GPU is the caller's

    @property
    def state(self) -> str:
        if self.gpu.problem:
            return "unavailable"
        return "claimed" if self.claims else "busy" if self.busy else "free"

    def fits(self, memory: int | None) -> bool:
        """Whether a job can start here now: alone if `memory` is None, else as a sharer."""
        # The process that seems to lock an exclusive GPU may be an MPS server that was not recognised.
        locked = self.claims or (self.busy and not self.assured)
        if self.gpu.problem or (self.gpu.one_process and locked):
            return False
        if memory is None:
            return not self.claims and (self.owned or not self.busy)
        ids = {claim.id for claim in self.claims}
        outermost = (claim for claim in self.claims if ids.isdisjoint(claim.parents))
        return all(claim.memory for claim in outermost) and (self.spare or 0) >= memory

    def will_fit(self, memory: int | None) -> bool:
        """Whether a job could start here once all claims had ended. Processes that predate the claims would stay."""
        if not self.claims or self.gpu.problem:
            return self.fits(memory)
        held = [claim for claim in self.claims if not claim.waiting]
        left = [p for p in self.gpu.processes or () if held and all(p.pid in claim.beside for claim in held)]
        if memory is None:
            return self.owned or not left
        return (self.gpu.capacity or 0) - sum(process.memory or 0 for process in left) >= memory

    def assure(self) -> "Occupancy":
        """The same GPU with gpupin's guesses set aside, as `--force` and a scheduler's allocation demand."""
        spare = self.spare
        if spare is not None and self.gpu.blind_spot:
            spare += self.gpu.unlisted or 0
        return self._replace(owned=True, assured=True, spare=spare)

    def with_claim(self, claim: Claim) -> "Occupancy":
        spare = self.spare and max(0, self.spare - (claim.memory or 0))
        return self._replace(claims=(*self.claims, claim), spare=spare)


def own_claims(claims: Sequence[Claim], env: Mapping[str, str]) -> tuple[str, ...]:
    """The ids of the live claims that the caller runs under.

    A job may clear its environment, and a daemon loses its ancestors. So a claim counts if either
    GPUPIN_CLAIMS names it or an ancestor holds it.
    """
    held = [claim for claim in claims if not claim.waiting]
    named = env.get(variables.CLAIMS, "").split(",")
    family = lineage(os.getpid()) if held else []
    return tuple(claim.id for claim in held if claim.id in named or _is_among(claim, family))


def own_shells(claims: Sequence[Claim], named: Sequence[str]) -> list[Claim]:
    """The claims of this user's shells on any of those GPUs. A job that names such a GPU runs as if in that shell."""
    shells = (claim for claim in claims if claim.shell and not claim.waiting and claim.uid == os.geteuid())
    return [claim for claim in shells if not set(claim.gpus).isdisjoint(named)]


def survey(gpus: Iterable[Gpu], claims: Sequence[Claim], own: Sequence[str] = ()) -> list[Occupancy]:
    return [_survey(gpu, claims_on(gpu, claims), own) for gpu in gpus]


def claims_on(gpu: Gpu, claims: Iterable[Claim]) -> list[Claim]:
    return [claim for claim in claims if gpu.uuid in claim.gpus and not claim.waiting]


def claims_behind(process: GpuProcess, claims: Sequence[Claim]) -> list[Claim]:
    """The claims of the jobs that a process belongs to, outermost first."""
    family = lineage(process.pid) if claims else []
    return [claim for claim in claims if _is_among(claim, family)]


def _is_among(claim: Claim, pids: Sequence[int]) -> bool:
    return claim.pid in pids and claim.pid_space == pid_space()


def _survey(gpu: Gpu, claims: list[Claim], own: Sequence[str]) -> Occupancy:
    enclosing = {claim.id for claim in claims if claim.id in own}
    others = [claim for claim in claims if claim.id not in own]
    # The outer job has already won the GPU, so a job inside it competes only with the other jobs inside it.
    rivals = tuple(claim for claim in others if enclosing.issubset(claim.parents))
    # An inner job's memory is part of its outer job's claim, and must not be counted twice.
    ids = {claim.id for claim in others}
    promised = sum(_unused(gpu, claim) for claim in others if ids.isdisjoint(claim.parents))
    spare = None if gpu.free is None else max(0, gpu.free - promised)
    busy, doubt = judge(gpu)
    return Occupancy(gpu, rivals, busy, bool(enclosing), spare, doubt)


def _unused(gpu: Gpu, claim: Claim) -> int:
    """The memory that a sharer has claimed but not yet allocated."""
    if not claim.memory:
        return 0
    used = sum(process.memory or 0 for process in gpu.processes or () if claims_behind(process, [claim]))
    return max(0, claim.memory - used)


def describe(occupancy: Occupancy) -> str:
    """One line: `GPU 3 (Tesla V100): busy, 11.7 GiB free; ada, pid 512, python serve.py, 20.0 GiB`."""
    gpu = occupancy.gpu
    if gpu.problem:
        return f"{gpu}: {gpu.problem}"
    memory = "free memory unknown" if occupancy.spare is None else f"{format_size(occupancy.spare)} free"
    held = holders(occupancy)
    if len(held) > 3:
        held[3:] = [f"and {len(held) - 3} more"]
    return "; ".join([f"{gpu}: {'idle' if occupancy.state == 'free' else occupancy.state}, {memory}", *held])


def holders(occupancy: Occupancy) -> list[str]:
    """A line for each claim, and for each job's process outside those claims."""
    gpu = occupancy.gpu
    lines = [describe_claim(claim) for claim in dict.fromkeys(occupancy.claims)]
    for process in gpu.processes or ():
        if process.is_job and not claims_behind(process, occupancy.claims):
            lines.append(describe_process(process))
    if occupancy.busy and not lines:
        why = "cannot be listed" if gpu.processes is None else "are hidden, as in another container"
        lines.append(f"its processes {why}")
    return lines


def describe_process(process: GpuProcess) -> str:
    user, command = identify(process.pid)
    memory = None if process.memory is None else format_size(process.memory)
    seconds = age(process.pid)
    lasted = None if seconds is None else f"for {format_age(seconds)}"
    return _joined(user, f"pid {process.pid}", command and printable(command, 60), memory, lasted)


def claim_age(claim: Claim) -> float | None:
    """The seconds for which the job has held its GPUs, or has waited."""
    start = claim.since if claim.waiting else claim.served
    return max(0, time.time() - start) if start else None


def describe_claim(claim: Claim) -> str:
    pid = f"pid {claim.pid}" if claim.pid_space == pid_space() else "in another container"
    seconds = claim_age(claim)
    return _joined(
        user_name(claim.uid),
        pid,
        claim.program and printable(claim.program, 60),
        claim.run_id and f"run {printable(claim.run_id, 60)}",
        f"sharing {format_size(claim.memory)}" if claim.memory else None,
        "ahead in the queue" if claim.waiting else None,
        None if seconds is None else f"for {format_age(seconds)}",
    )


def _joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))
