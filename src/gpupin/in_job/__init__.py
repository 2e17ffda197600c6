"""What runs inside a job's Python: the hooks, the library and the simulator."""
