"""One keras-tuner trial: attaching the scorer and the time budget to the models that it trains."""

import functools
import inspect
import math
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import keras
import keras_tuner

from fbeta_tuner.integrations.internals import override_attribute
from fbeta_tuner.integrations.keras_tuner_internals import is_checkpoint_callback
from fbeta_tuner.integrations.labelled_data import LabelledData
from fbeta_tuner.integrations.objective import ScoringObjective
from fbeta_tuner.integrations.scorer import MISSING_VALIDATION_MESSAGE, EpochScorer
from fbeta_tuner.integrations.time_budget import TimeBudget
from fbeta_tuner.utils.errors import InputError

FIT_PARAMETERS = tuple(inspect.signature(keras.Model.fit).parameters)[1:]


@dataclass
class SearchSession:
    """The state of one call of `search`.

    Attributes:
        objective: None if the tuner's objective is not an `FBeta`.
        oracle_objective: What the oracle optimizes, which may combine F-beta with other values.
    """

    objective: ScoringObjective | None
    oracle_objective: keras_tuner.Objective
    budget: TimeBudget | None = None
    has_checked_data: bool = False


class _BudgetExpiredError(Exception):
    """Leaves keras-tuner's loop over the executions of a trial."""


@dataclass
class TrialRun:
    """Runs a trial with the hypermodel's `build` and `fit`, and each model's `fit`, intercepted.

    So scoring does not depend on an overridden `HyperModel.fit` or `run_trial` passing callbacks.

    Attributes:
        save_best: Saves a scorer's best epoch as the trial's, given the seconds since its start.
    """

    session: SearchSession
    hypermodel: keras_tuner.HyperModel
    save_best: Callable[[EpochScorer, float], None]
    _overrides: ExitStack = field(default_factory=ExitStack)
    _scorers: dict[int, EpochScorer] = field(default_factory=dict)  # by the id of the built model
    _results: list[Any] = field(default_factory=list)
    _saved_score: float = -math.inf
    _start_time: float = field(default_factory=time.monotonic)

    def run_trial(self, run_trial: Callable[[], Any]) -> Any:
        """Call `run_trial`, and return its results with F-beta as the objective.

        Raises:
            InputError: There is no validation data, or it does not match the model.
        """
        with self._overrides:
            self._override_method(self.hypermodel, "build", self._build_model)
            self._override_method(self.hypermodel, "fit", self._fit_hypermodel)
            try:
                results = run_trial()
            except _BudgetExpiredError:
                return self._results
        # What remains was trained by an overridden run_trial, without the hypermodel's fit.
        if not (scorers := [scorer for scorer in self._scorers.values() if scorer.scores]):
            return results
        for scorer in scorers:
            self._save_if_best(scorer)
        if isinstance(results, int | float) or hasattr(results, "dtype"):
            return statistics.fmean(s.best.score if s.best else math.nan for s in scorers)
        return results

    def _override_method(self, instance: object, name: str, method: Callable[..., Any]) -> None:
        """Replace a method until the trial ends. `method` gets the original as first argument."""
        replacement = functools.partial(method, getattr(instance, name))
        self._overrides.enter_context(override_attribute(instance, name, replacement))

    def _build_model(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if budget := self.session.budget:
            if self._results and not budget.allows_execution():
                raise _BudgetExpiredError
            budget.begin_execution()
        model = build(*args, **kwargs)
        if isinstance(model, keras.Model) and "fit" not in vars(model):
            self._override_method(model, "fit", functools.partial(self._fit_model, model))
        return model

    def _fit_hypermodel(
        self, fit: Callable[..., Any], hp: Any, model: Any, *args: Any, **kwargs: Any
    ) -> Any:
        scorer = self._get_scorer(model)
        if scorer:  # for a custom training loop; the model's own fit replaces it
            scorer.validation_data = _find_validation_data(args, kwargs)
        if "callbacks" in kwargs:
            kwargs["callbacks"] = self._extend_callbacks(kwargs["callbacks"], scorer)
        result = fit(hp, model, *args, **kwargs)
        if scorer:
            result = self._finish_execution(scorer, result)
            del self._scorers[id(model)]
        self._results.append(result)
        return result

    def _fit_model(
        self, model: keras.Model, fit: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        kwargs |= dict(zip(FIT_PARAMETERS[2:], args[2:], strict=False))
        scorer = self._get_scorer(model)
        kwargs["callbacks"] = self._extend_callbacks(kwargs.get("callbacks"), scorer)
        if scorer is None:
            return fit(*args[:2], **kwargs)
        data = LabelledData.parse_fit_arguments(dict(zip("xy", args, strict=False)) | kwargs)
        if data is not None:
            if not self.session.has_checked_data:
                scorer.objective.check_validation_data(model, data)
                self.session.has_checked_data = True
            scorer.validation_data = data
        elif scorer.validation_data is None:
            raise InputError(MISSING_VALIDATION_MESSAGE)
        # A stage without validation, such as a warm-up, has no pass to share and is not scored.
        scorer.shares_validation_pass = True
        return fit(*args[:2], **kwargs)

    def _get_scorer(self, model: Any) -> EpochScorer | None:
        if self.session.objective is None or not isinstance(model, keras.Model):
            return None
        if id(model) not in self._scorers:
            self._scorers[id(model)] = EpochScorer(self.session.objective, None)
            self._scorers[id(model)].set_model(model)
        return self._scorers[id(model)]

    def _extend_callbacks(self, callbacks: Any, scorer: EpochScorer | None) -> list[Any]:
        """Add the scorer and the budget. The scorer replaces keras-tuner's checkpoint callback."""
        own = [callback for callback in (scorer, self.session.budget) if callback]
        callbacks = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])
        return own + [
            callback
            for callback in callbacks
            if callback not in own and not (scorer and is_checkpoint_callback(callback))
        ]

    def _finish_execution(self, scorer: EpochScorer, result: Any) -> Any:
        """Save the best epoch, and return what the oracle should get in place of `result`."""
        key, oracle_objective = scorer.objective.log_key, self.session.oracle_objective
        if not scorer.scores:  # no epoch was validated or reported
            scorer.score_model()
        self._save_if_best(scorer)
        if (
            isinstance(result, keras.callbacks.History)
            and result.history.get(key) == scorer.scores
            and len(result.epoch) == len(scorer.scores)
            and all(map(math.isfinite, scorer.scores))
            and oracle_objective.name == key
        ):
            return result  # keras-tuner finds the same best epoch in it
        logs = scorer.best_logs | {key: scorer.best.score if scorer.best else math.nan}
        logs |= result if isinstance(result, dict) else {}
        return logs | {oracle_objective.name: oracle_objective.get_value(logs)}

    def _save_if_best(self, scorer: EpochScorer) -> None:
        if scorer.best is not None and scorer.best.score > self._saved_score:
            self._saved_score = scorer.best.score
            self.save_best(scorer, time.monotonic() - self._start_time)


def _find_validation_data(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> LabelledData | None:
    """Return the validation data among the arguments of `search`, if it is in the form of `fit`."""
    try:
        return LabelledData.parse_fit_arguments(dict(zip("xy", args, strict=False)) | dict(kwargs))
    except (ValueError, AttributeError):
        return None  # an overridden fit may take anything, and convert it
