"""`gpupin.total` and `gpupin.gather`."""
