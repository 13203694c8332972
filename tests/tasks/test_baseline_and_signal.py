import numpy as np
import pytest
from sklearn.metrics import fbeta_score, roc_auc_score

from benchmarks.simulation import measure_signal_rates, sample_calibrated
from fbeta_tuner.metrics.baseline import compute_baseline
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.metrics.signal import SignalStatus, detect_signal


@pytest.mark.parametrize("beta", [0.5, 4])
@pytest.mark.parametrize(
    ("support", "average", "labels"),
    [([3, 7], "binary", None), ([9, 1], "binary", None)]
    + [
        ([6, 3, 1], average, labels)
        for average in ("macro", "weighted", "micro")
        for labels in (None, (1, 2), (2,))
    ],
)
def test_baseline_equals_best_input_independent_rule(support, average, labels, beta):
    y = np.repeat(np.arange(len(support)), support)
    guesses = [[label] for label in range(len(support))]
    guesses += [y, y[np.isin(y, labels or y)]]
    # Pairing every label with every guess gives the expected counts of random guessing exactly.
    expected = max(
        fbeta_score(
            np.repeat(y, len(guess)),
            np.tile(guess, len(y)),
            beta=beta,
            average=average,
            labels=labels,
            zero_division=0,
        )
        for guess in guesses
    )
    baseline = compute_baseline(FBetaSpec(beta, average, labels), y, len(support))
    assert baseline.fbeta == pytest.approx(expected)


def test_auc_equals_scikit_learn_with_ties():
    y, p = sample_calibrated([1, 3], 300, 1, np.random.default_rng(0))
    p = np.column_stack([1 - p[:, 1].round(1), p[:, 1].round(1)])
    assert detect_signal(y, p).auc == pytest.approx(roc_auc_score(y, p[:, 1]))


@pytest.mark.parametrize(
    ("frequencies", "row_count", "group_size", "fold_count"),
    [([1, 1], 100, 1, 1), ([20, 5, 1], 200, 1, 1), ([1, 1], 400, 10, 1), ([1, 1], 100, 1, 5)],
)
def test_best_of_many_trials_on_random_labels_has_no_signal(
    frequencies, row_count, group_size, fold_count
):
    rates = measure_signal_rates(frequencies, row_count, 10, 150, group_size, fold_count)
    assert rates[SignalStatus.ABSENT] >= 0.97


def test_weak_signal_is_detected():
    rates = measure_signal_rates([1, 1], 400, 10, 30, separation=0.5)
    assert rates[SignalStatus.SIGNIFICANT] == 1


@pytest.mark.parametrize(("row_count", "expected"), [(4, "inconclusive"), (30, "significant")])
def test_perfect_model_is_never_rejected(row_count, expected):
    y = np.arange(row_count) % 2
    assert detect_signal(y, np.eye(2)[y], candidate_count=1000).status == expected


def test_signal_within_few_mixed_groups_is_detected():
    y, p = sample_calibrated([1, 1], 400, 0.7, np.random.default_rng(0))
    assert detect_signal(y, p, np.arange(400) % 2, 30).status == SignalStatus.SIGNIFICANT


def test_constant_probabilities_have_no_signal():
    result = detect_signal(np.arange(6) % 2, np.full((6, 2), 0.5))
    assert (result.status, result.auc, result.p_value) == (SignalStatus.ABSENT, 0.5, 1)


def test_single_class_validation_set_is_inconclusive():
    result = detect_signal(np.zeros(50, int), np.full((50, 2), 0.5))
    assert (result.status, result.auc) == (SignalStatus.INCONCLUSIVE, None)
