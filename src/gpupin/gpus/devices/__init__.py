"""What GPUs exist, and which of them this process may use."""
