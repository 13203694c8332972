"""From stored predictions to the scores in summary.json, for tune, decide and the report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.metrics.calibration import Calibrator
from fbeta_tuner.metrics.decision import DecisionRule, get_positive_class
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import (
    BaselineSummary,
    ClassName,
    ClassScores,
    HeldOutScores,
    Provenance,
    RuleSummary,
    ScoreSummary,
    Summary,
    require_summary,
)
from fbeta_tuner.storage.metadata import FORMAT_VERSION
from fbeta_tuner.storage.sqlite import ArrayKey, SQLiteStorage
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator, create_evaluator


@dataclass(frozen=True)
class ScoredSubset:
    """The saved file's output on one subset, and its F-beta by two implementations.

    Attributes:
        labels: The encoded labels.
        scores: The output after the decision rule, shape (row_count, class_count).
        fbeta: By the Keras metric `FBeta`.
        sklearn_fbeta: By scikit-learn.
    """

    labels: np.ndarray
    scores: np.ndarray
    fbeta: float
    sklearn_fbeta: float


def save_predictions(storage: SQLiteStorage, key: ArrayKey, predictions: Predictions) -> None:
    """Store probabilities from before the rule, so that other rules can be fitted later."""
    arrays = {"scores": predictions.probabilities.astype("float32"), "labels": predictions.labels}
    groups = {} if predictions.groups is None else {"groups": predictions.groups}
    storage.save_arrays(key, arrays | groups)


def load_predictions(storage: SQLiteStorage, key: ArrayKey) -> Predictions:
    """Return what `save_predictions` stored."""
    arrays = storage.load_arrays(key)
    return Predictions(arrays["labels"], arrays["scores"], arrays.get("groups"))


def load_complete_summary(directory: RunDirectory) -> Summary:
    """Return the run's summary, with the fields that an older run lacks. No file is modified.

    Raises:
        InputError: The run has no saved model, or its summary.json or state.db is damaged.
    """
    summary = require_summary(directory)
    if summary.calibrator is not None:
        return summary
    with directory.open_for_reading() as storage:
        return upgrade_summary(summary, storage)


def build_summary(
    provenance: Provenance,
    objective: ObjectiveConfig,
    rule: DecisionRule,
    validation: Predictions,
    test: ScoredSubset | None,
    *,
    test_predictions: Predictions | None,
    test_evaluation_count: int,
    fitted_val_fbeta: float | None,
    has_passed_checks: bool,
    calibrator: Calibrator | None = None,
) -> Summary:
    """Build the summary of a saved model.

    Args:
        provenance: The fields that do not depend on the rule. It may be an earlier `Summary`.
        objective: What `rule` was fitted for.
        rule: The rule in the saved file.
        validation: The held-out predictions that `rule` was fitted on.
        test: The saved file's output on the test set, if there is one.
        test_predictions: The same rows before the rule, with their groups.
        test_evaluation_count: How often the test set has been scored, including this time.
        fitted_val_fbeta: The validation score of the file's held-out networks, or None under
            cross-validation.
        has_passed_checks: Whether verification found no discrepancy.
        calibrator: The one for `validation` and `rule`, if it has been fitted already.
    """
    classes = provenance.classes
    evaluator = create_evaluator(objective, classes, provenance.is_multilabel)
    threshold = evaluator.task.get_threshold(rule)
    calibrator = calibrator or evaluator.fit_calibrator(validation, rule.offsets)
    return Summary(
        **{name: getattr(provenance, name) for name in Provenance.model_fields},
        format=FORMAT_VERSION,
        objective=objective,
        verified=has_passed_checks and not provenance.lacks_signal,
        saved_val_fbeta=None if provenance.is_refitted else fitted_val_fbeta,
        held_out_val_fbeta=fitted_val_fbeta if provenance.is_refitted else None,
        rule=RuleSummary(
            kind=rule.kind,
            offsets=rule.offsets,
            val_fbeta=rule.fbeta,
            val_argmax_fbeta=rule.argmax_fbeta,
            threshold=threshold.probability if threshold else None,
            threshold_class=classes[threshold.class_index] if threshold else None,
            thresholds=evaluator.task.get_thresholds(rule.offsets),
            floors=rule.floors,
        ),
        calibrator=calibrator,
        baseline=_describe_baseline(evaluator, classes, validation, test),
        test=_describe_test(
            evaluator, classes, calibrator, test, test_predictions, test_evaluation_count
        )
        if test and test_predictions
        else None,
    )


def restore_rule(summary: Summary) -> DecisionRule:
    """Return the rule that `summary` records."""
    recorded = summary.rule
    return DecisionRule(
        recorded.kind,
        recorded.offsets,
        recorded.val_fbeta,
        recorded.val_argmax_fbeta,
        get_positive_class(summary.evaluator.fbeta_spec),
        summary.is_multilabel,
        recorded.floors,
    )


def upgrade_summary(summary: Summary, storage: SQLiteStorage) -> Summary:
    """Add the calibrator and any missing scores to an older summary, from stored predictions."""
    if summary.calibrator is not None or summary.test is None:
        return summary
    test = load_predictions(storage, ArrayKey.TEST)
    scores = summary.task.apply_rule(test.probabilities, summary.rule.offsets)
    return build_summary(
        summary,
        summary.objective,
        restore_rule(summary),
        load_predictions(storage, ArrayKey.VALIDATION),
        ScoredSubset(test.labels, scores, summary.test.fbeta, summary.test.sklearn_fbeta),
        test_predictions=test,
        test_evaluation_count=summary.test.evaluations,
        fitted_val_fbeta=summary.fitted_val_fbeta,
        has_passed_checks=summary.verified,
    )


def describe_scores(
    evaluator: Evaluator,
    classes: Sequence[ClassName],
    labels: np.ndarray,
    scores: np.ndarray,
    groups: np.ndarray | None = None,
) -> ScoreSummary:
    """Return F-beta, precision and recall with their intervals, overall and for each class.

    Args:
        evaluator: Gives the objective and the task.
        classes: The name of each column of `scores`.
        labels: The encoded labels.
        scores: A saved model's output, shape (row_count, class_count).
        groups: The group id of each row, if the rows are not independent.
    """
    task, fbeta_spec = evaluator.task, evaluator.fbeta_spec
    y_pred = task.predict_labels(scores)
    intervals = task.compute_intervals(fbeta_spec, labels, y_pred, groups)
    counts = task.count_outcomes(labels, y_pred)
    precisions, recalls, fbetas = (
        replace(fbeta_spec, beta=beta).score_per_class(*counts).tolist()
        for beta in (0, math.inf, fbeta_spec.beta)
    )
    fbeta = evaluator.compute_fbeta(labels, scores)
    precision, recall = evaluator.compute_precision_recall(labels, scores)
    return ScoreSummary(
        fbeta=fbeta,
        interval=_extend_interval(intervals.overall, fbeta),
        precision=precision,
        precision_interval=intervals.precision,
        recall=recall,
        recall_interval=intervals.recall,
        classes=[
            ClassScores(
                name=name,
                support=int(counts[1, index]),
                precision=precisions[index],
                recall=recalls[index],
                fbeta=fbetas[index],
                interval=intervals.classes[index].tolist(),
            )
            for index, name in enumerate(classes)
        ],
    )


def _describe_test(
    evaluator: Evaluator,
    classes: Sequence[ClassName],
    calibrator: Calibrator,
    test: ScoredSubset,
    predictions: Predictions,
    evaluation_count: int,
) -> HeldOutScores:
    task = evaluator.task
    scores = describe_scores(evaluator, classes, test.labels, test.scores, predictions.groups)
    reliability = task.compute_reliability(
        test.labels, calibrator.apply(test.scores), task.predict_labels(test.scores)
    )
    by_metric = {"fbeta": test.fbeta, "interval": _extend_interval(scores.interval, test.fbeta)}
    return HeldOutScores(
        **dict(scores.model_copy(update=by_metric)),
        evaluations=evaluation_count,
        sklearn_fbeta=test.sklearn_fbeta,
        argmax_fbeta=evaluator.compute_fbeta(test.labels, predictions.probabilities),
        calibration_error=reliability.error,
        row_count=len(test.labels),
    )


def _describe_baseline(
    evaluator: Evaluator,
    classes: Sequence[ClassName],
    validation: Predictions,
    test: ScoredSubset | None,
) -> BaselineSummary:
    val_baseline = evaluator.compute_baseline(validation.labels)
    baseline = evaluator.compute_baseline(test.labels) if test else val_baseline
    index, indices = baseline.constant_class, baseline.constant_labels
    return BaselineSummary(
        val_fbeta=val_baseline.fbeta,
        test_fbeta=baseline.fbeta if test else None,
        constant_class=None if index is None else classes[index],
        constant_labels=[classes[i] for i in indices] if indices else None,
    )


def _extend_interval(interval: tuple[float, float], value: float) -> tuple[float, float]:
    return min(interval[0], value), max(interval[1], value)
