"""Call a function of torch.cuda, then pin(). Print how many GPUs torch sees, and the UUID of cuda:0."""

import os
import sys

import torch

import gpupin

call, uuid = sys.argv[1:]
if "GPUPIN_SIMULATE" in os.environ:  # no gpupin command has turned the simulator on
    from gpupin.in_job.boot.startup import activate

    activate()
if call != "nothing":
    getattr(torch.cuda, call)()
gpupin.pin(on=uuid)
print(torch.cuda.device_count(), f"GPU-{torch.cuda.get_device_properties(0).uuid}")
