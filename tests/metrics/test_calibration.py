import numpy as np
import pytest
from pydantic import TypeAdapter
from sklearn.calibration import calibration_curve
from sklearn.metrics import precision_recall_curve

from benchmarks.decisions import measure_calibration_error
from benchmarks.simulation import sample_calibrated
from fbeta_tuner.metrics.calibration import Calibrator, fit_calibrator
from fbeta_tuner.metrics.curves import compute_precision_recall_curve, compute_reliability
from fbeta_tuner.metrics.decision import apply_offsets


@pytest.mark.parametrize(
    ("frequencies", "is_multilabel"),
    [([10, 1], False), (0.65 ** np.arange(10), False), ([0.4, 0.1, 0.02], True)],
)
def test_rule_smoothing_and_balancing_are_undone(frequencies, is_multilabel):
    errors = measure_calibration_error(frequencies, 2000, is_multilabel)
    assert errors["after"] < min(0.02, 0.75 * errors["before"])


def test_probabilities_do_not_depend_on_the_rule():
    y, p = sample_calibrated([6, 3, 1], 1000, 2, np.random.default_rng(0))
    for offsets in ((0.0, 0.0, 0.0), (-3.0, 0.0, 4.0)):
        scores = apply_offsets(p, offsets, False).astype("float32")
        assert np.abs(fit_calibrator(y, scores, offsets).apply(scores) - p).mean() < 0.015


def test_two_rows_for_each_of_many_classes_do_no_harm():
    y, p = sample_calibrated([1] * 50, 3100, 3, np.random.default_rng(0))
    calibrated = fit_calibrator(y[:100], p[:100], (0.0,) * 50).apply(p)
    before, after = (
        -np.log(values[np.arange(100, 3100), y[100:]]).mean() for values in (p, calibrated)
    )
    assert after < 1.05 * before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("y", [np.array([0, 1] * 4), np.uint8([[0, 1], [1, 0]] * 4)])
def test_perfect_scores_on_few_rows_are_not_certain_and_survive_json(y):
    scores = np.eye(2)[[0, 1] * 4] if y.ndim == 1 else y.astype(float)
    calibrator, adapter = fit_calibrator(y, scores, (0.0, 0.0)), TypeAdapter(Calibrator)
    assert 0.7 < calibrator.apply(scores).max() < 0.999
    assert adapter.validate_json(adapter.dump_json(calibrator)) == calibrator


def test_curves_equal_scikit_learn():
    y, p = sample_calibrated([3, 1], 400, 1, np.random.default_rng(0))
    values = p[:, 1].round(2) * 0.999
    reliability = compute_reliability(y == 1, values)
    frequencies, confidences = calibration_curve(y, values, n_bins=15, strategy="uniform")
    np.testing.assert_allclose(reliability.frequencies, frequencies)
    expected_error = np.average(np.abs(frequencies - confidences), weights=reliability.counts)
    assert reliability.error == pytest.approx(expected_error)
    curve = compute_precision_recall_curve(y == 1, values)
    precision, recall, thresholds = precision_recall_curve(y, values)
    indices = np.searchsorted(thresholds, curve.thresholds)
    np.testing.assert_allclose(
        [curve.precision, curve.recall], [precision[indices], recall[indices]]
    )
