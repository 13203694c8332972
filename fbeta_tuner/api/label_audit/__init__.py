"""The `audit` command: labels that are probably wrong, by cross-validation."""

from fbeta_tuner.api.label_audit.command import audit

__all__ = ["audit"]
