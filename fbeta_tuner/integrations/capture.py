"""Recording labels and outputs in the validation pass that `fit` runs anyway."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from fbeta_tuner.integrations.internals import override_attribute
from fbeta_tuner.integrations.labelled_data import OutputName, concatenate_batches, select_output

# The compiled step returns the tensors among its logs. Callbacks never see these keys.
LABELS_KEY, OUTPUTS_KEY = "fbeta_tuner_labels", "fbeta_tuner_outputs"


class ValidationCapture:
    """Replaces a model's `test_function` with one that also returns labels and outputs.

    That costs no second pass over the data, and no second traced function.
    """

    def __init__(self, output_name: OutputName) -> None:
        self._output_name = output_name
        self._test_function: Callable[..., Any] | None = None
        self._batches: list[tuple[Any, Any]] | None = None

    @staticmethod
    def supports_model(model: keras.Model) -> bool:
        """Return whether the logs of one `test_function` call can hold all of its rows."""
        strategy = getattr(model, "distribute_strategy", None)
        return (
            type(model).test_step is keras.Model.test_step
            and model.steps_per_execution == 1
            and (strategy is None or strategy.num_replicas_in_sync == 1)
            and keras.distribution.distribution() is None
        )

    def start_recording(self, model: keras.Model) -> None:
        """Record the validation pass that is about to begin."""
        if model.test_function is not self._test_function or self._test_function is None:
            model.make_test_function(force=True)  # an earlier trace lacks the extra logs
            self._test_function = functools.partial(self._run_step, model, model.test_function)
            model.test_function = self._test_function
        self._batches = []

    def stop_recording(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the labels and the outputs since `start_recording`, or None if there are none."""
        batches, self._batches = self._batches, None
        if not batches:
            return None
        labels, outputs = zip(*batches, strict=True)
        return concatenate_batches(list(labels)), concatenate_batches(list(outputs))

    def _run_step(self, model: keras.Model, test_function: Callable[..., Any], *args: Any) -> Any:
        compute_metrics = model.compute_metrics

        def compute_extended_logs(x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            outputs = select_output(y_pred, model, self._output_name)
            return compute_metrics(x, y, y_pred, sample_weight) | {
                LABELS_KEY: select_output(y, model, self._output_name),
                OUTPUTS_KEY: keras.ops.cast(outputs, "float32"),
            }

        with override_attribute(model, "compute_metrics", compute_extended_logs):
            result = test_function(*args)
        logs = result[0] if isinstance(result, tuple) else result  # JAX adds its state
        batch = logs.pop(LABELS_KEY), logs.pop(OUTPUTS_KEY)
        if self._batches is not None:
            self._batches.append(batch)
        return result
