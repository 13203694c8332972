"""Hyperparameter types, and their config syntax."""
