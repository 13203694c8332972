"""Edge cases with known results."""

import math

import keras
import numpy as np
import pytest
from sklearn.metrics import fbeta_score

from fbeta_tuner import FBeta, batch_fbeta

Y, PREDICTED = np.array([0, 0, 0, 1, 1, 2]), np.eye(3)[[0, 0, 1, 1, 2, 2]]


def compute_score(y, scores, weights=None, **options):
    return float(FBeta(**options)(np.asarray(y), np.asarray(scores), weights))


@pytest.mark.parametrize(
    "labels",
    [Y, Y[:, None], np.eye(3)[Y], np.eye(3)[Y] * 0.9 + 0.1 / 3, np.eye(3, dtype=bool)[Y]]
    + [Y.astype(dtype) for dtype in ("uint8", "int16", "float16", "float64")],
)
def test_label_layouts_and_dtypes_give_the_same_score(labels):
    assert compute_score(labels, PREDICTED, beta=2) == pytest.approx(0.682540, abs=1e-6)
    assert compute_score(labels, PREDICTED, beta=2, average="weighted") == pytest.approx(
        0.662698, abs=1e-6
    )


@pytest.mark.parametrize("beta", [0, 0.5, 2, math.inf])
def test_micro_is_accuracy(beta):
    y = np.repeat([0, 1, 2, 0, 1], [600, 250, 40, 400, 210])
    predicted = np.repeat([0, 1, 2, 2, 0], [600, 250, 40, 400, 210])
    assert compute_score(y, np.eye(3)[predicted], beta=beta, average="micro") == pytest.approx(
        0.593333, abs=1e-6
    )


def test_batches_with_one_class_each():
    metric = FBeta()
    for label in (0, 1):
        metric.update_state([label] * 2, np.eye(2)[[label] * 2])
    assert float(metric.result()) == 1
    metric.reset_state()
    assert float(metric([0, 1], np.eye(2)[[1, 0]])) == 0


@pytest.mark.parametrize(
    ("y", "scores", "options", "expected"),
    [
        ([0, 1], np.eye(3)[:2], {}, 1),
        ([0, 1], np.eye(3)[:2], {"labels": [0, 1, 2]}, 2 / 3),
        ([0, 0], np.full((2, 3), 1 / 3), {}, 1),
        ([1, 2, 0], [[-1, 0, -2], [-3, -2, -1], [-0.0, 0.0, -1]], {}, 1),
        ([0, 0, 0, 1], [[0.1], [0.2], [0.3], [0.9]], {"average": "binary"}, 1),
        ([0, 1], [[-2], [0.3]], {"average": "binary", "from_logits": True}, 1),
        ([0, 1], [[0.1], [0.3]], {"average": "binary", "threshold": 0.2}, 1),
        ([0, 1], [[0.9, 0.1], [0.7, 0.3]], {"average": "binary", "threshold": 0.2}, 1),
        ([[1, 1]], [[0.9, 0.8]], {"multilabel": True}, 1),
        ([0, 255, 1], np.eye(2)[[0, 0, 1]], {"ignore_class": 255}, 1),
    ],
)
def test_known_results(y, scores, options, expected):
    assert compute_score(y, scores, **options) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("weights", "expected"), [(None, 2 / 3), ([1, 3, 1], 0.4), ([1e-8, 3e-8, 1e-8], 0.4)]
)
def test_weights_are_scale_invariant(weights, expected):
    assert compute_score(
        [1, 1, 0], np.eye(2)[[1, 0, 0]], weights, average="binary"
    ) == pytest.approx(expected)


def test_counts_exceed_float32_precision():
    metric, true_positive, false_negative = FBeta(math.inf, "binary"), ([1], [0.9]), ([1], [0.1])
    metric.update_state(*true_positive, [2**24])
    for _ in range(200):
        metric.update_state(*false_negative)
    assert (1 - float(metric.result())) * 2**24 == pytest.approx(200, abs=2)
    for _ in range(200):
        metric.update_state(*true_positive)
    counts, carry = (variable.numpy().astype(float) for variable in metric.variables)
    assert (counts + carry)[0, 1] == 2**24 + 200


