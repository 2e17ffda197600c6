"""What the command and `pin()` both stand on: which GPUs exist, who holds them, and which a job gets."""
