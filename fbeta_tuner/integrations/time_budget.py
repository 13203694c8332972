"""A wall-clock limit on a keras-tuner search."""

import math
import time
from typing import Any

import keras


class TimeBudget(keras.callbacks.Callback):
    """Ends training early enough for a last validation, and says whether more training fits.

    The clock starts when this is created.

    Attributes:
        has_expired: Whether the limit has shortened a trial or prevented one.
    """

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.has_expired = False
        self._deadline = time.monotonic() + seconds
        self._execution_start_time: float | None = None
        self._validation_start_time = 0.0
        self._startup_seconds = math.inf
        self._validation_seconds = 0.0
        self._longest_validation_seconds = 0.0
        self._has_trained = False

    def begin_execution(self) -> None:
        """Start timing the building and tracing of a model."""
        self._execution_start_time, self._has_trained = time.monotonic(), True

    def allows_execution(self) -> bool:
        """Return whether another model has time to compile and train. The first always has."""
        startup_seconds = 0.0 if math.isinf(self._startup_seconds) else self._startup_seconds
        end_time = time.monotonic() + startup_seconds + self._longest_validation_seconds
        self.has_expired |= self._has_trained and end_time >= self._deadline
        return not self.has_expired

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        # A model's first validation includes tracing, so it takes longer than its later ones.
        self._validation_seconds = self._longest_validation_seconds

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        now = time.monotonic()
        if self._execution_start_time is not None:
            self._startup_seconds = min(self._startup_seconds, now - self._execution_start_time)
            self._execution_start_time = None
        if now + self._validation_seconds >= self._deadline:
            self.has_expired = self.model.stop_training = True

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._validation_start_time = time.monotonic()

    def on_test_end(self, logs: dict[str, Any] | None = None) -> None:
        self._validation_seconds = time.monotonic() - self._validation_start_time
        self._longest_validation_seconds = max(
            self._longest_validation_seconds, self._validation_seconds
        )

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self.on_train_batch_end(0)  # a custom training loop may report only epochs
