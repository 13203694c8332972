"""Simulated classifiers with known true scores: the decision rule's gain, the coverage of the
intervals, and the error rates of the signal test. Run: python -m benchmarks.simulation"""

from collections import Counter

import numpy as np
from scipy.special import softmax

from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.metrics.rule_fitting import fit_rules
from fbeta_tuner.metrics.signal import SignalStatus, detect_signal
from fbeta_tuner.metrics.uncertainty import compute_intervals

POPULATION_SIZE = 200_000
CLASS_FREQUENCIES = {
    "2 balanced": [1, 1],
    "2 at 20:1": [20, 1],
    "10 balanced": [1] * 10,
    "10 at 50:1": list(0.65 ** np.arange(10)),
}


def sample_calibrated(frequencies, row_count, separation, rng, group_size=1):
    """Return labels and their exact probabilities. A group shares its class and most noise."""
    priors = np.array(frequencies) / sum(frequencies)
    group_count = row_count // group_size
    y_true = np.repeat(rng.choice(len(priors), group_count, p=priors), group_size)
    group_noise = np.repeat(rng.normal(size=(group_count, len(priors))), group_size, axis=0)
    noise = 0.8 * group_noise + 0.6 * rng.normal(size=group_noise.shape)
    features = separation * np.eye(len(priors))[y_true] + noise
    return y_true, softmax(separation * features + np.log(priors), axis=1)


def measure_rule_gain(frequencies, row_count, fbeta_spec, repeat_count):
    """Return the true gain over argmax of a rule that is fitted on `row_count` rows."""
    rng, class_count = np.random.default_rng(0), len(frequencies)
    separation = 2 if class_count == 2 else 2.5
    y_true, probabilities = sample_calibrated(frequencies, POPULATION_SIZE // 4, separation, rng)
    argmax_score = fbeta_spec.score_predictions(y_true, probabilities.argmax(1), class_count)
    gains = []
    for _ in range(repeat_count):
        (rule,) = fit_rules(
            fbeta_spec,
            [fbeta_spec.beta],
            *sample_calibrated(frequencies, row_count, separation, rng),
        )
        y_pred = rule.predict(probabilities)
        gains.append(fbeta_spec.score_predictions(y_true, y_pred, class_count) - argmax_score)
    return {"mean": np.mean(gains), "worse": np.mean(np.less(gains, -0.002)), "worst": min(gains)}


def measure_coverage(frequencies, row_count, fbeta_spec, repeat_count, group_size=1):
    """Return how often each 95% interval contains the true score, and the mean width."""
    rng, class_count = np.random.default_rng(0), len(frequencies)
    y_true, probabilities = sample_calibrated(frequencies, POPULATION_SIZE, 3, rng)
    specs = {
        "overall": fbeta_spec,
        "rarest": FBetaSpec(fbeta_spec.beta, labels=(class_count - 1,)),
        "precision": FBetaSpec(0, fbeta_spec.average),
        "recall": FBetaSpec(np.inf, fbeta_spec.average),
    }
    true_scores = [
        spec.score_predictions(y_true, probabilities.argmax(1), class_count)
        for spec in specs.values()
    ]
    groups = np.arange(row_count) // group_size if group_size > 1 else None
    rows = []
    while len(rows) < repeat_count:
        y_true, probabilities = sample_calibrated(frequencies, row_count, 3, rng, group_size)
        if len(set(y_true)) == class_count:  # as a stratified split ensures
            result = compute_intervals(
                fbeta_spec, class_count, y_true, probabilities.argmax(1), groups
            )
            bounds = np.array([result.overall, result.classes[-1], result.precision, result.recall])
            is_covered = (bounds[:, 0] <= true_scores) & (true_scores <= bounds[:, 1])
            rows.append([*is_covered, result.overall[1] - result.overall[0]])
    return dict(zip([*specs, "width"], np.mean(rows, axis=0), strict=True))


def measure_signal_rates(
    frequencies, row_count, candidate_count, repeat_count, group_size=1, fold_count=1, separation=0
):
    """Return the frequency of each `SignalStatus` for the best of `candidate_count` models.

    Each candidate is a nearest-centroid classifier on its own independent features, which is the
    worst case for selection bias. With `separation` 0 the labels are random.
    """
    rng, class_count = np.random.default_rng(0), len(frequencies)
    # With one fold, a second block of rows is the training set.
    group_count = row_count // group_size * (2 if fold_count == 1 else 1)
    boundaries = np.cumsum(frequencies) / sum(frequencies)
    group_labels = np.searchsorted(boundaries, (np.arange(group_count) + 0.5) / group_count)
    groups = np.repeat(np.arange(group_count), group_size)
    y_true, folds = group_labels[groups], groups % max(fold_count, 2)
    one_hot, is_validation = np.eye(class_count)[y_true], folds < fold_count
    labels = y_true[is_validation]

    def predict_candidate():
        noise = 0.8 * rng.normal(size=(group_count, 10))[groups]
        features = noise + 0.6 * rng.normal(size=noise.shape) + separation * np.eye(10)[y_true]
        logits = np.zeros_like(one_hot)
        for fold in range(fold_count):
            weights = one_hot[folds != fold] / np.maximum(one_hot[folds != fold].sum(axis=0), 1)
            logits[folds == fold] = features[folds == fold] @ features[folds != fold].T @ weights
        return softmax(logits[is_validation], axis=1)

    statuses = Counter()
    for _ in range(repeat_count):
        best = max(
            (predict_candidate() for _ in range(candidate_count)),
            key=lambda p: FBetaSpec().score_predictions(labels, p.argmax(1), class_count),
        )
        group_ids = groups[is_validation] if group_size > 1 else None
        result = detect_signal(labels, best, group_ids, candidate_count, fold_count > 1)
        statuses[result.status] += 1
    return {status: statuses[status] / repeat_count for status in SignalStatus}


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, row)), "|")
    print()


