"""Inside a rank: joining the job, and getting data onto its GPU."""
