"""A model from the user's own tuning script, saved as an ordinary run directory."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import keras
import numpy as np

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.data.source import SUBSET_NAMES, TEST, TRAIN, VALIDATION
from fbeta_tuner.metrics.decision import DecisionRule
from fbeta_tuner.records import JobRecord, SearchState, StopReason, Trial, TrialStatus
from fbeta_tuner.results import artifacts, checks, saved_model, saver
from fbeta_tuner.results.report.html import render_report
from fbeta_tuner.results.run import Run, open_run
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import (
    BestTrial,
    ClassName,
    DataSummary,
    ModelSummary,
    Provenance,
    SearchSummary,
    Summary,
)
from fbeta_tuner.results.tensor_format import TensorFormat
from fbeta_tuner.results.verdict import raise_if_unusable
from fbeta_tuner.storage.metadata import DataRecord, RunMetadata
from fbeta_tuner.storage.sqlite import ArrayKey, SQLiteStorage
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator, create_evaluator
from fbeta_tuner.tasks.objective import serialize_objective
from fbeta_tuner.training import backends
from fbeta_tuner.utils.errors import InputError

DATA_NAME = "script"
LATENCY_CALL_COUNT = 10  # the first one compiles

# Runs a model on some data, and returns the encoded labels and the outputs, in matching order.
type RunOnData = Callable[[keras.Model], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class ExternalTrial:
    """One trial of the user's search. `score` is None if it has no result.

    Attributes:
        epoch_scores: The validation score after each epoch.
    """

    params: Mapping[str, Any]
    score: float | None
    seconds: float = 0.0
    epoch_scores: Sequence[float] = ()
    failure_reason: str = ""
    is_pruned: bool = False


@dataclass(frozen=True)
class ExternalResult:
    """The outcome of the user's search.

    Attributes:
        model: A Functional model from the user's inputs to probabilities, shape (N, class_count).
        validation: Its predictions for rows that it did not train on.
        run_on_validation: Runs a model on those rows, in any order. It is None if they are
            unavailable or change between passes, and the predictions are then not compared.
        run_on_test: Runs a model on the test rows, if there are any.
        best_trial_index: The index in `trials` of the one that trained `model`.
        ended_by: A value of `StopReason`.
        epochs: How long `model` was trained.
        sample_input: A batch of one input, with which the latency is measured.
        custom_objects: What Keras needs to load `model`.
        train_labels: The encoded training labels, for the report's class counts.
    """

    model: keras.Model
    objective: ObjectiveConfig
    classes: Sequence[ClassName]
    is_multilabel: bool
    validation: Predictions
    run_on_validation: RunOnData | None
    run_on_test: RunOnData | None
    trials: Sequence[ExternalTrial]
    best_trial_index: int
    engine: str
    algorithm: str
    seconds: float
    ended_by: str = StopReason.TRIALS.value
    epochs: float | None = None
    sample_input: Any = None
    custom_objects: Mapping[str, Any] = field(default_factory=dict)
    train_labels: np.ndarray | None = None


def save_external_run(output: str | os.PathLike[str], result: ExternalResult) -> Run:
    """Fit the decision rule, save the model with it, reload and verify it, and write the run.

    Everything runs in this process, which has the user's data and custom layers.

    Args:
        output: A new or empty directory.
        result: The model, its data and the trials.

    Returns:
        The run. Its best.keras has the user's inputs, and outputs a score for each class.

    Raises:
        InputError: `output` is not empty.
        RunError: The model cannot be reloaded or fails verification, and nothing is written; or
            it has learned nothing, and the run is kept.
    """
    directory, objective = RunDirectory(output), result.objective
    saver.check_empty_directory(directory, "output")
    evaluator = create_evaluator(objective, result.classes, result.is_multilabel, trial_count=None)
    rule = evaluator.fit_rule(result.validation)
    with TemporaryDirectory() as scratch:
        reloaded = _save_and_reload(result, evaluator, rule, Path(scratch) / directory.model.name)
        evaluation_count = int(TEST in reloaded.subsets)
        model = saver.check_model(
            reloaded, objective, rule, result.validation, evaluation_count, executor=None
        )
        checks.raise_verification_error(model.discrepancies)
        with directory.open_for_writing() as storage:
            if storage.get_format_version() is not None:
                raise InputError(f"output: another process has written to {directory.path}.")
            labels = {VALIDATION: result.validation.labels}
            labels |= {subset: pair[0] for subset, pair in reloaded.subsets.items()}
            _store_records(storage, result, model.summary, labels)
            directory.write_trials(storage.load_state().trials)
            saver.commit_model(directory, storage, model, test_evaluation_count=evaluation_count)
    render_report(directory)
    raise_if_unusable(model.summary, directory.path)
    return open_run(directory.path)


def _save_and_reload(
    result: ExternalResult, evaluator: Evaluator, rule: DecisionRule, path: Path
) -> saver.ReloadedModel:
    task, validation = evaluator.task, result.validation
    saved = saved_model.save_external_model(result.model, task, rule.offsets, path)
    with keras.saving.custom_object_scope(dict(result.custom_objects)):
        model = saved_model.load_model(path)
    checks.check_weights(saved_model.hash_weights(model), saved.weights_sha256)
    # One pass gives the scores and then the probabilities, so their rows stay paired.
    probe, class_count = saved_model.build_probe(model), len(result.classes)
    start_time = time.perf_counter()
    runners = {VALIDATION: result.run_on_validation, TEST: result.run_on_test}
    outputs = {subset: run(probe) for subset, run in runners.items() if run}
    subsets = {
        subset: (labels, columns[:, :class_count]) for subset, (labels, columns) in outputs.items()
    }
    row_count = sum(len(labels) for labels, _ in subsets.values())
    seconds_per_row = (time.perf_counter() - start_time) / row_count if row_count else 0.0

    def sort_scores(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Order each class's scores, negatives first, since a data set may reshuffle its rows."""
        return np.sort(scores + 2 * task.encode_indicators(labels), axis=0)

    discrepancies = []
    if VALIDATION in subsets:
        expected = task.apply_rule(validation.probabilities, rule.offsets)
        discrepancies = checks.find_output_discrepancies(
            sort_scores(*subsets[VALIDATION]), sort_scores(validation.labels, expected)
        )
    description = ModelSummary(
        input=TensorFormat.from_model(model),
        members=[result.best_trial_index],
        parameters=saved.parameter_count,
        bytes=path.stat().st_size,
        seconds_per_image=seconds_per_row,
        weights_sha256=saved.weights_sha256,
        sha256=artifacts.hash_path(path),
    )
    latency_ms = _measure_latency_ms(model, result.sample_input)
    provenance = _describe_provenance(result, evaluator, rule, description, latency_ms)
    return saver.ReloadedModel(
        provenance,
        [path],
        subsets,
        test_probabilities=outputs[TEST][1][:, class_count:] if TEST in outputs else None,
        discrepancies=discrepancies,
    )


