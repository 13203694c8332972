"""Simulated classifiers with known true rates: the score of a fitted threshold, how often recall
and precision floors hold, and the calibration error.
Run: python -m benchmarks.decisions"""

import numpy as np
from scipy.special import expit, logit, ndtr, softmax

from benchmarks.simulation import sample_calibrated
from fbeta_tuner.metrics.decision import Floor, create_default_rule
from fbeta_tuner.metrics.floors import apply_floors
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.metrics.rule_fitting import fit_rules
from fbeta_tuner.tasks import create_task
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator


def sample_multilabel(frequencies, row_count, separation, rng):
    """Return independent multi-hot labels and their exact probabilities."""
    y_true = (rng.random((row_count, len(frequencies))) < frequencies).astype(np.uint8)
    features = separation * (y_true - 0.5) + rng.normal(size=y_true.shape)
    return y_true, expit(separation * features + logit(frequencies))


def measure_floor_coverage(
    floor, draw_count, trial_count=1, candidate_count=None, group_size=1, separation=3.0
):
    """Return how often a rule is said to meet `floor`, and how often that claim is false.

    The rule belongs to the best of `trial_count` equally good models with independent errors,
    which is the worst case for selection bias. There are 300 groups, of which 30% are positive.
    """
    rng, prior = np.random.default_rng(0), 0.3
    spec, candidate_count = FBetaSpec(1, "binary"), candidate_count or trial_count
    groups = np.repeat(np.arange(300), group_size)
    rows = []
    for _ in range(draw_count):
        y_true = (rng.random(300) < prior).astype(int)[groups]
        rules = []
        for _ in range(trial_count):
            noise = 0.8 * rng.normal(size=300)[groups] + 0.6 * rng.normal(size=len(groups))
            margins = separation * (y_true - 0.5) + noise
            arrays = (y_true, expit(np.outer(separation * margins + logit(prior), [-1, 1])))
            rule = create_default_rule(spec, *arrays)
            group_ids = groups if group_size > 1 else None
            rules.append(apply_floors(rule, spec, [floor], *arrays, group_ids, candidate_count))
        rule = max(rules, key=lambda rule: rule.ranking_score)
        threshold = (logit(rule.threshold) - logit(prior)) / separation
        recall, false_positive_rate = ndtr(np.array([0.5, -0.5]) * separation - threshold)
        precision = prior * recall / (prior * recall + (1 - prior) * false_positive_rate)
        true_value = recall if floor.metric == "recall" else precision
        rows.append([rule.meets_floors, rule.meets_floors and true_value < floor.required])
    met_rate, violation_rate = np.mean(rows, axis=0)
    return {"met": met_rate, "coverage": 1 - violation_rate}


def measure_threshold_gain(frequency, row_count, draw_count):
    """Return the true binary F2 of the fitted threshold, the observed optimum, and 0.5."""
    rng, spec = np.random.default_rng(0), FBetaSpec(2, "binary")
    frequencies = [1 - frequency, frequency]
    y_test, test_probabilities = sample_calibrated(frequencies, 20_000, 1.8, rng)
    scores = []
    for _ in range(draw_count):
        arrays = sample_calibrated(frequencies, row_count, 1.8, rng)
        rules = [fit_rules(spec, [2], *arrays, cautious=value)[0] for value in (True, False)]
        thresholds = [*(rule.threshold for rule in rules), 0.5]
        predictions = (test_probabilities[:, 1] > np.array(thresholds)[:, None]).astype(int)
        scores.append([spec.score_predictions(y_test, y_pred, 2) for y_pred in predictions])
    return dict(zip(("fitted", "observed", "default"), np.mean(scores, axis=0), strict=True))


def measure_calibration_error(frequencies, row_count, is_multilabel=False):
    """Return the test ECE before and after calibration, for a model that was trained with label
    smoothing and class balancing, is over-confident, and has a rule for beta 4."""
    rng, task = np.random.default_rng(0), create_task(len(frequencies), is_multilabel)
    priors = np.array(frequencies) / (1 if is_multilabel else sum(frequencies))
    sample = sample_multilabel if is_multilabel else sample_calibrated
    y_true, probabilities = sample(frequencies, row_count + 20_000, 2.5, rng)
    smoothed = 0.9 * probabilities + 0.1 * priors
    if is_multilabel:
        probabilities = expit(1.3 * logit(smoothed) - 0.8 * logit(priors))
    else:
        probabilities = softmax(1.3 * np.log(smoothed) - 0.8 * np.log(priors), axis=1)
    validation = Predictions(y_true[:row_count], probabilities[:row_count])
    evaluator = Evaluator(task, FBetaSpec(4))
    offsets = evaluator.fit_rule(validation).offsets
    scores = task.apply_rule(probabilities[row_count:], offsets)
    calibrated = evaluator.fit_calibrator(validation, offsets).apply(scores)
    before, after = (
        task.compute_reliability(y_true[row_count:], values, task.predict_labels(scores)).error
        for values in (scores, calibrated)
    )
    return {"before": before, "after": after}


def main():
    def print_row(name, values):
        print(f"{name:48}", "  ".join(f"{key} {value:.3f}" for key, value in values.items()))

    for row_count in (400, 4000):
        print_row(
            f"F2 at 3% positives, {row_count} rows", measure_threshold_gain(0.03, row_count, 100)
        )
    for floor in (Floor("recall", 1, 0.9), Floor("precision", 1, 0.9)):
        name = f"{floor.metric} of {floor.required}"
        print_row(name, measure_floor_coverage(floor, 1000))
        print_row(f"{name}, groups of 5", measure_floor_coverage(floor, 500, group_size=5))
        print_row(f"{name}, best of 50", measure_floor_coverage(floor, 200, 50))
        print_row(f"{name}, best of 50, uncorrected", measure_floor_coverage(floor, 100, 50, 1))
    for row_count in (200, 2000):
        for name, frequencies, is_multilabel in (
            ("2 classes at 10:1", [10, 1], False),
            ("10 classes at 50:1", 0.65 ** np.arange(10), False),
            ("100 classes", np.ones(100), False),
            ("10 labels", np.geomspace(0.4, 0.01, 10), True),
        ):
            errors = measure_calibration_error(frequencies, row_count, is_multilabel)
            print_row(f"ECE, {name}, {row_count} rows", errors)


if __name__ == "__main__":
    main()
