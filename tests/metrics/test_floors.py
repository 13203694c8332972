import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks.decisions import measure_floor_coverage, sample_multilabel
from benchmarks.simulation import sample_calibrated
from fbeta_tuner import fit_decision_rule
from fbeta_tuner.metrics.decision import Floor
from fbeta_tuner.metrics.formula import FBetaSpec

RECALL, PRECISION = Floor("recall", 1, 0.9), Floor("precision", 1, 0.9)


def sample_binary(row_count=1000, separation=1.5):
    return sample_calibrated([4, 1], row_count, separation, np.random.default_rng(0))


@pytest.mark.parametrize("group_size", [1, 5])
@pytest.mark.parametrize("floor", [RECALL, PRECISION])
def test_true_rate_meets_floor(floor, group_size):
    rates = measure_floor_coverage(floor, 150, group_size=group_size)
    assert rates["coverage"] >= 0.88 and rates["met"] > 0.8


def test_true_recall_of_best_of_50_trials_meets_floor_only_with_correction():
    rates = measure_floor_coverage(RECALL, 50, trial_count=50)
    assert rates["coverage"] >= 0.88 and rates["met"] == 1
    assert measure_floor_coverage(RECALL, 15, trial_count=50, candidate_count=1)["coverage"] < 0.88


def test_recall_threshold_is_the_highest_that_passes_a_binomial_test():
    y, p = sample_binary()
    rule = fit_decision_rule(y, p, average="binary", min_recall=0.9)
    hit_count, support = int(rule.predict(p)[y == 1].sum()), int(y.sum())
    passing, failing = (binomtest(k, support, 0.9, "greater") for k in (hit_count, hit_count - 1))
    assert passing.pvalue <= 0.1 < failing.pvalue
    assert rule.floors[0].lower_bound == pytest.approx(passing.proportion_ci(0.9).low)
    assert y[p[:, 1] == p[p[:, 1] > rule.threshold, 1].min()] == 1  # no needless false positive


def test_floor_that_already_holds_changes_nothing():
    y, p = sample_binary()
    free, floored = (fit_decision_rule(y, p, average="binary", min_recall=r) for r in (None, 0.3))
    assert (floored.offsets, floored.ranking_score) == (free.offsets, free.fbeta)


def test_repeated_rows_of_a_group_add_no_confidence():
    y, p = sample_binary()
    options = {"average": "binary", "min_recall": 0.9, "min_precision": 0.3}
    rows = np.repeat(np.arange(len(y)), 4)
    expected = fit_decision_rule(y, p, **options).floors
    actual = fit_decision_rule(y[rows], p[rows], groups=rows, **options).floors
    assert [f.lower_bound for f in actual] == pytest.approx([f.lower_bound for f in expected])


def test_unmet_floor_is_graded_and_reports_a_reachable_value():
    options = {"average": "binary", "min_precision": 0.97}
    weak, strong = (fit_decision_rule(*sample_binary(400, s), **options) for s in (0.7, 1.5))
    assert -1 < weak.ranking_score < strong.ranking_score < 0 and not strong.meets_floors
    options["min_precision"] = strong.floors[0].lower_bound - 1e-6
    assert fit_decision_rule(*sample_binary(400, 1.5), **options).meets_floors


@pytest.mark.parametrize("sample", [sample_calibrated, sample_multilabel])
def test_floors_of_several_classes_hold_on_new_rows(sample):
    rng, frequencies = np.random.default_rng(0), [0.6, 0.2, 0.12, 0.08]
    floors = {"min_recall": {2: 0.85, 3: 0.85}, "min_precision": {0: 0.95}}
    y, p = sample(frequencies, 3000, 2.5, rng)
    free, rule = fit_decision_rule(y, p), fit_decision_rule(y, p, candidate_count=5, **floors)
    assert rule.meets_floors and rule.fbeta < free.fbeta
    y, p = sample(frequencies, 30_000, 2.5, rng)
    for floor in rule.floors:
        spec = FBetaSpec(np.inf if floor.metric == "recall" else 0, labels=(floor.class_index,))
        assert spec.score_predictions(y, rule.predict(p), 4) >= floor.required
