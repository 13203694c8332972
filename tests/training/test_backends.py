"""The drivers. JAX and PyTorch run in a subprocess, since Keras selects its back end once."""

import importlib.util
import json
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, ops

from fbeta_tuner.training import backends
from tests.helpers import ROOT


def run_device_path(backend, **environment):
    python_path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    process = subprocess.run(
        [sys.executable, "-m", "tests.training.device_path"],
        env=os.environ | environment | {"KERAS_BACKEND": backend, "PYTHONPATH": python_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    measurements = json.loads(process.stdout.splitlines()[-1])
    assert measurements["accuracy"] > 0.9 and measurements["custom_accuracy"] > 0.85
    assert measurements["order_difference"] == 0
    assert measurements["saved_difference"] < 1e-5
    return measurements


@pytest.mark.slow
def test_jax_compiles_once_for_ten_trials_and_transfers_once_for_many_steps():
    measurements = run_device_path("jax", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert measurements["device_count"] == 2
    first, *others = measurements["jobs"]
    assert first["step_compilations"] == 2  # its own architecture, and the precompiled one
    # In: the state, the hyperparameters, the rows of all steps and two validation batches.
    # Out: the losses, the weights and the probabilities. Nothing is compiled.
    assert others == [{"copy_to_device": 5, "copy_to_host": 3}] * 9


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.slow
def test_torch_trains_reproducibly():
    run_device_path("torch", CUDA_VISIBLE_DEVICES="-1")


@pytest.mark.parametrize("training", [True, False])
def test_optimized_layers_equal_stock_layers(training):
    rng = np.random.default_rng(0)
    inputs, weights = rng.normal(2, 3, (4, 5, 6, 3)), rng.uniform(0.5, 2, (4, 3))
    kernel = rng.normal(0, 0.1, (3, 3, 3, 2))
    inputs, backend = ops.convert_to_tensor(inputs, "float32"), backends.get_backend()

    def run_model(is_optimized):
        stack = [layers.BatchNormalization(momentum=0.6), layers.MaxPooling2D()]
        stack.insert(1, layers.BatchNormalization(center=False, scale=False))
        stack.append(layers.Conv2D(2, 3, (1, 2), "same"))  # the kernel is larger than its input
        model = keras.Sequential([keras.Input((5, 6, 3)), *stack])
        model.set_weights([*weights, *weights[2:], kernel, np.ones(2)])
        if is_optimized:
            backend.optimize_layers(model)
            assert any("call" in vars(layer) for layer in stack)
        loss, gradients = backend.compute_gradients(
            lambda: ops.sum(ops.sin(model(inputs, training=training))),
            model.trainable_variables,
            model.variables,
        )
        return [*backend.copy_to_host([loss, *gradients]), *model.get_weights()]

    for actual, expected in zip(run_model(True), run_model(False), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_forward_function_accepts_any_batch_size():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(2)])
    forward, (kernel, _) = backends.compile_forward(model), model.get_weights()
    for row_count in (4, 1, 9):
        inputs = np.random.default_rng(row_count).integers(0, 255, (row_count, 3), "uint8")
        np.testing.assert_allclose(forward(inputs), inputs @ kernel, atol=1e-3)


def test_throughput_is_measured():
    assert 1e8 < backends.describe_device().flops < 1e16
