"""What `gpupin verify` runs inside a script: it records the gradients, the samples and the random draws."""
