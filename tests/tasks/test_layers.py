"""Each task's tensor methods against NumPy and against Keras's own losses."""

import keras
import numpy as np
import pytest
from keras import ops
from scipy.special import expit, softmax

from fbeta_tuner import FBeta
from fbeta_tuner.metrics.formula import FBetaSpec
from fbeta_tuner.tasks import create_task
from fbeta_tuner.tasks.base import Predictions
from fbeta_tuner.tasks.evaluator import Evaluator

TASKS = [create_task(2), create_task(4), create_task(1, True), create_task(3, True)]


def sample_logits(task, row_count=200):
    """Return imbalanced labels, their logits, and their probabilities."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(row_count, task.class_count)) - 1 - np.arange(task.class_count)
    logits = logits.astype("float32")
    if task.is_multilabel:
        return (rng.random(logits.shape) < expit(logits)).astype("uint8"), logits, expit(logits)
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1), logits, softmax(logits, axis=1)


def compute_loss(task, labels, logits, params):
    tensors = keras.tree.map_structure(ops.convert_to_tensor, (labels, logits, params))
    return ops.convert_to_numpy(task.compute_loss(*tensors))


@pytest.mark.parametrize("task", TASKS, ids=repr)
def test_saved_layers_equal_numpy_rule_and_calibrator(task, tmp_path):
    labels, logits, probabilities = sample_logits(task)
    offsets = np.linspace(1.5, -2, task.class_count).tolist()
    calibrator = Evaluator(task, FBetaSpec()).fit_calibrator(
        Predictions(labels, probabilities), offsets
    )
    logits[:2, 0] = [200, -200]  # probabilities of exactly 1 and 0
    inputs = keras.Input((task.class_count,))
    probabilities = task.compute_probabilities(inputs)
    scores = task.build_rule_layers(probabilities, offsets)
    model = keras.Model(inputs, [probabilities, scores, calibrator.build_layers(scores)])
    model.save(tmp_path / "model.keras")
    outputs = keras.saving.load_model(tmp_path / "model.keras")(logits)
    probabilities, scores, calibrated = map(ops.convert_to_numpy, outputs)
    np.testing.assert_allclose(scores, task.apply_rule(probabilities, offsets), atol=1e-5)
    np.testing.assert_allclose(calibrated, calibrator.apply(scores), atol=1e-5)


@pytest.mark.parametrize("task", TASKS[1::2], ids=repr)
def test_plain_loss_equals_keras_crossentropy(task):
    labels, logits, probabilities = sample_logits(task)
    targets = task.encode_indicators(labels).astype("float32")
    if task.is_multilabel:
        expected = task.class_count * keras.losses.binary_crossentropy(targets, logits, True)
    else:
        expected = keras.losses.categorical_crossentropy(targets, logits, True)
    params = task.create_loss_params(labels, 0.0, "none", 0.5)
    for values in (logits, task.compute_logits(ops.convert_to_tensor(probabilities), False)):
        actual = compute_loss(task, labels, values, params)
        np.testing.assert_allclose(actual, ops.convert_to_numpy(expected), atol=1e-4)


@pytest.mark.parametrize("task", TASKS[1::2], ids=repr)
def test_loss_of_mixed_labels_is_mixed_loss(task):
    labels, logits, _ = sample_logits(task)
    params = task.create_loss_params(labels, 0.1, "weights", 0.5)
    targets = task.encode_indicators(labels).astype("float32")
    first, second = (compute_loss(task, y, logits, params) for y in (labels, labels[::-1].copy()))
    actual = compute_loss(task, 0.25 * targets + 0.75 * targets[::-1], logits, params)
    np.testing.assert_allclose(actual, 0.25 * first + 0.75 * second, rtol=1e-4)


@pytest.mark.parametrize("balance", ["weights", "logit"])
@pytest.mark.parametrize("task", TASKS[1::2], ids=repr)
def test_full_balancing_makes_zero_logits_the_best_constant(task, balance):
    labels, logits, _ = sample_logits(task, 1000)
    params = task.create_loss_params(labels, 0.0, balance, 1.0)
    shifts = np.outer([-0.2, 0, 0.2], np.eye(task.class_count)[-1]).astype("float32")
    losses = [compute_loss(task, labels, 0 * logits + shift, params).mean() for shift in shifts]
    assert np.argmin(losses) == 1


@pytest.mark.parametrize("task", TASKS[1::2], ids=repr)
def test_row_weights_and_sampling_rates_favor_the_rarest_class(task):
    labels = sample_logits(task)[0]
    is_rarest = task.encode_indicators(labels)[:, -1]
    params = task.create_loss_params(labels, 0.0, "weights", 0.5)
    weights = ops.convert_to_numpy(task.compute_row_weights(ops.convert_to_tensor(labels), params))
    for values in (weights, task.compute_sampling_rates(labels, 0.5)):
        assert values.mean() == pytest.approx(1, abs=1e-5)
        assert values[is_rarest].min() > 1.2 * values[~is_rarest].mean()


def test_multilabel_score_of_one_half_is_positive_for_metric_and_task():
    task, labels, scores = TASKS[3], np.array([[1, 0, 1]]), np.float32([[0.5, 0.49999, 1]])
    metric = FBeta(**task.get_metric_arguments(FBetaSpec(average="samples")))
    assert float(metric(labels, scores)) == 1
    np.testing.assert_array_equal(task.predict_labels(scores), labels)
