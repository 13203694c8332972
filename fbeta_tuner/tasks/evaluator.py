"""Held-out predictions to rules, scores and probabilities, for every task and every command."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

import numpy as np

from fbeta_tuner.config.schema import ObjectiveConfig
from fbeta_tuner.metrics import calibration, curves, rule_fitting, uncertainty
from fbeta_tuner.metrics.baseline import Baseline
from fbeta_tuner.metrics.decision import DecisionRule, Floor, create_default_rule
from fbeta_tuner.metrics.error_costs import compute_error_costs
from fbeta_tuner.metrics.floors import apply_floors
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.tasks import create_task, objective_checks
from fbeta_tuner.tasks.base import Predictions, Task
from fbeta_tuner.tasks.label_issues import LabelIssues, find_label_issues
from fbeta_tuner.tasks.objective import create_fbeta_spec, resolve_floors

# Trials that share their training rows make correlated errors, so a long search counts as this
# many independent candidates. A fixed limit also gives the required positives before training.
MAX_CANDIDATE_COUNT = 50


@dataclass(frozen=True)
class Evaluation:
    """A model's held-out result.

    Attributes:
        score: The cross-fitted F-beta, or a negative shortfall if a floor is not met.
        standard_error: Of the F-beta.
        rule: The fitted rule.
        y_pred: The labels that the rule predicts.
    """

    score: float
    standard_error: float
    rule: DecisionRule
    y_pred: np.ndarray


@dataclass(frozen=True)
class Comparison:
    """The second predictions minus the first, on the same rows. A lower Brier score is better."""

    difference: float
    standard_error: float
    brier_difference: float


@dataclass(frozen=True)
class Evaluator:
    """Scores a task's predictions for one objective. `Task` defines the array shapes.

    Attributes:
        use_rule: Whether to fit a decision rule, as opposed to using the task's default rule.
        floors: The recalls and precisions that a fitted rule must reach.
        candidate_count: The number of models for which the floors' confidence is corrected.
    """

    task: Task
    fbeta_spec: FBetaSpec
    use_rule: bool = True
    floors: tuple[Floor, ...] = ()
    candidate_count: int = 1

    def replace_beta(self, beta: float) -> Self:
        """Return an evaluator for the same average at another beta."""
        return replace(self, fbeta_spec=replace(self.fbeta_spec, beta=beta))

    def check_validation_labels(
        self, labels: np.ndarray, groups: np.ndarray | None, classes: Sequence[object]
    ) -> None:
        """Raise InputError if no model could be scored, or meet the floors, on these rows."""
        indicators = self.task.encode_indicators(labels)
        objective_checks.check_scored_classes(self.fbeta_spec, indicators, classes)
        objective_checks.check_floor_support(
            self.floors, self.candidate_count, indicators, groups, classes
        )

    # Final scores, which include any decision rule

    def compute_fbeta(self, y_true: np.ndarray, scores: np.ndarray) -> float:
        """Return the F-beta of `scores`."""
        return self.task.compute_fbeta(self.fbeta_spec, y_true, self.task.predict_labels(scores))

    def compute_sklearn_fbeta(self, y_true: np.ndarray, scores: np.ndarray) -> float:
        """Return what `compute_fbeta` must, by scikit-learn."""
        from sklearn.metrics import fbeta_score

        y_pred, spec = self.task.predict_labels(scores), self.fbeta_spec
        if self.task.class_count == 1:  # scikit-learn would read one column as two classes
            y_true, y_pred = (np.pad(labels, [(0, 0), (0, 1)]) for labels in (y_true, y_pred))
            spec = spec.fill_labels(1)
        return float(fbeta_score(y_true, y_pred, **asdict(spec)))

    def compute_precision_recall(
        self, y_true: np.ndarray, scores: np.ndarray
    ) -> tuple[float, float]:
        """Return the precision and the recall of `scores`, averaged like F-beta."""
        return (
            self.replace_beta(0.0).compute_fbeta(y_true, scores),
            self.replace_beta(math.inf).compute_fbeta(y_true, scores),
        )

    def compute_baseline(self, y_true: np.ndarray) -> Baseline:
        """Return the best rule for `y_true` that ignores its input."""
        return self.task.compute_baseline(self.fbeta_spec, y_true)

    def compare_scores(
        self,
        y_true: np.ndarray,
        scores: np.ndarray,
        baseline_scores: np.ndarray,
        groups: np.ndarray | None = None,
    ) -> uncertainty.PairedDifference:
        """Return the F-beta of `scores` minus that of `baseline_scores`, by a paired bootstrap."""
        y_pred, baseline = map(self.task.predict_labels, (scores, baseline_scores))
        return uncertainty.compute_paired_difference(
            self.fbeta_spec, self.task.class_count, y_true, y_pred, baseline, groups
        )

    def rank_errors(self, y_true: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the misclassified rows: the costliest first, and then the most confident."""
        y_pred = self.task.predict_labels(scores)
        rows = np.flatnonzero((y_pred != y_true).reshape(len(y_true), -1).any(axis=1))
        costs = compute_error_costs(self.fbeta_spec, self.task.class_count, y_true, y_pred)[rows]
        confidences = self.task.get_decision_probabilities(scores[rows], y_pred[rows])
        return rows[np.lexsort((-confidences, -costs.round(12)))]

    # Held-out predictions, before the decision rule

    def fit_rule(self, predictions: Predictions) -> DecisionRule:
        """Fit the decision rule, or score the default rule if `use_rule` is false."""
        if not self.use_rule:
            return create_default_rule(
                self.fbeta_spec, predictions.labels, predictions.probabilities
            )
        return self.fit_rules(predictions, [self.fbeta_spec.beta])[0]

    def fit_rules(self, predictions: Predictions, betas: Sequence[float]) -> list[DecisionRule]:
        """Fit a rule under the floors for each of `betas`, whatever `use_rule` is."""
        arrays = (predictions.labels, predictions.probabilities, predictions.groups)
        rules = rule_fitting.fit_rules(self.fbeta_spec, betas, *arrays)
        specs = [replace(self.fbeta_spec, beta=beta) for beta in betas]
        return [
            apply_floors(rule, spec, self.floors, *arrays, self.candidate_count)
            for rule, spec in zip(rules, specs, strict=True)
        ]

    def evaluate_predictions(self, predictions: Predictions) -> Evaluation:
        """Fit the decision rule, and score the predictions under it."""
        rule, y_pred = self._fit_and_predict(predictions)
        error = self.estimate_paired_standard_error(
            predictions.labels, y_pred, None, predictions.groups
        )
        return Evaluation(rule.ranking_score, error, rule, y_pred)

    def compare_predictions(self, first: Predictions, second: Predictions) -> Comparison:
        """Compare two models' predictions for the same rows, each under its own rule."""
        first_rule, first_labels = self._fit_and_predict(first)
        second_rule, second_labels = self._fit_and_predict(second)
        return Comparison(
            second_rule.ranking_score - first_rule.ranking_score,
            self.estimate_paired_standard_error(
                first.labels, first_labels, second_labels, first.groups
            ),
            self.task.compute_brier_score(second) - self.task.compute_brier_score(first),
        )

    def estimate_paired_standard_error(
        self,
        y_true: np.ndarray,
        y_pred: np.ndarray,
        baseline: np.ndarray | None,
        groups: np.ndarray | None = None,
    ) -> float:
        """Return the standard error of the F-beta of `y_pred`, minus that of any `baseline`."""
        return uncertainty.estimate_standard_error(
            self.fbeta_spec, self.task.class_count, y_true, y_pred, baseline, groups
        )

    def fit_calibrator(
        self, predictions: Predictions, offsets: Sequence[float]
    ) -> calibration.Calibrator:
        """Fit the map to probabilities from the scores of a model whose rule has `offsets`."""
        scores = self.task.apply_rule(predictions.probabilities, offsets)
        return calibration.fit_calibrator(predictions.labels, scores, tuple(offsets))

    def compute_precision_recall_curves(
        self, predictions: Predictions
    ) -> dict[int, curves.PrecisionRecallCurve]:
        """Return the one-vs-rest curve of each class with a floor, then of each scored class."""
        indicators = self.task.encode_indicators(predictions.labels)
        scored_classes = self.fbeta_spec.selected_labels or range(self.task.class_count)
        return {
            index: curves.compute_precision_recall_curve(
                indicators[:, index], predictions.probabilities[:, index]
            )
            for index in dict.fromkeys([*(f.class_index for f in self.floors), *scored_classes])
            if indicators[:, index].any()
        }

    def find_label_issues(self, predictions: Predictions) -> LabelIssues:
        """Score each row's label by predictions of models that did not train on that row."""
        offsets = (0.0,) * self.task.class_count
        calibrated = self.fit_calibrator(predictions, offsets).apply(predictions.probabilities)
        return find_label_issues(self.task, replace(predictions, probabilities=calibrated))

    def _fit_and_predict(self, predictions: Predictions) -> tuple[DecisionRule, np.ndarray]:
        rule = self.fit_rule(predictions)
        scores = self.task.apply_rule(predictions.probabilities, rule.offsets)
        return rule, self.task.predict_labels(scores)


def create_evaluator(
    objective: ObjectiveConfig,
    classes: Sequence[object],
    is_multilabel: bool = False,
    trial_count: int | None = 1,
) -> Evaluator:
    """Return the evaluator of a run.

    Args:
        objective: The configured objective.
        classes: The class names, in the order of the model's outputs.
        is_multilabel: Whether a row may have any number of classes.
        trial_count: The number of trials that the model is selected from, or None if unknown.

    Raises:
        InputError: `objective` names an unknown class, or does not apply to this kind of label.
    """
    fbeta_spec = create_fbeta_spec(objective, classes, is_multilabel)
    return Evaluator(
        create_task(len(classes), is_multilabel),
        fbeta_spec,
        objective.decision_rule,
        resolve_floors(objective, fbeta_spec, classes),
        min(trial_count or MAX_CANDIDATE_COUNT, MAX_CANDIDATE_COUNT),
    )
