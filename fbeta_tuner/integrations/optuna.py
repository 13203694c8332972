"""A Keras callback that scores and prunes an Optuna trial by F-beta."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import keras
import optuna

from fbeta_tuner.integrations.internals import override_attribute
from fbeta_tuner.integrations.labelled_data import LabelledData
from fbeta_tuner.integrations.objective import ScoringObjective
from fbeta_tuner.integrations.scorer import MISSING_VALIDATION_MESSAGE, EpochScorer
from fbeta_tuner.integrations.trial_record import TrialRecord
from fbeta_tuner.metrics.keras_metrics import FBeta
from fbeta_tuner.utils.errors import InputError, RunError

if TYPE_CHECKING:
    from fbeta_tuner.results.run import Run


class FBetaPruningCallback(EpochScorer):
    """Scores each epoch by F-beta under a cross-fitted decision rule, and prunes the trial.

    The score is `val_fbeta` in the logs. If `fit` validates on the same objects, its validation
    pass is reused. `fit` raises `optuna.TrialPruned` when the study's pruner says so.

    Args:
        trial: The trial to report to. A study with several objectives is not pruned.
        validation_data: `(x, y)`, or a data set of such batches.
        beta: As in `FBeta`.
        average: As in `FBeta`.
        batch_size: The rows in one prediction step, for arrays.
        validation_steps: The batches to score, for an infinite data set.
        **options: `pos_label`, `labels`, `multilabel`, `output` and the other options of `FBeta`.

    Raises:
        InputError: The study minimizes, or an argument is invalid. `fit` raises it before the
            first epoch if the labels do not match the model's output or the objective.
    """

    def __init__(
        self,
        trial: optuna.trial.BaseTrial,
        validation_data: Any,
        beta: float = 1.0,
        average: str = "auto",
        *,
        batch_size: int = 128,
        validation_steps: int | None = None,
        **options: Any,
    ) -> None:
        if validation_data is None:
            raise InputError(MISSING_VALIDATION_MESSAGE.partition(" or ")[0] + " to the callback.")
        data = LabelledData.parse_argument(
            validation_data, batch_size=batch_size, step_count=validation_steps
        )
        super().__init__(ScoringObjective.parse_metric(FBeta(beta, average, **options)), data)
        self.trial = trial
        # A FrozenTrial or a FixedTrial, with which scripts retrain the best model, has no study.
        self._study: optuna.Study | None = getattr(trial, "study", None)
        directions = self._study.directions if self._study else []
        if directions == [optuna.study.StudyDirection.MINIMIZE]:
            raise InputError(
                "The study minimizes, but a higher F-beta is better. Use "
                'optuna.create_study(direction="maximize").'
            )
        self._is_prunable = len(directions) == 1
        self._reported_count = 0
        self._overrides = ExitStack()
        self._start_time = self._end_time = time.monotonic()

    @property
    def best_fbeta(self) -> float:
        """The best epoch's score. NaN if no epoch had finite outputs, which fails the trial."""
        return self.best.score if self.best else math.nan

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        super().on_train_begin(logs)
        assert self.validation_data is not None
        data, evaluate = self.validation_data, self.model.evaluate
        if not self.scores:
            self.objective.check_validation_data(self.model, data)

        def evaluate_and_compare_data(x: Any = None, y: Any = None, *args: Any, **kw: Any) -> Any:
            if self in getattr(kw.get("callbacks"), "callbacks", ()):
                self.shares_validation_pass = x is data.x and y is data.y
            return evaluate(x, y, *args, **kw)

        self.shares_validation_pass = False
        override = override_attribute(self.model, "evaluate", evaluate_and_compare_data)
        self._overrides.enter_context(override)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_epoch_end(epoch, logs)
        self._end_time = time.monotonic()
        if not self._is_prunable or len(self.scores) == self._reported_count:
            return
        # Not `epoch`, which starts again if a second call of fit fine-tunes the model.
        self.trial.report(self.scores[-1], self._reported_count)
        self._reported_count = len(self.scores)
        if self.trial.should_prune():
            self._overrides.close()
            raise optuna.TrialPruned(f"Pruned at epoch {epoch}.")

    def on_train_end(self, logs: dict[str, Any] | None = None) -> None:
        self._overrides.close()

    def get_best_model(self) -> keras.Model:
        """Restore the best epoch's weights, and return a model with them and the decision rule.

        It shares the trained model's layers, and has its inputs, output shapes and compilation.
        The argmax of its output is the decision, or `> 0.5` for one column and for multi-label.

        Raises:
            RunError: No epoch has been scored.
        """
        return self._restore_best_epoch().build_decision_model(self.model)

    def save_run(
        self,
        output: str | os.PathLike[str],
        test_data: Any = None,
        class_names: Sequence[str] | None = None,
    ) -> "Run":
        """Save this trial's best epoch as a run directory, which lists the study's trials.

        The arguments, the result and the exceptions are those of the tuners' `save_run`.
        """
        from fbeta_tuner.integrations import saving

        record = self._restore_best_epoch()
        finished_states = [state for state in optuna.trial.TrialState if state.is_finished()]
        others = self._study.get_trials(False, finished_states) if self._study else []
        trials = {trial.number: self._convert_trial(trial) for trial in others}
        trials[self.trial.number] = saving.create_trial(self.trial.params, record)
        numbers = sorted(trials)
        sampler_name = type(self._study.sampler).__name__ if self._study else "fixed"
        search = saving.SearchHistory(
            [trials[number] for number in numbers],
            numbers.index(self.trial.number),
            engine="optuna",
            algorithm=sampler_name.removesuffix("Sampler").lower(),
            seconds=sum(trial.seconds for trial in trials.values()),
        )
        return saving.save_run(
            output,
            self.model,
            record,
            self.objective,
            search,
            validation_data=self.validation_data,
            test_data=test_data,
            class_names=class_names,
        )

    def _restore_best_epoch(self) -> TrialRecord:
        if self.best is None:
            raise RunError(
                "No epoch has been scored with finite outputs. Pass this callback to fit first."
            )
        self.restore_best_weights()
        return TrialRecord.create_from_scorer(self, self._end_time - self._start_time)

    def _convert_trial(self, trial: optuna.trial.FrozenTrial) -> Any:
        from fbeta_tuner.results.external_run import ExternalTrial

        scores = [score for _, score in sorted(trial.intermediate_values.items())]
        scores = [score for score in scores if math.isfinite(score)]
        has_failed = trial.state == optuna.trial.TrialState.FAIL
        return ExternalTrial(
            trial.params,
            None if has_failed else max(scores, default=None),
            seconds=trial.duration.total_seconds() if trial.duration else 0.0,
            epoch_scores=tuple(scores),
            failure_reason="the Optuna trial failed" if has_failed else "",
            is_pruned=trial.state == optuna.trial.TrialState.PRUNED,
        )
