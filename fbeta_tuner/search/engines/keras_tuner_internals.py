"""Every use of keras-tuner's private interface. tests/search/test_engines.py checks each one.

Its oracles always write files, and have no public way to be given a trial's values.
"""

from typing import Any

import numpy as np
from keras_tuner import oracles
from sklearn.base import clone

ACQUISITION_START_COUNT = 3


class ControlledOracleMixin:
    """Keeps an oracle in memory, and lets the caller constrain the next trial.

    Attributes:
        fixed_values: Values that replace the oracle's own.
        accepts_candidates: If false, the oracle may only promote existing trials.
    """

    fixed_values: dict[str, Any] = {}
    accepts_candidates = True

    def save(self) -> None:
        pass

    def _save_trial(self, trial: Any) -> None:
        pass

    def _random_values(self) -> dict[str, Any] | None:
        if not self.accepts_candidates:
            return None
        self._tried_so_far: set[str] = set()  # the sampler excludes repeats, for every engine
        return super()._random_values() | self.fixed_values  # type: ignore[misc]


class RandomOracle(ControlledOracleMixin, oracles.RandomSearchOracle):
    pass


class HyperbandOracle(ControlledOracleMixin, oracles.HyperbandOracle):
    pass


class _FewStartsRandomState(np.random.RandomState):
    """The Bayesian oracle draws the starts of its acquisition search here. 50 take seconds."""

    def uniform(self, *args: Any, **kwargs: Any) -> Any:
        return super().uniform(*args, **kwargs)[:ACQUISITION_START_COUNT]


class BayesianOracle(ControlledOracleMixin, oracles.BayesianOptimizationOracle):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._random_state = _FewStartsRandomState(self.seed)
        self.gpr: Any
        self.gpr.n_restarts_optimizer = 1  # the default of 20 takes seconds
        self._parameter_count = 0

    def populate_space(self, trial_id: str) -> dict[str, Any]:
        if len(self.fixed_values) == len(self.hyperparameters.space):
            return self._random_populate_space()  # nothing to propose, so skip the model fit
        if self._parameter_count != len(self.hyperparameters.space):
            # The previous fit predicts the running trials, and would refuse their new dimensions.
            self.gpr, self._parameter_count = clone(self.gpr), len(self.hyperparameters.space)
        response = super().populate_space(trial_id)
        return response | {"values": response["values"] | self.fixed_values}
