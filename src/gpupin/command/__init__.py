"""What runs in the `gpupin` command. None of it imports torch."""
