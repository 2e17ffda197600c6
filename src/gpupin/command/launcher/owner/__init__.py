"""The process that the shell has started. It holds the claim and the record, and starts each attempt."""
