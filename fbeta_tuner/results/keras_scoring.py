"""F-beta by the Keras metric, which verification compares with scikit-learn's."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from fbeta_tuner.metrics.keras_metrics import FBeta

METRIC_BATCH_VALUES = 20_000_000

type Subsets = Sequence[tuple[np.ndarray, np.ndarray]]


def compute_keras_fbetas(arguments: Mapping[str, Any], subsets: Subsets) -> list[float]:
    """Return `FBeta(**arguments)` for each pair of labels and scores, computed on the CPU."""
    with keras.device("cpu"):
        if keras.backend.backend() == "jax":
            return _compute_compiled_fbetas(arguments, subsets)
        results = []
        for labels, scores in subsets:
            metric = FBeta(**arguments)
            batch_size = METRIC_BATCH_VALUES // scores.shape[1]
            for start in range(0, len(labels), batch_size):
                rows = slice(start, start + batch_size)
                metric.update_state(labels[rows], scores[rows])
            results.append(float(metric.result()))
        return results


def _compute_compiled_fbetas(arguments: Mapping[str, Any], subsets: Subsets) -> list[float]:
    """Compile once, for subsets padded to one shape. Eager JAX compiles every operation."""
    row_count, class_count = max(scores.shape for _, scores in subsets)
    metric, results = FBeta(**arguments), []
    model = keras.Sequential([keras.Input((class_count,)), keras.layers.Identity()])
    model.compile(None, loss=lambda y_true, y_pred: 0 * y_pred[:, 0], weighted_metrics=[metric])
    for labels, scores in subsets:
        # The padding repeats the last row with a weight of 0, so that it adds no class.
        rows = np.minimum(np.arange(row_count), len(labels) - 1)
        weights = (np.arange(row_count) < len(labels)).astype("float32")
        model.reset_metrics()
        logs = model.test_on_batch(
            scores[rows], labels[rows].astype("int32"), weights, return_dict=True
        )
        results.append(float(logs[metric.name]))
    return results
