"""Small things that all of gpupin uses. A job's Python may load these, so most need only the standard library."""
