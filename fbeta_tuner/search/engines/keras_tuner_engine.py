"""keras-tuner's oracles, driven without a Tuner and without their own files.

An oracle sees a choice as its index and a range as a position from 0 to 1, because its own
parameter types refuse mixed values and treat steps and bounds differently from Optuna's.
"""

import bisect
import math
import sys
import warnings
from collections import defaultdict, deque
from typing import Any

import keras_tuner

from fbeta_tuner.search.config import REDUCTION_FACTOR
from fbeta_tuner.search.engines import STARTUP_TRIAL_COUNT
from fbeta_tuner.search.engines import keras_tuner_internals as internals
from fbeta_tuner.spaces.parameters import Choice, Domain, Params, Space

OBJECTIVE = "val_fbeta"
FAILURE_SCORE = -1.0  # the lowest possible score, that of missing a floor entirely
PLACEHOLDER = ""  # a fixed parameter, since an oracle reads empty values as "no more trials"


class KerasTunerEngine:
    """Hyperband promotes by itself. The other oracles promote the best third of each rung."""

    def __init__(self, algorithm: str, rung_count: int, seed: int) -> None:
        options = {
            "objective": keras_tuner.Objective(OBJECTIVE, "max"),
            "seed": seed + 1,  # keras-tuner reads 0 as unseeded
            "max_consecutive_failed_trials": sys.maxsize,
        }
        self._oracle: Any
        if algorithm == "hyperband":
            max_epochs = REDUCTION_FACTOR ** (rung_count - 1)
            self._oracle = internals.HyperbandOracle(
                max_epochs=max_epochs, hyperband_iterations=None, **options
            )
        elif algorithm == "bayesian":
            self._oracle = internals.BayesianOracle(
                max_trials=None, num_initial_points=STARTUP_TRIAL_COUNT, **options
            )
        else:
            self._oracle = internals.RandomOracle(max_trials=None, **options)
        self._oracle.verbose = 0
        self._oracle.hyperparameters.Fixed(PLACEHOLDER, 0)
        self._is_hyperband = algorithm == "hyperband"
        self._rung_count = rung_count
        self._open_trials: dict[int, tuple[Any, int]] = {}
        self._trial_numbers: dict[str, int] = {}
        self._closed_ids: set[str] = set()
        self._rung_scores: dict[int, list[float]] = defaultdict(list)
        self._promotions: deque[tuple[int, int]] = deque()

    def ask(self, number: int, space: Space, fixed: Params) -> tuple[Params, int]:
        domains = {name: p.domain for name, p in space.items() if not p.is_fixed}
        if space.fill_defaults(fixed).keys() <= fixed.keys():  # only inactive ones are left
            fixed = {name: parameter.default_value for name, parameter in space.items()} | fixed
        for name, domain in domains.items():
            if isinstance(domain, Choice):
                self._oracle.hyperparameters.Choice(name, list(range(len(domain.values))))
            else:
                self._oracle.hyperparameters.Float(name, 0.0, 1.0)
        encoded = {
            name: _encode_value(domains[name], fixed[name]) for name in domains.keys() & fixed
        }
        trial = self._create_trial({PLACEHOLDER: 0} | encoded, accepts_candidates=True)
        values = trial.hyperparameters.values
        proposed = {name: _decode_value(domain, values[name]) for name, domain in domains.items()}
        return space.fill_defaults(proposed | fixed), self._register_trial(number, trial)

    def close_trial(self, number: int, score: float | None) -> None:
        if number in self._open_trials:
            self._close_oracle_trial(self._open_trials.pop(number)[0], score)

    def tell(self, number: int, score: float) -> bool:
        if number not in self._open_trials:
            return False
        trial, rung = self._open_trials.pop(number)
        self._end_oracle_trial(trial, score)
        if rung + 1 >= self._rung_count:
            return False
        scores = self._rung_scores[rung]
        bisect.insort(scores, score)
        if self._is_hyperband or score < scores[-max(1, len(scores) // REDUCTION_FACTOR)]:
            return True
        self._open_trials[number] = (None, rung + 1)
        self._promotions.append((number, rung + 1))
        return False

    def pop_promotion(self) -> tuple[int, int] | None:
        if not self._is_hyperband:
            return self._promotions.popleft() if self._promotions else None
        while (trial := self._create_trial({}, accepts_candidates=False)).status == "RUNNING":
            parent_id = trial.hyperparameters.values["tuner/trial_id"]
            if parent_id not in self._closed_ids:
                number = self._trial_numbers[parent_id]
                return number, self._register_trial(number, trial)
            self._close_oracle_trial(trial, self._oracle.get_trial(parent_id).score)
        return None

    def _close_oracle_trial(self, trial: Any, score: float | None) -> None:
        """A FAILED status would also cancel the top promotion of the trial's Hyperband bracket."""
        if trial is not None:
            self._closed_ids.add(trial.trial_id)
            self._end_oracle_trial(trial, FAILURE_SCORE if score is None else score)

    def _end_oracle_trial(self, trial: Any, score: float) -> None:
        if trial is not None:
            with warnings.catch_warnings(action="ignore"):
                self._oracle.update_trial(trial.trial_id, {OBJECTIVE: score})
                trial.status = "COMPLETED"
                self._oracle.end_trial(trial)

    def _create_trial(self, fixed_values: dict[str, Any], accepts_candidates: bool) -> Any:
        self._oracle.fixed_values = fixed_values
        self._oracle.accepts_candidates = accepts_candidates
        with warnings.catch_warnings(action="ignore"):
            return self._oracle.create_trial(f"worker{len(self._oracle.trials)}")

    def _register_trial(self, number: int, trial: Any) -> int:
        """Remember the oracle's trial, and return its rung."""
        epochs = trial.hyperparameters.values.get("tuner/epochs", 1)
        rung = round(math.log(epochs, REDUCTION_FACTOR))
        self._trial_numbers[trial.trial_id] = number
        self._open_trials[number] = (trial, rung)
        return rung


def _encode_value(domain: Domain, value: Any) -> float:
    value = domain.get_nearest(value)
    return domain.values.index(value) if isinstance(domain, Choice) else domain.get_position(value)


def _decode_value(domain: Domain, encoded: Any) -> Any:
    return domain.values[encoded] if isinstance(domain, Choice) else domain.get_value_at(encoded)
