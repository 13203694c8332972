"""The Keras callback that scores each epoch under its own decision rule."""

import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from fbeta_tuner.integrations.capture import ValidationCapture
from fbeta_tuner.integrations.internals import find_calling_callback_list
from fbeta_tuner.integrations.labelled_data import LabelledData
from fbeta_tuner.integrations.objective import OutputFormat, ScoringObjective
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.utils.errors import InputError

MISSING_VALIDATION_MESSAGE = (
    "F-beta is scored on validation data, and there is none. Pass validation_data=(x_val, y_val) "
    "or validation_split=0.2."
)


@dataclass(frozen=True)
class ScoredEpoch:
    """The validation result of one epoch.

    Attributes:
        number: Counted from 0, as Keras counts epochs.
        score: The cross-fitted F-beta.
        offsets: The decision rule, fitted on all of `predictions`.
    """

    number: int
    score: float
    offsets: tuple[float, ...]
    output_format: OutputFormat
    predictions: Predictions


class EpochScorer(keras.callbacks.Callback):
    """Adds the objective to each epoch's logs, and keeps the best epoch's weights in memory.

    Attributes:
        validation_data: What to score, or None to score nothing.
        shares_validation_pass: Whether `fit` validates on the same data. Only the epochs that it
            validates are then scored.
        scores: One for each scored epoch. NaN means that the model diverged.
        best_logs: The logs of the best epoch.
    """

    def __init__(self, objective: ScoringObjective, validation_data: LabelledData | None) -> None:
        super().__init__()
        self.objective = objective
        self.validation_data = validation_data
        self.shares_validation_pass = False
        self.scores: list[float] = []
        self.best: ScoredEpoch | None = None
        self.best_logs: dict[str, Any] = {}
        self._best_weights: list[np.ndarray] = []
        self._capture = ValidationCapture(objective.output)
        self._epoch = 0
        self._unlogged_score: float | None = None

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        """Run before the other callbacks, and tell those that monitor the score to maximize it."""
        if (callback_list := find_calling_callback_list()) is None:
            return
        others = [callback for callback in callback_list.callbacks if callback is not self]
        callback_list.callbacks = [self, *others]
        for callback in others:
            is_monitor = getattr(callback, "monitor", None) == self.objective.log_key
            if is_monitor and getattr(callback, "mode", None) == "auto":
                callback.mode = "max"

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._epoch, self._unlogged_score = epoch, None

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        if self.shares_validation_pass and ValidationCapture.supports_model(self.model):
            self._capture.start_recording(self.model)

    def on_test_end(self, logs: dict[str, Any] | None = None) -> None:
        # Not in on_epoch_end, since a callback such as SwapEMAWeights changes the weights by then.
        if self.shares_validation_pass:
            self._unlogged_score = self.score_model(self._capture.stop_recording())

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        score, self._unlogged_score = self._unlogged_score, None
        self._epoch = epoch
        if not self.shares_validation_pass and self.validation_data is not None:
            score = self.score_model()
        if score is None or logs is None:
            return
        logs[self.objective.log_key] = score
        if not self.best_logs and self.best is not None and self.best.score == score:
            self.best_logs = dict(logs)

    def score_model(self, recorded: tuple[np.ndarray, np.ndarray] | None = None) -> float:
        """Score the current weights, and keep them if they are the best so far.

        Args:
            recorded: Their labels and outputs. By default they are predicted.

        Raises:
            InputError: There is no validation data, or its labels do not match the output.
        """
        if self.validation_data is None:
            raise InputError(MISSING_VALIDATION_MESSAGE)
        objective, model = self.objective, self.model
        labels, outputs = recorded or self.validation_data.predict_outputs(model, objective.output)
        if not np.isfinite(outputs).all():
            self.scores.append(math.nan)
            return math.nan
        output_format = objective.detect_output_format(model, outputs)
        predictions = objective.encode_predictions(labels, outputs, output_format)
        rule = objective.create_evaluator(output_format).fit_rule(predictions)
        score = float(rule.fbeta)
        self.scores.append(score)
        if self.best is None or score > self.best.score:
            self.best = ScoredEpoch(self._epoch, score, rule.offsets, output_format, predictions)
            self.best_logs = {}
            # Under torch and JAX, the arrays may share memory with the variables.
            self._best_weights = [np.array(weights) for weights in model.get_weights()]
        return score

    def restore_best_weights(self) -> None:
        """Give the model the weights of the best epoch."""
        self.model.set_weights(self._best_weights)
