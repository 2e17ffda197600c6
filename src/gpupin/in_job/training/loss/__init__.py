"""Knowing a loss: the samples are followed from the batch to the backward, which then runs as one process's would.

docs/architecture.md describes the design.
"""
