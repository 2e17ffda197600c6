"""Work out from a job's output why it failed."""
