"""`gpupin.backward`, which splits a batch that does not fit."""
