"""The parent of an attempt's processes. It relays their output, watches them, and clears up."""
