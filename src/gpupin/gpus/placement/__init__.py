"""Request + GPUs + claims -> which GPUs a job gets, and the plan for its processes."""
