"""Converting best.keras for other runtimes, with a parity check in the target runtime."""

from fbeta_tuner.results.export.exporter import Export, export

__all__ = ["Export", "export"]
