"""Errors, files, signals and third-party imports."""
