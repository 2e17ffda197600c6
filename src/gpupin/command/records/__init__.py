"""The record of each job: a folder that tells what was started, how it is doing and how it ended."""