def _measure_latency_ms(model: keras.Model, sample_input: Any) -> float | None:
    """Return the fastest call of `predict_on_batch`, which accepts inputs of any type."""
    if sample_input is None:
        return None
    durations = []
    for _ in range(LATENCY_CALL_COUNT):
        start_time = time.perf_counter()
        model.predict_on_batch(sample_input)
        durations.append(time.perf_counter() - start_time)
    return 1000 * min(durations)


def _describe_provenance(
    result: ExternalResult,
    evaluator: Evaluator,
    rule: DecisionRule,
    model: ModelSummary,
    latency_ms: float | None,
) -> Provenance:
    best, device = result.trials[result.best_trial_index], backends.get_backend().describe_device()
    scored_count = sum(trial.score is not None for trial in result.trials)
    runtime = f"Keras predict_on_batch on {device.backend}, {device.name}"
    return Provenance(
        classes=list(result.classes),
        is_multilabel=result.is_multilabel,
        best=BestTrial(
            trial=result.best_trial_index, params=_convert_params(best), epochs=result.epochs
        ),
        val_fbeta=rule.fbeta if best.score is None else best.score,
        default_val_fbeta=None,
        signal=evaluator.task.detect_signal(result.validation, max(scored_count, 1), False),
        model=model,
        latency_ms=latency_ms,
        latency_runtime=None if latency_ms is None else runtime,
        device=device.kind.value,
        device_name=device.name,
        backend=device.backend,
        search=SearchSummary(
            engine=result.engine,
            algorithm=result.algorithm,
            workers=1,
            ended_by=result.ended_by,
            trials=len(result.trials),
            seconds=round(result.seconds, 2),
            usage={},
        ),
        data=DataSummary(
            name=DATA_NAME,
            fingerprint=hashlib.sha256(result.validation.labels.tobytes()).hexdigest()[:16],
            folds=1,
        ),
        versions=saver.get_versions(),
    )


