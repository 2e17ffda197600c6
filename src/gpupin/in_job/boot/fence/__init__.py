"""The hook that keeps a script's own mask inside the job's GPUs."""
