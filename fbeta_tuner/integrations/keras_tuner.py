"""keras-tuner's four tuners, scored by F-beta under a fitted decision rule."""

import functools
import gc
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from numbers import Real
from typing import TYPE_CHECKING, Any

import keras
import keras_tuner
from keras_tuner.engine.trial import Trial, TrialStatus

from fbeta_tuner.integrations import keras_tuner_internals as internals
from fbeta_tuner.integrations.internals import override_attribute
from fbeta_tuner.integrations.labelled_data import LabelledData
from fbeta_tuner.integrations.objective import ScoringObjective
from fbeta_tuner.integrations.rule_model import create_inputs
from fbeta_tuner.integrations.scorer import EpochScorer
from fbeta_tuner.integrations.time_budget import TimeBudget
from fbeta_tuner.integrations.trial_record import TrialRecord
from fbeta_tuner.integrations.trial_run import SearchSession, TrialRun
from fbeta_tuner.metrics.keras_metrics import FBeta
from fbeta_tuner.utils.errors import InputError, RunError

if TYPE_CHECKING:
    from fbeta_tuner.results.run import Run

OBJECTIVE_FILE, TRIAL_RECORD_FILE = "fbeta_objective.json", "fbeta.npz"


class FatalInputError(InputError, keras_tuner.errors.FatalValueError):
    """An `InputError` that ends the search, where keras-tuner would go on to the next trial."""


