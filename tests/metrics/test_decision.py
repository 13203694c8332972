import numpy as np
import pytest
from sklearn.metrics import fbeta_score, precision_score, recall_score

from benchmarks.decisions import measure_threshold_gain
from benchmarks.simulation import measure_coverage, sample_calibrated
from fbeta_tuner import fit_decision_rule
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.metrics.rule_fitting import fit_rules
from fbeta_tuner.metrics.uncertainty import compute_intervals

LONG_TAIL = [0.6, 0.25, 0.1, 0.03, 0.02]


def test_binary_rule_finds_optimal_threshold():
    y, p = [0, 0, 1, 1], [0.1, 0.2, 0.3, 0.9]
    rule = fit_decision_rule(y, p, beta=2, average="binary", cautious=False)
    assert rule.argmax_fbeta == pytest.approx(0.555556, abs=1e-6)
    assert 0.2 < rule.threshold < 0.3
    assert fbeta_score(y, rule.predict(p), beta=2) == 1


@pytest.mark.parametrize(
    ("options", "positive_class"),
    [
        ({"average": "binary"}, 1),
        ({"average": "binary", "pos_label": 0}, 0),
        ({"average": "macro", "labels": [0]}, 0),
    ],
)
def test_threshold_applies_to_probability_of_positive_class(options, positive_class):
    y, p = sample_calibrated([1, 1], 2000, 1.5, np.random.default_rng(0))
    rule = fit_decision_rule(y, p, beta=4, **options)
    assert rule.pos_label == positive_class and rule.threshold < 0.3
    is_flagged = p[:, positive_class] > rule.threshold
    np.testing.assert_array_equal(is_flagged, rule.predict(p) == positive_class)


@pytest.mark.parametrize("frequencies", [[0.5, 0.5], [0.9, 0.1]])
def test_higher_beta_trades_precision_for_recall(frequencies):
    y, p = sample_calibrated(frequencies, 4000, 1.5, np.random.default_rng(0))
    low_beta, high_beta = (
        fit_decision_rule(y, p, beta=beta, average="binary").predict(p) for beta in (0.25, 4)
    )
    assert recall_score(y, high_beta) > recall_score(y, low_beta) + 0.2
    assert precision_score(y, high_beta) < precision_score(y, low_beta) - 0.1


@pytest.mark.parametrize("labels", [None, [3, 4]])
def test_long_tail_gain_generalizes(labels):
    rng = np.random.default_rng(0)
    rule = fit_decision_rule(*sample_calibrated(LONG_TAIL, 5000, 1.5, rng), beta=2, labels=labels)
    y, p = sample_calibrated(LONG_TAIL, 50_000, 1.5, rng)
    rule_score, argmax_score = (
        fbeta_score(y, y_pred, beta=2, average="macro", labels=labels)
        for y_pred in (rule.predict(p), p.argmax(1))
    )
    assert rule_score > argmax_score + 0.02
    assert rule.fbeta == pytest.approx(rule_score, abs=0.04)
    np.testing.assert_allclose(rule.apply(p).sum(axis=1), 1)


def test_threshold_beats_observed_optimum_on_few_positives():
    scores = measure_threshold_gain(0.03, 400, 40)
    assert scores["fitted"] > scores["observed"] + 0.005
    assert scores["fitted"] > scores["default"] + 0.05


def test_threshold_separates_classes_that_do_not_overlap():
    p = np.linspace(0.01, 0.4, 2000)
    y = (p > 0.3).astype(int)
    assert (
        fbeta_score(y, fit_decision_rule(y, p, beta=2, average="binary").predict(p), beta=2) > 0.99
    )


@pytest.mark.parametrize("class_count", [2, 3])
def test_cross_fitted_score_of_noise_is_not_optimistic(class_count):
    rng, gaps = np.random.default_rng(0), []
    for _ in range(30):
        y, p = rng.choice(class_count, 5060), rng.dirichlet(np.ones(class_count), 5060)
        rule = fit_decision_rule(y[:60], p[:60])
        gaps.append(
            rule.fbeta - FBetaSpec().score_predictions(y[60:], rule.predict(p[60:]), class_count)
        )
    assert np.mean(gaps) < 0.02


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("beta", [0, 1, np.inf])
@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("y", [[0], [0, 0, 0], [0, 1], [1, 0, 1, 1, 0, 0, 0]])
def test_degenerate_input_gives_finite_rule(y, class_count, beta):
    one_hot = np.eye(class_count)[y]
    for p in (one_hot, np.roll(one_hot, 1, axis=1), np.full_like(one_hot, 1 / class_count)):
        for groups in (None, np.zeros(len(y))):
            for multilabel in (False, True):
                rule = fit_decision_rule(
                    one_hot, p, beta=beta, groups=groups, multilabel=multilabel, min_recall=0.5
                )
                assert np.isfinite(rule.apply(p)).all() and 0 <= rule.fbeta <= 1


def test_rules_for_several_betas_equal_separate_fits():
    y, p = sample_calibrated(LONG_TAIL, 2000, 1.5, np.random.default_rng(0))
    rules = fit_rules(FBetaSpec(), [0.5, 4], y, p)
    assert rules == [fit_decision_rule(y, p, beta=beta) for beta in (0.5, 4)]
    assert rules[0].offsets != rules[1].offsets


def test_argmax_is_kept_when_optimal():
    samples = (
        sample_calibrated([0.7, 0.2, 0.1], 300, 2, np.random.default_rng(seed))
        for seed in range(40)
    )
    kinds = [fit_decision_rule(y, p, average="micro").kind for y, p in samples]
    assert kinds.count("argmax") >= 36


@pytest.mark.parametrize(
    ("y", "p", "options", "parameter"),
    [
        ([0, 1], [-2, 3], {}, "probabilities"),
        ([0, 1], [0.1, np.nan], {}, "probabilities"),
        ([0, 2], [0.1, 0.9], {}, "y_true"),
        ([0, 1], [0.1, 0.9], {"pos_label": 2}, "pos_label"),
        ([0, 1], [0.1, 0.9], {"average": "samples"}, "average"),
        ([[1, 1], [0, 2]], [[0.1, 0.9]] * 2, {}, "y_true"),
        ([[1, 1], [0, 1]], [[0.1, 0.9]] * 2, {"multilabel": False}, "y_true"),
        ([0, 1], [0.1, 0.9], {"min_recall": 90}, "min_recall"),
        ([0, 1], [0.1, 0.9], {"min_precision": {2: 0.5}}, "min_precision"),
        ([0, 1], [0.1, 0.9], {"groups": [0]}, "groups"),
    ],
)
def test_invalid_argument_is_named(y, p, options, parameter):
    with pytest.raises(ValueError, match=f"^{parameter} must"):
        fit_decision_rule(y, p, **options)


@pytest.mark.parametrize("group_size", [1, 5])
def test_intervals_cover_true_scores_with_rare_class(group_size):
    coverage = measure_coverage([0.8, 0.17, 0.03], 400, FBetaSpec(2), 100, group_size)
    assert min(coverage[key] for key in ("overall", "rarest", "precision", "recall")) >= 0.9
    assert coverage["width"] < 0.45


def test_perfect_score_on_three_rows_has_wide_interval():
    y = np.array([0] * 100 + [1] * 3)
    assert compute_intervals(FBetaSpec(2), 2, y, y).classes[1, 0] < 0.7
