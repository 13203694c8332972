"""Every task and average, for each batch and accumulated."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import fbeta_score

from fbeta_tuner import FBeta, batch_fbeta
from fbeta_tuner.metrics.formula import FBetaSpec

pytestmark = pytest.mark.filterwarnings("ignore")
AVERAGES = ["macro", "weighted", "micro", None]
CASES = (
    [("classes", average) for average in AVERAGES]
    + [("binary", average) for average in [*AVERAGES, "binary"]]
    + [("multilabel", average) for average in [*AVERAGES, "samples"]]
    + [("pixels", "macro")]
)
BETAS = st.sampled_from([0, 0.5, 1, 2, 7.5, math.inf])


def sample_batch(task, rng, size):
    """Return labels and scores for Keras, then labels and predictions for scikit-learn."""
    if task == "multilabel":
        y, scores = (rng.random((size, 4)) < 0.3).astype(int), rng.random((size, 4), "float32")
        return y, scores, y, (scores > 0.5).astype(int)
    if task == "binary":
        y, scores = rng.integers(0, 2, size), rng.random((size, 1), "float32")
        return y, scores, y, (scores[:, 0] > 0.5).astype(int)
    shape = (size, 3, 2) if task == "pixels" else (size,)
    y, scores = rng.integers(0, 3, shape), rng.normal(size=(*shape, 4)).astype("float32")
    return y, scores, y.ravel(), scores.argmax(-1).ravel()


@pytest.mark.parametrize(("task", "average"), CASES)
@given(st.integers(0, 999), BETAS, st.sampled_from([0, 1, np.nan]), st.booleans(), st.booleans())
def test_keras_metrics_equal_sklearn(
    task, average, seed, beta, zero_division, weighted, has_label_subset
):
    rng = np.random.default_rng(seed)
    options = {"beta": beta, "average": average, "zero_division": zero_division}
    if average == "binary":
        options["pos_label"] = seed % 2
    elif has_label_subset:
        options["labels"] = [1] if task == "binary" else [3, 0]
    metric = FBeta(multilabel=task == "multilabel", **options)
    stateless = batch_fbeta(multilabel=task == "multilabel", **options)
    if average is None:  # the result has a fixed length, so it lists absent classes too
        options.setdefault("labels", list(range(2 if task == "binary" else 4)))
    history = []
    for size in (1, 6):
        y, scores, y_true, y_pred = sample_batch(task, rng, size)
        weights = np.r_[0.3, rng.choice([0, 0.1, 2], size - 1)] if weighted else None
        history.append(
            (
                y_true,
                y_pred,
                np.repeat(weights, len(y_true) // size) if weighted else np.ones(len(y_true)),
            )
        )
        metric.update_state(y, scores, weights)
        for actual, batches in (
            (stateless(y, scores, weights), history[-1:]),
            (metric.result(), history),
        ):
            all_true, all_pred, all_weights = map(np.concatenate, zip(*batches, strict=True))
            np.testing.assert_allclose(
                actual,
                fbeta_score(all_true, all_pred, sample_weight=all_weights, **options),
                atol=1e-6,
            )


@given(st.integers(0, 999), BETAS, st.sampled_from(["macro", "weighted", "micro"]))
def test_numpy_score_equals_sklearn(seed, beta, average):
    y, y_pred = np.random.default_rng(seed).integers(0, 5, (2, 8))
    expected = fbeta_score(y, y_pred, beta=beta, average=average)
    assert FBetaSpec(beta, average).score_predictions(y, y_pred, 6) == pytest.approx(expected)
