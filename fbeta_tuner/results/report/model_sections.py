"""The template variables of the report's sections about the saved model."""

from typing import Any

import numpy as np

from fbeta_tuner.metrics.decision import DecisionRule
from fbeta_tuner.results import artifacts, descriptions, verdict
from fbeta_tuner.results.evaluation import describe_scores, restore_rule
from fbeta_tuner.results.report import charts
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import Summary
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.objective import format_floor

BETAS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
MAX_TABLE_CLASSES = 16  # the confusion matrix of more classes is a heatmap
MAX_CONFUSION_ROWS = 15

type TemplateContext = dict[str, Any]


def fit_beta_rules(summary: Summary, validation: Predictions) -> dict[float, DecisionRule]:
    """Return the saved rule, and the one that `decide` would fit for each other beta."""
    evaluator = summary.evaluator
    betas = sorted({*BETAS, evaluator.fbeta_spec.beta})
    rules = dict(zip(betas, evaluator.fit_rules(validation, betas), strict=True))
    if evaluator.use_rule:
        rules[evaluator.fbeta_spec.beta] = restore_rule(summary)
    return rules


def describe_model(
    directory: RunDirectory,
    summary: Summary,
    validation: Predictions,
    test: Predictions | None,
    rules: dict[float, DecisionRule],
) -> TemplateContext:
    """Describe the scores and the errors on `test`, or on `validation` if there is no test set."""
    task, shown = summary.task, test or validation
    scores = task.apply_rule(shown.probabilities, summary.rule.offsets)
    y_pred = task.predict_labels(scores)
    assert summary.calibrator
    reliability = task.compute_reliability(shown.labels, summary.calibrator.apply(scores), y_pred)
    return {
        "verdict": _get_file_verdict(directory, summary) or verdict.get_verdict(summary),
        "likely_causes": verdict.list_likely_causes(summary) if summary.lacks_signal else [],
        "subset": "test" if test else "validation",
        "scores": summary.test
        or describe_scores(summary.evaluator, summary.classes, shown.labels, scores, shown.groups),
        "noun": summary.model.input.noun,
        "decision": task.decision_phrase,
        "baseline_rule": verdict.format_baseline_rule(summary),
        "rule": descriptions.format_rule(summary),
        "default_rule": descriptions.format_default_rule(summary),
        "refit": descriptions.format_refit(summary),
        "missing_folds": descriptions.format_missing_folds(summary),
        "gain": descriptions.format_gain(summary),
        "latency": descriptions.format_latency(summary),
        "model_size": descriptions.format_model_size(summary),
        "floors": [format_floor(floor, summary.classes) for floor in summary.rule.floors],
        "reliability": reliability,
        "reliability_chart": charts.build_reliability_chart(
            reliability.confidences, reliability.frequencies, reliability.counts
        ),
        "precision_recall_chart": _build_precision_recall_chart(summary, validation),
        **_describe_betas(summary, validation, rules),
        **_describe_confusions(task.compute_confusion_matrix(shown.labels, y_pred)),
    }


def _get_file_verdict(directory: RunDirectory, summary: Summary) -> verdict.Verdict | None:
    """Return an error verdict if best.keras is not the file that was verified."""
    damage = artifacts.find_model_damage(directory.model)
    if not damage and artifacts.is_verified_file(directory.model, summary.model):
        return None
    explanation = f"best.keras {damage or 'has changed since it was verified'}."
    return verdict.Verdict(verdict.Severity.ERROR, "NOT verified", (explanation,))


def _build_precision_recall_chart(summary: Summary, validation: Predictions) -> charts.Chart | None:
    """Plot the classes that have a floor, then the scored classes with the lowest F-beta."""
    evaluator, task, floors = summary.evaluator, summary.task, summary.rule.floors
    scores = task.apply_rule(validation.probabilities, summary.rule.offsets)
    counts = task.count_outcomes(validation.labels, task.predict_labels(scores))
    true_positives, support, predicted_positives = counts
    fbetas = evaluator.fbeta_spec.score_per_class(*counts)
    floored = {floor.class_index for floor in floors}
    curves = evaluator.compute_precision_recall_curves(validation)
    indices = sorted(curves, key=lambda index: (index not in floored, fbetas[index]))
    shown = [
        charts.ClassCurve(
            str(summary.classes[index]),
            list(zip(curves[index].recall, curves[index].precision, strict=True)),
            (
                true_positives[index] / support[index],
                true_positives[index] / max(predicted_positives[index], 1),
            ),
            {floor.metric: floor.required for floor in floors if floor.class_index == index},
        )
        for index in indices[: len(charts.COLORS)]
    ]
    return charts.build_precision_recall_chart(shown) if shown else None


def _describe_betas(
    summary: Summary, validation: Predictions, rules: dict[float, DecisionRule]
) -> TemplateContext:
    evaluator, labels, rows, points = summary.evaluator, validation.labels, [], {}
    for beta, rule in rules.items():
        scores = evaluator.task.apply_rule(validation.probabilities, rule.offsets)
        precision, recall = evaluator.compute_precision_recall(labels, scores)
        baseline = evaluator.replace_beta(beta).compute_baseline(labels)
        rows.append((beta, rule, precision, recall, baseline.fbeta))
        points[beta] = (recall, precision)
    return {"beta_rows": rows, "beta_chart": charts.build_trade_off_chart(points)}


def _describe_confusions(matrix: np.ndarray | None) -> TemplateContext:
    if matrix is None:
        return {}
    if len(matrix) <= MAX_TABLE_CLASSES:
        return {"matrix": matrix.tolist(), "opacities": charts.compute_opacities(matrix).tolist()}
    cells = [(a, b, matrix[a, b]) for a, b in np.argwhere(matrix).tolist() if a != b]
    return {
        "heatmap": charts.build_heatmap(matrix),
        "confusions": sorted(cells, key=lambda cell: -cell[2])[:MAX_CONFUSION_ROWS],
    }
