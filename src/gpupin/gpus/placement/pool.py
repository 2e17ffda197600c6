"""Find the pool: the GPUs that could ever meet a request. Waiting cannot help a request that fails here."""

from collections.abc import Mapping
from typing import NamedTuple

from gpupin.base import variables
from gpupin.base.errors import GpupinError, bad_usage
from gpupin.base.text import count, printable, say
from gpupin.base.units import GIB, MIB
from gpupin.gpus.cluster.scheduler import find_scheduler
from gpupin.gpus.devices.grant import Grant
from gpupin.gpus.devices.model import Gpu, Machine, numbers
from gpupin.gpus.placement.agreements import Agreements, check_spare, find_agreements
from gpupin.gpus.placement.request import Request

_BUS_ORDER_FIX = f"export {variables.ORDER}={variables.BUS_ORDER}, if the numbers are nvidia-smi's"
_MIG_LIMIT = "a process can use only one MIG instance, and no GPU beside it"


class Candidates(NamedTuple):
    """A request's pool, and the look at the machine in which it was found."""

    machine: Machine
    grant: Grant
    pool: list[Gpu]


def find_candidates(request: Request, env: Mapping[str, str]) -> Candidates:
    """Look at the machine, and raise GpupinError if the request could never be met."""
    by_ordinal = any(name.startswith("cuda:") for name in request.on)
    machine, grant = find_scheduler(env).look_at_grant(
        links=(request.count or 0) > 1, need_order=by_ordinal, named=bool(request.on)
    )
    for notice in grant.notices:
        say(printable(notice))
    agreements = find_agreements(env)
    check_spare(agreements, machine)
    pool, left_out = find_pool(request, machine, grant, agreements)
    for notice in left_out:
        say(printable(notice))
    limit = agreements.per_user
    if limit and (request.count or len(pool)) > limit and not request.force:
        summary = f"asked for {request}, but {agreements.path} allows each user {count(limit, 'GPU')}"
        raise GpupinError(summary, fixes=[f"--gpus {limit}"])
    return Candidates(machine, grant, pool)


def find_pool(
    request: Request, machine: Machine, grant: Grant, agreements: Agreements | None = None
) -> tuple[list[Gpu], list[str]]:
    """The pool in the order of `--on`, and notices about what `--gpus all` leaves out."""
    _check_grant(grant)
    asked = _find_named(request, machine, grant) if request.on else list(grant.gpus)
    usable = [gpu for gpu in asked if not gpu.problem]
    several = (request.count or len(usable)) > 1 and not request.one_each
    reasons = {gpu: reason for gpu in asked if (reason := _ruled_out(gpu, request, several))}
    spare = [gpu for gpu in usable if agreements and agreements.is_spare(gpu)]
    named_by_mask = grant.mask is not None and spare == usable
    if agreements and not request.on and not named_by_mask:
        reasons |= {gpu: f"{agreements.path} keeps it spare, for --on {gpu.number}" for gpu in spare}
    pool = [gpu for gpu in asked if gpu not in reasons]
    evidence = [f"{gpu}: {reason}" for gpu, reason in reasons.items()]

    needed = request.count or (len(asked) if request.on else 1)
    if len(pool) >= needed:
        return pool, [f"leaving out {line}" for line in evidence if not request.count]

    if grant.mask is not None:
        evidence.insert(0, describe_grant(grant))
    smaller = f"--gpus {len(pool)}" if request.count else f"--on {numbers(pool)}"
    fixes = [smaller] if pool else []
    if _MIG_LIMIT in reasons.values():
        fixes.append("gpupin launch --isolate, which gives each rank an instance of its own")
    for split in (gpu for gpu in reasons if request.on and gpu.problem):
        if instances := [gpu for gpu in grant.gpus if gpu.index == split.index and not gpu.problem]:
            fixes.append(f"--on {instances[0].number}, or another of its instances ({numbers(instances)})")
    if request.memory and (largest := max((gpu.capacity or 0 for gpu in usable), default=0)) < request.memory:
        fixes.append(f"--memory {largest // GIB}GiB or less" if largest else "leave out --memory")
    there = f"only {count(len(pool), 'GPU')}" if pool else "no GPU"
    raise GpupinError(f"asked for {request}, but {there} here can serve", evidence, fixes)


def _check_grant(grant: Grant) -> None:
    if grant.unknown:
        raise GpupinError(
            f"it is unknown which GPUs {variables.MASK}={grant.mask} means",
            [grant.unknown],
            [_BUS_ORDER_FIX, f"put UUIDs in {variables.MASK}, or unset it and use --on"],
        )
    if not grant.gpus:
        raise GpupinError(
            f"{variables.MASK}={(grant.mask or '')[:200]!r} hides every GPU, and gpupin never widens it",
            fixes=[
                f"correct {variables.MASK}, or unset it unless a scheduler has set it",
                "--cpu, to run without GPUs",
            ],
        )


def _ruled_out(gpu: Gpu, request: Request, several: bool) -> str | None:
    if gpu.problem:
        return gpu.problem
    if several and gpu.mig is not None:
        return _MIG_LIMIT
    if request.memory and gpu.capacity is None:
        return "its memory cannot be read"
    if request.memory and gpu.capacity is not None and gpu.capacity < request.memory:
        return f"at most {gpu.capacity // MIB} MiB of it can ever be free"
    return None


def _find_named(request: Request, machine: Machine, grant: Grant) -> list[Gpu]:
    found: list[Gpu] = []
    for name in request.on:
        gpu = _find_ordinal(name, grant) if name.startswith("cuda:") else _find_gpu(name, machine)
        if gpu in found:
            raise bad_usage(f"--on names {gpu} twice")
        if gpu not in grant.gpus:
            fixes = [f"--on {numbers(grant.gpus)}, or some of those"]
            if name.isdecimal() and grant.order and int(name) < len(grant.order):
                fixes.append(f"--on cuda:{name}, for {_find_ordinal(f'cuda:{name}', grant)}")
            raise GpupinError(f"{gpu} is outside the grant", [describe_grant(grant)], fixes)
        found.append(gpu)
    return found


def _find_ordinal(name: str, grant: Grant) -> Gpu:
    if grant.order is None:
        raise GpupinError(
            f"it is unknown which GPU is {name}",
            ["CUDA may count differently from nvidia-smi here, and its driver could not be asked"],
            ["--on with nvidia-smi's number, as `gpupin list` shows it"],
        )
    for gpu in grant.gpus:
        if grant.ordinal(gpu) == int(name.removeprefix("cuda:")):
            return gpu
    raise GpupinError(f"there is no {name}", [f"cuda:{grant.ordinal(gpu)} = {gpu}" for gpu in grant.gpus])


def _find_gpu(name: str, machine: Machine) -> Gpu:
    matches = [gpu for gpu in machine.gpus if name == gpu.number or gpu.uuid.lower().startswith(name)]
    if len(matches) == 1:
        return matches[0]
    summary = f"{name} fits {len(matches)} GPUs" if matches else f"there is no GPU {name}"
    raise GpupinError(summary, [f"{gpu} {gpu.uuid}".rstrip() for gpu in matches or machine.gpus])


def describe_grant(grant: Grant) -> str:
    return f"{variables.MASK}={grant.mask} grants GPU {numbers(grant.gpus)}, and gpupin never widens it"
