"""Ask the CUDA driver which GPUs it shows. Run as a script, this file prints them, so it imports nothing of gpupin."""

from __future__ import annotations

import ctypes
import os
import sys

LIBRARY = "libcuda.so.1"
_NOT_INITIALIZED = 3
_NO_DEVICE = 100


def has_started() -> bool:
    """Whether the driver has read the mask in this process. After that, no change to the mask counts."""
    try:
        driver = ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


def visible_uuids() -> list[str]:
    """The UUIDs of cuda:0, cuda:1 and so on, without a prefix. It starts CUDA, and raises OSError if that fails."""
    import uuid  # it loads `platform`, which would delay every launch

    driver = ctypes.CDLL(LIBRARY)
    # Only the newer call tells MIG instances apart.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    total, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    status = driver.cuInit(0)
    if status == _NO_DEVICE:
        return []
    if status or driver.cuDeviceGetCount(ctypes.byref(total)):
        raise OSError("the CUDA driver cannot count its GPUs")
    found = []
    for ordinal in range(total.value):
        if driver.cuDeviceGet(ctypes.byref(device), ordinal) or get_uuid(raw, device):
            raise OSError(f"the CUDA driver cannot identify cuda:{ordinal}")
        found.append(str(uuid.UUID(bytes=raw.raw)))
    return found


if __name__ == "__main__":
    sys.stdout.write(" ".join(visible_uuids()))
