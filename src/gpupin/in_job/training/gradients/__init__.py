"""One backward on all ranks: their meeting, and the averaging of their gradients."""
