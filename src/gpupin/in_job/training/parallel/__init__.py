"""`gpupin.parallel`, with BatchNorm across the ranks and the checks around each optimizer step."""
