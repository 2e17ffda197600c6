"""The rules for Python files and notebooks."""
