"""The tools with which hooks and the library change a job's Python. The rules of `boot` hold here too."""
