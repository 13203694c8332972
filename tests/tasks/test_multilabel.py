import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.metrics import fbeta_score, roc_auc_score

from benchmarks.decisions import sample_multilabel
from fbeta_tuner import fit_decision_rule
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.tasks import create_task
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator

AVERAGES = ["macro", "weighted", "micro", "samples"]
FREQUENCIES = [0.5, 0.2, 0.1, 0.03]
TASK = create_task(4, is_multilabel=True)


@given(
    st.integers(0, 999),
    st.sampled_from([0, 0.5, 2, np.inf]),
    st.sampled_from(AVERAGES),
    st.sampled_from([(1, None), (4, None), (4, (0, 3))]),
)
def test_score_equals_sklearn_with_empty_rows_and_absent_labels(seed, beta, average, columns):
    (label_count, labels), rng = columns, np.random.default_rng(seed)
    y, scores = (
        (rng.random((6, label_count)) < 0.2).astype("uint8"),
        rng.random((6, label_count)) ** 3,
    )
    evaluator = Evaluator(create_task(label_count, True), FBetaSpec(beta, average, labels))
    expected = evaluator.compute_sklearn_fbeta(y, scores)
    assert evaluator.compute_fbeta(y, scores) == pytest.approx(expected)


@pytest.mark.parametrize("average", AVERAGES)
def test_thresholds_undo_a_bias_of_each_label(average):
    rng = np.random.default_rng(0)
    y, exact = sample_multilabel(FREQUENCIES, 12_000, 2, rng)
    p, spec = expit(logit(exact) + np.array([-3, 2, -2, 0])), FBetaSpec(2, average)
    rule = fit_decision_rule(y[:2000], p[:2000], beta=2, average=average)
    np.testing.assert_array_equal(rule.predict(p), p >= rule.thresholds)
    score = spec.score_predictions(y[2000:], rule.predict(p[2000:]), 4)
    best_on_exact = max(
        spec.score_predictions(y[2000:], (exact[2000:] >= threshold).astype("uint8"), 4)
        for threshold in (0.05, 0.1, 0.15, 0.2, 0.3)
    )
    assert score > best_on_exact - 0.01 and score > rule.argmax_fbeta + 0.1
    assert rule.fbeta == pytest.approx(score, abs=0.03)


def test_threshold_of_rare_label_is_shrunk_towards_the_shared_one():
    y, p = sample_multilabel([0.2] * 5, 1000, 2, np.random.default_rng(0))
    y[:, 3:] = 0
    y[p[:, 3].argmax(), 3] = 1  # one positive, and none for the last label
    own, shrunk = (fit_decision_rule(y, p, cautious=value).thresholds for value in (False, True))
    assert own[3] > 0.95
    shared = np.mean(shrunk[:3])
    assert shared < shrunk[3] < 0.6 and shrunk[4] == pytest.approx(shared, abs=0.05)


@pytest.mark.parametrize("labels", [None, (1, 3)])
@pytest.mark.parametrize("average", AVERAGES)
def test_baseline_is_the_best_constant_set(average, labels):
    y = sample_multilabel(FREQUENCIES, 60, 1, np.random.default_rng(0))[0]
    spec = FBetaSpec(1, average, labels)
    constants = np.array(list(itertools.product([0, 1], repeat=4)), "uint8")
    best = max(spec.score_predictions(y, np.tile(row, (60, 1)), 4) for row in constants)
    baseline = TASK.compute_baseline(spec, y)
    y_pred = np.tile(np.isin(range(4), baseline.constant_labels), (60, 1))
    actual = fbeta_score(y, y_pred, beta=1, average=average, labels=labels, zero_division=0)
    assert [baseline.fbeta, actual] == pytest.approx([best, best])


@pytest.mark.parametrize("average", ["macro", "samples"])
def test_standard_error_and_interval_match_the_sampling_distribution(average):
    y, p = sample_multilabel(FREQUENCIES, 200 * 1200, 2.5, np.random.default_rng(0))
    evaluator, y_pred = Evaluator(TASK, FBetaSpec(2, average)), TASK.predict_labels(p)
    samples = list(zip(np.split(y, 200), np.split(y_pred, 200), strict=True))
    scores = [TASK.compute_fbeta(evaluator.fbeta_spec, *sample) for sample in samples]
    error = evaluator.estimate_paired_standard_error(*samples[0], None)
    assert error == pytest.approx(np.std(scores), rel=0.25)
    # Repeating each row within a group adds no information.
    rows = np.repeat(np.arange(1200), 3)
    lower, upper = TASK.compute_intervals(evaluator.fbeta_spec, y[rows], y_pred[rows], rows).overall
    assert lower < scores[0] < upper
    assert upper - lower == pytest.approx(3.92 * np.std(scores), rel=0.3)


@pytest.mark.parametrize("group_size", [1, 5])
def test_signal_test_keeps_its_level_with_correlated_labels(group_size):
    rng, rows = np.random.default_rng(0), np.repeat(np.arange(100), group_size)
    p_values = []
    for _ in range(150):
        y, p = rng.random((2, 100, 1)) + 0.3 * rng.random((2, 100, 4))
        predictions = Predictions(
            (y[rows] > 0.9).astype("uint8"), p[rows], rows if group_size > 1 else None
        )
        p_values.append(TASK.detect_signal(predictions, 1, False).p_value)
    assert np.mean(np.less(p_values, 0.1)) == pytest.approx(0.1, abs=0.06)


def test_signal_is_detected_and_its_auc_is_pair_weighted():
    y, p = sample_multilabel(FREQUENCIES, 300, 0.7, np.random.default_rng(0))
    result = TASK.detect_signal(Predictions(y, p), 30, False)
    pair_counts = y.sum(axis=0) * (1 - y).sum(axis=0)
    assert result.status == "significant"
    assert result.auc == pytest.approx(
        np.average(roc_auc_score(y, p, average=None), weights=pair_counts)
    )