class FBetaTunerMixin(keras_tuner.Tuner):
    """Adds an `FBeta` objective, `max_seconds` and `save_run` to a keras-tuner class.

    With any other objective, only `max_seconds` differs from keras-tuner.

    Args:
        hypermodel: As in keras-tuner. The model need not be compiled with `FBeta`.
        objective: An `FBeta`, alone or in a list, or anything that keras-tuner takes.
        *args: As in keras-tuner.
        max_seconds: The wall-clock limit of each call of `search`, or None for no limit.
        **kwargs: As in keras-tuner.

    Raises:
        InputError: An argument is invalid, or the reloaded project has another objective.
    """

    algorithm: str

    def __init__(
        self,
        hypermodel: Any = None,
        objective: Any = None,
        *args: Any,
        max_seconds: float | None = None,
        **kwargs: Any,
    ) -> None:
        if max_seconds is not None and not (isinstance(max_seconds, Real) and max_seconds > 0):
            raise InputError(f"max_seconds must be a positive number, got {max_seconds!r}.")
        self.max_seconds = max_seconds
        self._scoring_objective, oracle_objective = _parse_objective(objective)
        self._search_seconds = 0.0
        # Of the best trial and the latest, since an overridden fit may create arrays in each one.
        self._validation_data: dict[str, LabelledData | None] = {}
        super().__init__(hypermodel, oracle_objective, *args, **kwargs)
        self._session = SearchSession(self._scoring_objective, self.oracle.objective)
        # As HyperModel does with build, so that a subclass's own run_trial is scored too.
        self._run_unscored_trial: Callable[..., Any] = self.run_trial
        self.run_trial: Callable[..., Any] = self._run_scored_trial

    def search(self, *fit_args: Any, **fit_kwargs: Any) -> None:
        """Search as keras-tuner does, within `max_seconds`. The arguments are those of `fit`.

        Raises:
            InputError: There is no validation data, its labels do not match the model's output,
                or a class that the objective names does not occur in it.
        """
        start_time, session = time.monotonic(), self._session
        session.budget = None if self.max_seconds is None else TimeBudget(self.max_seconds)
        session.has_checked_data = False
        if self._scoring_objective and isinstance(self.oracle, keras_tuner.Oracle):
            internals.write_file(self._get_objective_path(), self._serialize_objective())
        with ExitStack() as stack:
            stack.enter_context(_freeze_existing_objects())
            # A worker of a distributed search has a proxy, and the chief's oracle stops it.
            if session.budget and isinstance(self.oracle, keras_tuner.Oracle):
                populate = functools.partial(
                    _populate_within_budget, self.oracle.populate_space, session.budget
                )
                stack.enter_context(override_attribute(self.oracle, "populate_space", populate))
            try:
                super().search(*fit_args, **fit_kwargs)
            finally:
                self._search_seconds += time.monotonic() - start_time

    def reload(self) -> None:
        """Reload the project. Raises InputError if its trials were scored by another objective."""
        super().reload()
        if self._scoring_objective is None or not self.oracle.trials:
            return
        stored = internals.read_file(self._get_objective_path())
        if stored is None or json.loads(stored) != json.loads(self._serialize_objective()):
            previous = "not an FBeta" if stored is None else stored.decode()
            raise InputError(
                f"{self.project_dir} holds {len(self.oracle.trials)} trial(s) with another "
                f"objective ({previous}), so their scores cannot be compared with new ones. Pass "
                "another project_name, or overwrite=True to delete them."
            )

    def load_model(self, trial: Trial) -> keras.Model:
        """Return the model of `trial` with its best epoch's weights, and without the rule."""
        model = super().load_model(trial)
        record = self._load_record(trial) if self._scoring_objective else None
        if record and record.input_description is not None:
            # A subclassed model's build may leave its layers unbuilt, and those got no weights.
            with keras_tuner.engine.tuner.maybe_distribute(self.distribution_strategy):
                model(create_inputs(record.input_description))
                internals.load_checkpoint(self, trial.trial_id, model)
        return model

    def get_best_models(self, num_models: int = 1) -> list[keras.Model]:
        """Return the best trials' models, best first, with their best epoch's weights and rule.

        Each has the inputs, the output shapes and the compilation of the hypermodel's model. The
        argmax of its output is the decision, or `> 0.5` for one column and for multi-label output.
        Failed trials are left out. `load_model(trial)` returns a model without the rule.
        """
        if self._scoring_objective is None:
            return super().get_best_models(num_models)
        return [
            self._require_record(trial).build_decision_model(self.load_model(trial))
            for trial in self.oracle.get_best_trials(num_models)
            if trial.status == TrialStatus.COMPLETED
        ]

    def save_run(
        self,
        output: str | os.PathLike[str],
        test_data: Any = None,
        class_names: Sequence[str] | None = None,
    ) -> "Run":
        """Save the best model as a run directory, and verify the file against scikit-learn.

        Args:
            output: A new or empty directory.
            test_data: `(x, y)` or a data set of such batches, in the form that the model takes.
                Without it the run has no test score.
            class_names: One name for each class id or label column. By default, the ids.

        Returns:
            The run. Its model has one output column for each class, also for two classes.

        Raises:
            InputError: The objective is not an `FBeta`, or an argument is invalid.
            RunError: No trial has completed, or verification failed.
        """
        from fbeta_tuner.integrations import saving

        if self._scoring_objective is None:
            raise InputError("save_run needs a tuner with objective=FBeta(...).")
        best = next(iter(self.oracle.get_best_trials(1)), None)
        if best is None or best.status != TrialStatus.COMPLETED:
            raise RunError("save_run needs a completed trial. Call search first.")
        trials = [self.oracle.trials[trial_id] for trial_id in self.oracle.end_order]
        log_key = self._scoring_objective.log_key
        external_trials = [
            saving.create_trial(
                trial.hyperparameters.values,
                self._load_record(trial) if trial.status == TrialStatus.COMPLETED else None,
                score=trial.metrics.get_best_value(log_key) if trial.score is not None else None,
                failure_reason=(trial.message or "").strip().rpartition("\n")[2],
            )
            for trial in trials
        ]
        budget = self._session.budget
        search = saving.SearchHistory(
            external_trials,
            self.oracle.end_order.index(best.trial_id),
            engine="keras-tuner",
            algorithm=self.algorithm,
            seconds=max(self._search_seconds, sum(trial.seconds for trial in external_trials)),
            ended_by="seconds" if budget and budget.has_expired else "trials",
        )
        return saving.save_run(
            output,
            self.load_model(best),
            self._require_record(best),
            self._scoring_objective,
            search,
            validation_data=self._validation_data.get(best.trial_id),
            test_data=test_data,
            class_names=class_names,
        )

    def _run_scored_trial(self, trial: Trial, *args: Any, **kwargs: Any) -> Any:
        run_trial = functools.partial(self._run_unscored_trial, trial, *args, **kwargs)
        if self.hypermodel is None or not (self._scoring_objective or self._session.budget):
            return run_trial()
        save_best = functools.partial(self._save_best_epoch, trial.trial_id)
        try:
            return TrialRun(self._session, self.hypermodel, save_best).run_trial(run_trial)
        except InputError as error:
            raise FatalInputError(str(error)) from None

    def _save_best_epoch(self, trial_id: str, scorer: EpochScorer, seconds: float) -> None:
        scorer.restore_best_weights()
        internals.save_checkpoint(self, trial_id, scorer.model)
        record = TrialRecord.create_from_scorer(scorer, seconds)
        internals.write_file(self._get_record_path(trial_id), record.serialize())
        self._validation_data = {
            best.trial_id: self._validation_data.get(best.trial_id)
            for best in self.oracle.get_best_trials(1)
        } | {trial_id: scorer.validation_data}

    def _load_record(self, trial: Trial) -> TrialRecord | None:
        content = internals.read_file(self._get_record_path(trial.trial_id))
        return None if content is None else TrialRecord.deserialize(content)

    def _require_record(self, trial: Trial) -> TrialRecord:
        if (record := self._load_record(trial)) is None:
            raise RunError(
                f"Trial {trial.trial_id} has no decision rule: "
                f"{self._get_record_path(trial.trial_id)} is missing. It is written when a trial "
                "trains a Keras model from the tuner's hypermodel."
            )
        return record

    def _get_record_path(self, trial_id: str) -> str:
        return os.path.join(self.get_trial_dir(trial_id), TRIAL_RECORD_FILE)

    def _get_objective_path(self) -> str:
        return os.path.join(self.project_dir, OBJECTIVE_FILE)

    def _serialize_objective(self) -> bytes:
        assert self._scoring_objective is not None
        return json.dumps(asdict(self._scoring_objective)).encode()


