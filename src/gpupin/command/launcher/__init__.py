"""Carry a plan out, retry it, and say how it ended. The files here serve both the owner and the keeper."""
