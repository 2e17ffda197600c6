"""The error for a machine on which NVML shows no GPU. The PCI bus tells whether the driver or the GPU is missing."""

import os

from gpupin.base.errors import GpupinError
from gpupin.base.text import listed

_PCI_DEVICES = "/sys/bus/pci/devices"
_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_GPU_CLASSES = ("0x03", "0x12")  # display controllers; processing accelerators


def gpu_vendors(pci_devices: str = _PCI_DEVICES) -> set[str]:
    """Who made the GPUs on the PCI bus."""
    vendors = set()
    for device in os.listdir(pci_devices) if os.path.isdir(pci_devices) else ():
        try:
            with open(f"{pci_devices}/{device}/class") as kind, open(f"{pci_devices}/{device}/vendor") as by:
                if kind.read().startswith(_GPU_CLASSES) and (name := _VENDORS.get(by.read().strip())):
                    vendors.add(name)
        except OSError:
            continue
    return vendors


def no_gpus_error(reason: str, pci_devices: str = _PCI_DEVICES) -> GpupinError:
    vendors = gpu_vendors(pci_devices)
    evidence = []
    if "NVIDIA" in vendors:
        evidence.append("an NVIDIA GPU is on the PCI bus; a container sees it only if started with GPUs")
    elif vendors:
        evidence.append(f"this machine has only {listed(sorted(vendors))} GPUs; gpupin handles NVIDIA's")
    return GpupinError(
        f"no GPUs: {reason}",
        evidence,
        ["--simulate 2, to run CUDA code on simulated GPUs", "--cpu, to run a job without GPUs"],
    )
