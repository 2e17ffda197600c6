"""Where this process runs: what an outer launcher or scheduler has already decided."""
