"""Find out why this Python cannot use the GPUs."""
