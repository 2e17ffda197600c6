"""`--each`: how its values are written, and how they are filled into a command."""
