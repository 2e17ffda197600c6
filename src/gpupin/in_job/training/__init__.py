"""Data-parallel training without a wrapper: N ranks give the weights that one process would, or an error."""