class Hyperband(FBetaTunerMixin, keras_tuner.Hyperband):
    """`keras_tuner.Hyperband`, with the additions of `FBetaTunerMixin`."""

    algorithm = "hyperband"


class RandomSearch(FBetaTunerMixin, keras_tuner.RandomSearch):
    """`keras_tuner.RandomSearch`, with the additions of `FBetaTunerMixin`."""

    algorithm = "random"


class BayesianOptimization(FBetaTunerMixin, keras_tuner.BayesianOptimization):
    """`keras_tuner.BayesianOptimization`, with the additions of `FBetaTunerMixin`."""

    algorithm = "bayesian"


class GridSearch(FBetaTunerMixin, keras_tuner.GridSearch):
    """`keras_tuner.GridSearch`, with the additions of `FBetaTunerMixin`."""

    algorithm = "grid"


def _parse_objective(objective: Any) -> tuple[ScoringObjective | None, Any]:
    """Return the options of the `FBeta` in `objective`, if any, and the oracle's objective."""
    items = objective if isinstance(objective, list) else [objective]
    metrics = [item for item in items if isinstance(item, FBeta)]
    if not metrics:
        return None, objective
    if len(metrics) > 1:
        raise InputError("objective has several FBeta metrics, but a model has one decision rule.")
    scoring = ScoringObjective.parse_metric(metrics[0])
    maximized = keras_tuner.Objective(scoring.log_key, "max")
    converted = [maximized if item is metrics[0] else item for item in items]
    return scoring, converted if isinstance(objective, list) else maximized


def _populate_within_budget(
    populate_space: Callable[[str], dict[str, Any]], budget: TimeBudget, trial_id: str
) -> dict[str, Any]:
    if not budget.allows_execution():
        return {"status": TrialStatus.STOPPED, "values": None}
    budget.begin_execution()
    return populate_space(trial_id)


@contextmanager
def _freeze_existing_objects() -> Iterator[None]:
    """Keep keras-tuner's `gc.collect()` before each trial from scanning every imported module."""
    if gc.get_freeze_count():  # the script manages this itself
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
