"""Scheduling, sampling and model selection."""
