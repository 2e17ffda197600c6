"""The checks that need no torch: from the hardware to the mask, and the folders that jobs share."""

import os
import shutil
import stat
from collections.abc import Mapping

from gpupin.base import variables
from gpupin.base.errors import GpupinError
from gpupin.base.text import listed
from gpupin.base.units import GIB, format_size
from gpupin.command.doctor.report import Report
from gpupin.gpus.claims.folder import claims_path
from gpupin.gpus.cluster.scheduler import find_scheduler
from gpupin.gpus.devices.absent import gpu_vendors
from gpupin.gpus.devices.inventory import look
from gpupin.gpus.devices.model import NO_PERMISSION, Gpu, Machine, numbers
from gpupin.gpus.devices.nvml import Driver

_CONTAINER_FIX = "docker run --gpus all, apptainer --nv, or a limit for nvidia.com/gpu in the pod"
_PERMISSION_FIX = "ls -l /dev/nvidia* shows which group may use them; in a job or container, ask for the GPU"
_SHARED_MEMORY = "/dev/shm"


def in_container() -> bool:
    marks = ("/.dockerenv", "/run/.containerenv", "/.singularity.d", "/var/run/secrets/kubernetes.io")
    return any(map(os.path.exists, marks))


def check_gpus(report: Report, driver: Driver, env: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that this process may use."""
    scheduler = find_scheduler(env)
    try:
        machine: Machine | None = look(env)
    except GpupinError as error:
        machine = None
        if not scheduler.lacks_gpus():  # a scheduler can hide the GPUs that it has not given
            _explain_absence(report, driver, error)
    for gpu in machine.gpus if machine else ():
        report.note(f"GPU {gpu.number}", gpu.problem or f"{gpu.name}, {format_size(gpu.total)}")
    report.note("mask", repr(env[variables.MASK]) if variables.MASK in env else "not set")
    if machine is None and not scheduler.lacks_gpus():
        return []
    try:
        machine, grant = scheduler.look_at_grant()
    except GpupinError as error:
        report.find("no-gpu-visible", error.summary, *error.evidence, fix="; or ".join(error.fixes))
        return []

    split = {gpu.index for gpu in machine.gpus if gpu.mig is not None}
    for gpu in grant.gpus:
        if gpu.problem and not (gpu.mig is None and gpu.index in split):
            if gpu.problem == NO_PERMISSION:
                report.find("no-permission", f"{gpu}: {gpu.problem}", fix=_PERMISSION_FIX)
            else:
                fix = "use the others with `gpupin run`; `dmesg | grep Xid` and nvidia-smi tell an administrator more"
                report.find("gpu-unavailable", f"{gpu}: {gpu.problem}", fix=fix)
    fix = f"unset {variables.MASK}, or name GPUs from among {numbers(machine.gpus)}"
    if scheduler.in_allocation and not scheduler.hides_other_gpus:
        fix = f"leave {variables.MASK} as {scheduler.name} sets it, since the other GPUs belong to other jobs"
    if grant.unknown:
        report.note("mask", f"its meaning is unknown: {grant.unknown}")
    elif not grant.gpus:
        report.find(
            "no-gpu-visible", f"{variables.MASK}={grant.mask!r:.200} hides every GPU", *grant.notices, fix=fix
        )
    elif grant.notices:
        report.find("invalid-device", "the mask does not do what it seems to", *grant.notices, fix=fix)
    return [gpu for gpu in grant.gpus if not gpu.problem]


def _explain_absence(report: Report, driver: Driver, error: GpupinError) -> None:
    vendors = gpu_vendors()
    bus = f"GPUs on the PCI bus: {listed(sorted(vendors)) or 'none'}"
    if driver.failure == "mismatch":
        report.find(
            "driver-mismatch", error.summary, fix="reboot, so that the upgraded kernel module is loaded"
        )
    elif driver.failure == "permission":
        report.find("no-permission", error.summary, fix=_PERMISSION_FIX)
    elif driver.failure == "absent" and "NVIDIA" not in vendors:
        fix = "use a machine with one (on a cluster, a compute node), or `gpupin run --simulate 1`"
        report.find("no-hardware", "this machine has no NVIDIA GPU", bus, error.summary, fix=fix)
    elif driver.failure != "unloaded" and in_container() and not os.path.exists("/dev/nvidia0"):
        report.find(
            "no-gpu-visible", "this container was started without GPUs", error.summary, fix=_CONTAINER_FIX
        )
    else:
        fix = "install the NVIDIA driver, or load it: `sudo modprobe nvidia` says why that fails"
        report.find("no-driver", error.summary, bus, fix=fix)


def check_shared_memory(report: Report, path: str = _SHARED_MEMORY) -> None:
    try:
        space = shutil.disk_usage(path)
    except OSError as error:
        report.find("shared-memory", f"{path} cannot be used: {error.strerror}")
        return
    report.note(path, f"{format_size(space.free)} free of {format_size(space.total)}")
    if space.free < GIB // 4:
        report.find(
            "shared-memory", f"{path} has only {format_size(space.free)} free, and loader workers need it"
        )


def check_claims(report: Report, env: Mapping[str, str]) -> None:
    path = claims_path(env)
    report.note("claims", path)
    folder = os.path.realpath(path)
    closed = []
    needed = stat.S_IRWXO  # others must be able to write in the folder, and to pass through those above it
    while folder != "/":
        mode = stat.S_IMODE(os.stat(folder).st_mode) if os.path.exists(folder) else 0o777
        # A folder that is open only to a group has been shared with that group on purpose.
        if mode & needed != needed and mode >> 3 & needed != needed:
            closed.append(f"{folder} has mode {mode:o}")
        folder, needed = os.path.dirname(folder), stat.S_IXOTH
    if closed:
        fix = f"give all users the same {variables.CLAIMS_DIR}, with mode 1777"
        report.find(
            "private-claims", "other users cannot see your claims, and may take your GPUs", *closed, fix=fix
        )
    elif in_container() and variables.CLAIMS_DIR not in env and not os.path.ismount(path):
        report.note("claims", "jobs outside this container see them only if it shares that folder")