def _store_records(
    storage: SQLiteStorage, result: ExternalResult, summary: Summary, labels: dict[int, np.ndarray]
) -> None:
    """Store what `tune` stores before and during a search. `labels` is by subset."""
    if result.train_labels is not None:
        labels = {TRAIN: result.train_labels} | labels
    class_counts = {
        SUBSET_NAMES[subset]: summary.task.count_classes(values).tolist()
        for subset, values in labels.items()
    }
    subsets = np.repeat(
        np.array(list(labels), np.int8), [len(values) for values in labels.values()]
    )
    metadata = RunMetadata(
        run_id=uuid.uuid4().hex,
        signature={},
        config={"objective": serialize_objective(result.objective), "space": {}},
        base_space={},
        data=DataRecord(
            {},
            DATA_NAME,
            tuple(result.classes),
            summary.model.input.serialize(),
            class_counts,
            is_multilabel=result.is_multilabel,
        ),
        stop_reason=StopReason(result.ended_by),
    )
    with storage.transaction():
        storage.save_metadata(metadata)
        storage.commit_state(SearchState(_convert_trials(result.trials)))
        folds = np.where(subsets == VALIDATION, 0, -1).astype(np.int8)
        storage.save_arrays(ArrayKey.SPLIT, {"parts": subsets, "folds": folds})


def _convert_trials(trials: Sequence[ExternalTrial]) -> tuple[Trial, ...]:
    """Each epoch becomes a job of one example, and the trials are assumed to be consecutive."""
    converted, start_time = [], 0.0
    for number, trial in enumerate(trials):
        status = TrialStatus.PRUNED if trial.is_pruned else TrialStatus.COMPLETE
        scores = [] if trial.score is None else list(trial.epoch_scores) or [trial.score]
        history = tuple(
            JobRecord(start_time + trial.seconds * epoch / len(scores), 1, float(score), rung=0)
            for epoch, score in enumerate(scores, 1)
            if np.isfinite(score)
        )
        start_time += trial.seconds
        converted.append(
            Trial(
                number,
                _convert_params(trial),
                status=TrialStatus.FAILED
                if trial.score is None and not trial.is_pruned
                else status,
                pending_rung=None,
                score=trial.score,
                seconds=trial.seconds,
                failure_reason=trial.failure_reason,
                history=history,
            )
        )
    return tuple(converted)


def _convert_params(trial: ExternalTrial) -> dict[str, Any]:
    """Return JSON-compatible values. Optuna allows any object as a categorical choice."""

    def convert_value(value: object) -> object:
        return value.item() if isinstance(value, np.generic) else str(value)

    return json.loads(json.dumps(dict(trial.params), default=convert_value), parse_constant=str)
