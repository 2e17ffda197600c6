"""Find device bugs in source code, without running it."""