def test_million_weighted_pixels_in_one_batch():
    rng = np.random.default_rng(0)
    y, scores = (
        (rng.random((4, 500, 500)) < 0.1).astype(int),
        rng.random((4, 500, 500, 2), "float32"),
    )
    weights = np.array([0.1, 0.3, 0.7, 0.001], "float32")
    expected = fbeta_score(
        y.ravel(),
        scores.argmax(-1).ravel(),
        beta=2,
        average="macro",
        sample_weight=np.repeat(weights.astype(float), 500**2),
    )
    assert compute_score(y, scores, weights, beta=2) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("y", "scores"),
    [
        ([0, 1], [[np.nan, 0], [0, 1]]),
        ([0, 2], np.eye(2)),
        ([0, -1], np.eye(2)),
        ([0, 0.5], np.eye(2)),
        ([[0, 0], [0, 1]], np.eye(2)),
        ([0, 1], [[-2.0], [0.3]]),
    ],
)
def test_invalid_input_gives_nan(y, scores):
    assert math.isnan(compute_score(y, scores))
    assert math.isnan(batch_fbeta()(np.asarray(y), np.asarray(scores)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"average": "samples"}, "multilabel"),
        ({"average": "mean"}, "must be one of"),
        ({"beta": -1}, "0 to infinity"),
        ({"average": "binary"}, "two classes"),
        ({"labels": [3]}, "not among"),
        ({"threshold": 0.3}, "two classes"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        compute_score(Y, PREDICTED, **options)


def test_multi_hot_labels_raise_without_multilabel():
    for metric in (FBeta(), batch_fbeta()):
        with pytest.raises(ValueError, match="multilabel=True"):
            metric(np.array([[1, 1], [0, 1]]), np.eye(2))
    assert compute_score([[1, 1], [0, 1]], np.eye(2), [0, 1]) == 1  # its weight is 0


@pytest.mark.parametrize(
    ("columns", "options", "expected_options"),
    [
        (1, {}, {"average": "binary"}),
        (np.s_[1:], {}, {"average": "binary"}),
        (np.s_[1:], {"pos_label": 0}, {"average": "binary", "pos_label": 0}),
        (np.s_[1:], {"average": "macro"}, {"average": "macro"}),
        (np.s_[1:], {"labels": [0, 1]}, {"average": "macro"}),
        (np.s_[:], {}, {"average": "macro"}),
        (np.s_[:], {"pos_label": 0}, {"average": "binary", "pos_label": 0}),
    ],
)
def test_default_average_scores_the_positive_class_of_one_output(
    columns, options, expected_options
):
    y_true, y_pred = np.repeat([[0, 0, 1, 1], [0, 1, 0, 1]], [90, 3, 4, 3], axis=1)
    scores = np.eye(2)[y_pred][:, columns]
    expected = pytest.approx(fbeta_score(y_true, y_pred, beta=2, **expected_options))
    metric = FBeta(2, **options)
    assert float(metric(y_true, scores)) == expected
    assert float(FBeta.from_config(metric.get_config())(y_true, scores)) == expected
    assert float(batch_fbeta(2, **options)(y_true, scores)) == expected


def test_options_are_readable():
    metric = FBeta(2, "weighted", threshold=0.3)
    assert (metric.beta, metric.average, metric.threshold) == (2, "weighted", 0.3)
    assert FBeta().average == "auto"


def test_state_is_linear_in_the_class_count():
    rng, metric = np.random.default_rng(0), FBeta(2)
    scores = rng.random((64, 100_000), "float32")
    y = np.where(rng.random(64) < 0.5, scores.argmax(1), 7)
    expected = fbeta_score(y, scores.argmax(1), beta=2, average="macro")
    assert float(metric(y, scores)) == pytest.approx(expected, abs=1e-6)
    assert sum(keras.ops.size(variable) for variable in metric.variables) == 10 * 100_000
