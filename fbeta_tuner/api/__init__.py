"""`tune`: run context, pipeline and console output."""