def print_rule_gains():
    rows = []
    for name, frequencies in CLASS_FREQUENCIES.items():
        average = "binary" if len(frequencies) == 2 else "macro"
        for row_count in (200, 2000):
            gain = measure_rule_gain(frequencies, row_count, FBetaSpec(2, average), 100)
            cells = [f"{gain['mean']:+.4f}", f"{gain['worse']:.0%}", f"{gain['worst']:+.3f}"]
            rows.append([name, f"{average} F2", row_count, *cells])
    header = ["Classes", "Objective", "Validation rows", "Mean gain", "Worse by over 0.002"]
    print_table([*header, "Worst"], rows)


def print_coverage():
    rows = []
    for name, row_count, group_size in [
        ("10 balanced", 1000, 1),
        ("2 at 20:1", 100, 1),
        ("10 at 50:1", 400, 1),
        ("10 at 50:1", 4000, 1),
        ("10 at 50:1", 4000, 10),
    ]:
        result = measure_coverage(CLASS_FREQUENCIES[name], row_count, FBetaSpec(2), 400, group_size)
        cells = [f"{result[key]:.1%}" for key in ("overall", "rarest", "precision", "recall")]
        rows.append([name, row_count, group_size, *cells, f"{result['width']:.3f}"])
    header = ["Classes", "Test rows", "Group size", "Macro F2", "Rarest class", "Precision"]
    print_table([*header, "Recall", "Width"], rows)


def print_signal_rates():
    rows = []
    for name, row_count, candidate_count, group_size, fold_count, separation in [
        ("2 balanced", 200, 1, 1, 1, 0),
        ("2 balanced", 200, 30, 1, 1, 0),
        ("10 at 50:1", 400, 30, 1, 1, 0),
        ("2 balanced", 400, 30, 10, 1, 0),
        ("2 balanced", 100, 30, 1, 5, 0),
        ("2 balanced", 32, 30, 1, 1, 0),
        ("2 balanced", 12, 30, 1, 1, 0),
        ("2 balanced", 6, 30, 1, 1, 3),
        ("2 balanced", 40, 30, 1, 1, 1),
        ("2 balanced", 400, 30, 1, 1, 0.4),
    ]:
        arguments = (row_count, candidate_count, 500, group_size, fold_count, separation)
        rates = measure_signal_rates(CLASS_FREQUENCIES[name], *arguments)
        cells = [f"{rate:.1%}" for rate in rates.values()]
        rows.append([name, separation, row_count, candidate_count, group_size, fold_count, *cells])
    header = ["Classes", "Separation", "Validation rows", "Trials", "Group size", "Folds"]
    print_table([*header, *SignalStatus], rows)


if __name__ == "__main__":
    print_rule_gains()
    print_coverage()
    print_signal_rates()
