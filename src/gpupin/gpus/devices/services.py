"""Tell the compute processes that are not jobs: the desktop's programs, and the MPS server.

NVML lists these exactly as it lists a training job. A program's name settles the matter where it is known, but a
container sees no names. There the size and the GPU's load decide, and the result is marked as a guess.

What must hold: in doubt a process is a job. A job that renders, as with MuJoCo and EGL, both computes and draws
(nvidia-smi's type C+G) just as a remote desktop does, so that type alone proves nothing.
"""

import os
import re

from gpupin.base import procfs
from gpupin.base.units import MIB
from gpupin.gpus.devices.model import DESKTOP, MPS_SERVER, Gpu, GpuProcess

_DESKTOP_PROGRAM = re.compile(
    r"Xorg|Xwayland|gnome-(shell|remote-desktop-daemon)|kwin_\w+|plasmashell|krdpserver|xdg-desktop-portal.*"
    r"|sunshine|nxnode\.bin|nxcodec\.bin|dcvagent|rustdesk|anydesk|TeamViewer_Desktop|chrome-remote-desktop.*"
)
_JOB_PROGRAM = re.compile(r"python.*|pt_.*|ray::.*")  # torch and Ray rename their workers
# Published nvidia-smi outputs show an MPS server with 25 to 60 MiB, and most remote desktops with under 300.
_MPS_SERVER_SIZES = range(20 * MIB, 64 * MIB)
_SMALL = 300 * MIB


def mark_services(gpu: Gpu) -> Gpu:
    """The same GPU, with `service` set on each compute process that is not a job."""
    if not gpu.processes:
        return gpu
    processes = tuple(_marked(process, gpu) for process in gpu.processes)
    # The exclusive mode admits one context. If that is the MPS server's, any number of its clients can run.
    shared = any(process.service == MPS_SERVER for process in processes)
    return gpu._replace(processes=processes, one_process=gpu.one_process and not shared)


def _marked(process: GpuProcess, gpu: Gpu) -> GpuProcess:
    if not process.compute or process.mps_client:
        return process
    name = _program(process.pid)
    # Before Volta, the server is charged with its clients' memory, so a large server is not idle.
    if name == "nvidia-cuda-mps-server" and (process.memory or 0) <= _SMALL:
        return process._replace(service=MPS_SERVER)
    # In the exclusive mode, even the desktop's context locks a job out.
    if _DESKTOP_PROGRAM.fullmatch(name) and not gpu.one_process:
        return process._replace(service=DESKTOP)
    if process.memory is None or not gpu.at_rest or _JOB_PROGRAM.fullmatch(name):
        return process
    if not name and not process.draws and process.memory in _MPS_SERVER_SIZES:
        return process._replace(service=MPS_SERVER, guessed=True)
    has_desktop = gpu.display or any(not other.compute for other in gpu.processes or ())
    if process.draws and process.memory <= _SMALL and has_desktop and not gpu.one_process:
        return process._replace(service=DESKTOP, guessed=True)
    return process


def _program(pid: int) -> str:
    """The file name of the process's program. It is empty if the process cannot be seen from here."""
    arguments = procfs.arguments(pid)
    return os.path.basename(arguments[0].partition(" ")[0]) if arguments else ""
