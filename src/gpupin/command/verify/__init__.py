"""`gpupin verify`: the gradients of a script on several ranks, beside those of one process."""
