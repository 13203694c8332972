"""Optuna's samplers and pruners, on a study that lives in memory."""

import json
import warnings
from collections import deque
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from fbeta_tuner.search.config import REDUCTION_FACTOR
from fbeta_tuner.search.engines import STARTUP_TRIAL_COUNT
from fbeta_tuner.spaces.parameters import Choice, Domain, Params, Space

optuna.logging.set_verbosity(optuna.logging.WARNING)


class OptunaEngine:
    def __init__(self, algorithm: str, pruner: str | None, rung_count: int, seed: int) -> None:
        with warnings.catch_warnings(action="ignore"):
            sampler = (
                optuna.samplers.TPESampler(
                    seed=seed, n_startup_trials=STARTUP_TRIAL_COUNT, group=True
                )
                if algorithm == "tpe"
                else optuna.samplers.RandomSampler(seed)
            )
        pruners = {
            "successive_halving": optuna.pruners.SuccessiveHalvingPruner(1, REDUCTION_FACTOR),
            "median": optuna.pruners.MedianPruner(n_startup_trials=2),
            "hyperband": optuna.pruners.HyperbandPruner(
                1, REDUCTION_FACTOR ** (rung_count - 1), REDUCTION_FACTOR
            ),
            "none": optuna.pruners.NopPruner(),
        }
        self._study = optuna.create_study(
            study_name="fbeta-tuner",  # Hyperband's brackets depend on the name
            direction="maximize",
            sampler=sampler,
            pruner=pruners[pruner or "successive_halving"],
        )
        self._rung_count = rung_count
        self._open_trials: dict[int, tuple[optuna.Trial, int]] = {}
        self._promotions: deque[tuple[int, int]] = deque()

    def pop_promotion(self) -> tuple[int, int] | None:
        return self._promotions.popleft() if self._promotions else None

    def ask(self, number: int, space: Space, fixed: Params) -> tuple[Params, int]:
        if fixed:
            self._study.enqueue_trial(
                {
                    name: encode_value(space[name].domain, fixed[name])
                    for name in space
                    if name in fixed
                }
            )
        trial = self._study.ask()
        values: Params = {}
        for name, parameter in space.items():
            if parameter.is_active(values):
                values[name] = _suggest_value(trial, name, parameter.domain)
        self._open_trials[number] = (trial, 0)
        return values, 0

    def close_trial(self, number: int, score: float | None) -> None:
        if number in self._open_trials:
            trial, _ = self._open_trials.pop(number)
            if score is None:
                # TPE ranks a pruned trial without intermediate values below every other.
                self._study.tell(trial, state=TrialState.PRUNED)
            else:
                self._study.tell(trial, score)

    def tell(self, number: int, score: float) -> bool:
        if number not in self._open_trials:
            return False
        trial, rung = self._open_trials.pop(number)
        trial.report(score, REDUCTION_FACTOR**rung)
        if rung + 1 >= self._rung_count:
            self._study.tell(trial, score)
        elif trial.should_prune():
            self._study.tell(trial, state=TrialState.PRUNED)
            return True
        else:
            self._open_trials[number] = (trial, rung + 1)
            self._promotions.append((number, rung + 1))
        return False


def create_distribution(domain: Domain) -> BaseDistribution:
    """Return Optuna's equivalent of `domain`."""
    if isinstance(domain, Choice):
        return CategoricalDistribution([encode_value(domain, value) for value in domain.values])
    if domain.integer:
        return IntDistribution(int(domain.low), int(domain.high), domain.log, int(domain.step or 1))
    return FloatDistribution(domain.low, domain.high, domain.log, domain.step)


def encode_value(domain: Domain, value: Any) -> Any:
    """Return the nearest value in `domain` as Optuna stores it, which is as a scalar."""
    value = domain.get_nearest(value)
    return json.dumps(value) if isinstance(value, list | dict) else value


def _suggest_value(trial: optuna.Trial, name: str, domain: Domain) -> Any:
    if isinstance(domain, Choice):
        labels = [encode_value(domain, value) for value in domain.values]
        return domain.values[labels.index(trial.suggest_categorical(name, labels))]
    kind = create_distribution(domain)
    suggest: Any = trial.suggest_int if domain.integer else trial.suggest_float
    return domain.get_nearest(suggest(name, **vars(kind)))
