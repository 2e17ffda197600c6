"""Check the torch build against the driver and the cards."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpupin.base import variables
from gpupin.base.versions import dotted
from gpupin.command.doctor import support
from gpupin.command.doctor.binaries import any_runs_on
from gpupin.command.doctor.child import Probe
from gpupin.command.doctor.report import Report
from gpupin.command.explain.diagnosis import diagnose
from gpupin.command.explain.ordinals import Ordinals
from gpupin.gpus.devices.model import Gpu
from gpupin.gpus.devices.nvml import Driver


def start_torch(report: Report, probe: Probe) -> Mapping[str, Any] | None:
    """Return what the probe has learnt, or None if torch does not start."""
    if not support.check_python(report, probe):
        return None
    reply = probe.run("facts")
    if torch := reply.answer:
        return dict(torch)
    if "No module named 'torch'" in reply.complaint:
        fix = "install torch, or activate the environment that has it"
        report.find("no-torch", f"{probe.python} has no torch", fix=fix)
    elif reply.still_reading:
        summary = "torch was still being read from its disk when the time ran out, so it was not checked"
        fix = "run this again, now that some of it is cached, or with a longer --timeout"
        report.find("slow-torch", summary, fix=fix)
    elif reply.status is None:
        fix = "a longer --timeout; if it still hangs, see whether nvidia-smi hangs too, or a network disk"
        report.find("broken-torch", "torch did not start in time, and had stopped making progress", fix=fix)
    elif not support.check_simulator(report, probe):
        fix = (
            "look for a stray torch.py here, and for CUDA libraries on LD_LIBRARY_PATH; "
            "then reinstall the same torch release"
        )
        report.find("broken-torch", "torch does not start", reply.complaint, fix=fix)
    return None


def check_torch(
    report: Report, torch: Mapping[str, Any], driver: Driver, gpus: Sequence[Gpu], probe: Probe
) -> None:
    build = f"torch {torch['version']}"
    cuda = torch["cuda"] and f"CUDA {torch['cuda']}"
    report.note("python", f"{torch['python']}, {probe.python}")
    architectures = " ".join(torch["architectures"])
    report.note("torch", ", ".join(filter(None, (torch["version"], cuda, architectures))))
    support.note_missing_parts(report, torch)
    if not torch["cuda"] and variables.SIMULATE not in probe.env:
        report.find("cpu-only-build", f"{build} was built without CUDA")
    elif not gpus:
        return
    elif not torch["available"]:
        told = diagnose(["\n".join(torch["warnings"]).encode()], Ordinals())
        # Within one major version, an older driver runs a newer build.
        if driver.cuda and driver.cuda[0] < int(torch["cuda"].partition(".")[0]):
            summary = f"{build} needs CUDA {torch['cuda']}, and the driver offers {dotted(driver.cuda)}"
            report.find("driver-mismatch", summary, *torch["warnings"])
        elif told and told[0].cause == "driver-mismatch":
            report.find(told[0].cause, told[0].summary, *torch["warnings"])
        else:
            fix = "after a suspend, reload the nvidia_uvm module or reboot; check that /dev/nvidia-uvm exists"
            summary = "the driver shows GPUs, but CUDA does not start"
            report.find("no-gpu-visible", summary, *torch["warnings"], fix=fix)
    elif torch["architectures"]:
        for gpu in gpus:
            if gpu.capability and not any_runs_on(torch["architectures"], gpu.capability):
                major, minor = gpu.capability
                summary = f"{build} has no kernels for {gpu}, which is sm_{major}{minor}"
                report.find("unsupported-architecture", summary, f"built for {architectures}")
