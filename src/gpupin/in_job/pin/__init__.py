"""`gpupin.pin()`, also in the workers of a pool."""
