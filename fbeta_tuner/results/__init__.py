"""The run directory, and the commands that read it."""
