"""Knowing a loss: the samples are followed from the batch to the backward, which then runs as one process's would.

docs/design/architecture.md describes the design.
"""
