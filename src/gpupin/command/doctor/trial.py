"""`doctor --test`: real work on the GPUs, started and claimed as any job is."""

from collections.abc import Sequence

from gpupin.command.doctor.child import Probe, Reply
from gpupin.command.doctor.report import Report
from gpupin.command.launcher.outcome import Ending
from gpupin.gpus.devices.model import Gpu, numbers


def try_gpus(report: Report, gpus: Sequence[Gpu], probe: Probe) -> bool:
    """Return False if no GPU could be tried."""
    working, tried = [], False
    for gpu in gpus:
        reply = probe.run("sum", ["run", "--on", gpu.number])
        if reply.outcome.ending is Ending.REFUSED and reply.outcome.error:
            report.note("sum", f"{gpu} was not tried: {reply.outcome.error.summary}")
            continue
        tried = True
        if reply.status == 0:
            report.note("sum", f"right on {gpu}")
            working.append(gpu)
        else:
            _failed(report, f"a sum failed on {gpu}", reply)
    if len(whole := [gpu for gpu in working if gpu.mig is None]) > 1:  # NCCL does not join MIG instances
        _try_together(report, numbers(whole), probe)
    return tried


def _try_together(report: Report, gpus: str, probe: Probe) -> None:
    # Each task of an outer srun or mpirun tests its own node, so this must be a job of its own.
    launch = ["launch", "--nodes", "1", "--node-rank", "0", "--on", gpus]
    reply = probe.run("all-reduce", launch)
    if reply.status == 0:
        report.note("all-reduce", f"right across GPU {gpus}")
    elif reply.outcome.ending is Ending.REFUSED and reply.outcome.error:
        report.note("all-reduce", f"not tried: {reply.outcome.error.summary}")
    elif reply.status is not None:
        _failed(report, f"an all-reduce failed across GPU {gpus}", reply)
    elif probe.run("all-reduce", launch, NCCL_P2P_DISABLE="1").status == 0:
        report.find(
            "peer-to-peer",
            f"an all-reduce across GPU {gpus} hangs, and works without peer-to-peer transfers",
            fix="NCCL_P2P_DISABLE=1 for now; an administrator can turn off PCI ACS or the IOMMU, the usual causes",
        )
    else:
        report.find(
            "collective-timeout",
            f"an all-reduce across GPU {gpus} hangs, and turning peer-to-peer transfers off does not help",
            fix="NCCL_DEBUG=INFO shows where it stops; try NCCL_SOCKET_IFNAME=lo, or a longer --timeout",
        )


def _failed(report: Report, summary: str, reply: Reply) -> None:
    if known := reply.outcome.cause:
        report.find(known.cause, f"{summary}: {known.summary}", reply.complaint, fix=known.fix)
    else:
        report.find(
            "test-failed", summary, reply.complaint, fix="`dmesg | grep Xid` shows a card's own faults"
        )
