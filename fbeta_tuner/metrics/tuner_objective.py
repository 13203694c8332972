"""The keras-tuner objective of an `FBeta` metric. Importing this module imports keras-tuner."""

import statistics
from collections.abc import Mapping

import keras_tuner


class FBetaObjective(keras_tuner.Objective):
    """Maximizes a metric on validation data.

    A model with several outputs logs the metric as `val_<output>_<name>`. The objective is then
    the mean over the outputs that have the metric.
    """

    def __init__(self, metric_name: str) -> None:
        super().__init__(f"val_{metric_name}", "max")
        self._metric_name = metric_name

    def has_value(self, logs: Mapping[str, float]) -> bool:
        """Return whether the logs of one epoch hold the metric."""
        return bool(self._find_keys(logs))

    def get_value(self, logs: Mapping[str, float]) -> float:
        """Return the objective from the logs of one epoch.

        Raises:
            keras_tuner.errors.FatalValueError: The logs lack the metric. This ends the search.
        """
        if keys := self._find_keys(logs):
            return statistics.fmean(logs[key] for key in keys)
        raise keras_tuner.errors.FatalValueError(
            f"The objective {self.name} is not among the logged metrics {list(logs)}. Compile the "
            f"model with FBeta(name={self._metric_name!r}), and pass validation data to search."
        )

    def _find_keys(self, logs: Mapping[str, float]) -> list[str]:
        if self.name in logs:
            return [self.name]
        # The per-output losses tell `val_<output>_fbeta` from a metric named `macro_fbeta`.
        output_prefixes = [
            key.removesuffix("loss")
            for key in logs
            if key.startswith("val_") and key.endswith("_loss")
        ]
        return [key for prefix in output_prefixes if (key := prefix + self._metric_name) in logs]
