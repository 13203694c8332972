"""The built-in optimizers against Keras's, and Muon against a singular value decomposition."""

import keras
import numpy as np
import pytest
from keras import ops

from fbeta_tuner.training.optimizers import Optimizer

SHAPES = [(3, 3, 4, 16), (16,), (20, 900), (16, 2), (2,)]
LEARNING_RATE, WEIGHT_DECAY = 0.05, 0.3


def draw_arrays(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype("float32") for shape in SHAPES]


def run_builtin(name, step_count=3, first_scale=1.0):
    variables = [keras.Variable(array) for array in draw_arrays(0)]
    optimizer = Optimizer(name, variables, [(variables[0], first_scale)])
    for step in range(1, step_count + 1):
        gradients = [ops.convert_to_tensor(array) for array in draw_arrays(step)]
        optimizer.apply_gradients(gradients, LEARNING_RATE, WEIGHT_DECAY, 0.7)
    return [variable.numpy() for variable in variables]


@pytest.mark.parametrize(
    ("name", "reference", "options"),
    [
        ("adamw", keras.optimizers.AdamW, {"beta_2": 0.99}),
        ("adam", keras.optimizers.Adam, {}),
        ("sgd", keras.optimizers.SGD, {"momentum": 0.7}),
        ("rmsprop", keras.optimizers.RMSprop, {}),
    ],
)
def test_optimizer_equals_keras(name, reference, options):
    variables = [keras.Variable(array) for array in draw_arrays(0)]
    optimizer = reference(LEARNING_RATE, weight_decay=WEIGHT_DECAY, **options)
    for step in (1, 2, 3):
        optimizer.apply([ops.convert_to_tensor(array) for array in draw_arrays(step)], variables)
    for actual, expected in zip(run_builtin(name), variables, strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), atol=1e-5)


def test_muon_applies_its_polynomial_to_the_singular_values():
    actual, adamw = run_builtin("muon"), run_builtin("adamw")
    for index in (0, 2):  # a tall and a wide matrix
        weights, velocity = draw_arrays(0)[index].astype(float), 0
        for step in (1, 2, 3):
            gradient = draw_arrays(step)[index]
            velocity = 0.9 * velocity + gradient
            matrix = (gradient + 0.9 * velocity).reshape(-1, weights.shape[-1])
            left, values, right = np.linalg.svd(matrix, full_matrices=False)
            values /= np.linalg.norm(values)
            for _ in range(3):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            assert values.min() > 0.6 and values.max() < 1.25
            update = (
                ((left * values) @ right).reshape(weights.shape) * 0.2 * max(matrix.shape) ** 0.5
            )
            weights -= LEARNING_RATE * (WEIGHT_DECAY * weights + update)
        np.testing.assert_allclose(actual[index], weights, atol=1e-5)
    for index in (1, 3, 4):  # the vectors and the output layer
        np.testing.assert_allclose(actual[index], adamw[index], atol=1e-6)


def test_learning_rate_scale_slows_only_its_variable():
    initial, full, scaled = draw_arrays(0), run_builtin("adamw", 1), run_builtin("adamw", 1, 0.1)
    np.testing.assert_allclose(scaled[0] - initial[0], 0.1 * (full[0] - initial[0]), atol=1e-6)
    for actual, expected in zip(scaled[1:], full[1:], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
