"""Jobs of the built-in CNN, in this process. Most of them share one compiled function."""

import time
from dataclasses import replace

import numpy as np
import pytest

from fbeta_tuner.models.base import TrialError
from fbeta_tuner.records import TrainingLimits
from fbeta_tuner.training import backends, batches, model_cache
from fbeta_tuner.training.compiled_model import CompiledModel
from fbeta_tuner.training.inference import build_inference_model, predict
from fbeta_tuner.training.messages import TrainingRequest
from fbeta_tuner.training.trainer import train
from fbeta_tuner.utils.files import deserialize_arrays, serialize_arrays
from tests.helpers import wait_until
from tests.training.helpers import compute_accuracy, create_context, get_default_params, run_job

AUGMENTED = {"dropout": 0.3, "rotation": 10, "zoom": 0.1, "contrast": 0.2, "flip": "horizontal"}


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return create_context(directory=tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def first_result(context):
    """The first job of a new cache."""
    return run_job(context, 1920, **AUGMENTED)


def test_job_order_does_not_change_a_result(context, first_result):
    other = run_job(context, 640, seed=1, learning_rate=0.02, balance="weights", dropout=0.0)
    again = run_job(context, 1920, **AUGMENTED)
    np.testing.assert_array_equal(again.probabilities, first_result.probabilities)
    assert first_result.timings.compile_seconds > 0
    assert other.timings.compile_seconds == again.timings.compile_seconds == 0
    assert other.params["learning_rate"] == 0.02
    assert other.compiled_keys == {context.model.get_compile_key(other.params)}


def test_cnn_learns(context):
    assert compute_accuracy(context, run_job(context, 12_000)) > 0.96


def test_seed_sets_the_initial_weights(context):
    first, second = (
        deserialize_arrays(run_job(context, 64, seed, learning_rate=0.0).weights)["3"]
        for seed in (0, 1)
    )
    limit = np.sqrt(6 / (9 * 18 + 9 * 32))  # Glorot uniform, in the first layer after the stem
    assert 0.9 * limit < np.abs(first).max() <= limit
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.3


@pytest.mark.parametrize(
    "override",
    [
        {"learning_rate": 0.02},
        {"weight_decay": 1.0},
        {"schedule": "constant"},
        {"smoothing": 0.2},
        {"balance": "resample", "balance_power": 2},
        {"dropout": 0.0},
        {"shift": 0.5},
        {"rotation": 90},
        {"zoom": 0.5},
        {"contrast": 0.5},
        {"erase": 1.0},
        {"flip": "both"},
    ],
)
def test_tensor_parameter_takes_effect_without_compilation(context, first_result, override):
    result = run_job(context, 1920, **AUGMENTED | override)
    assert result.timings.compile_seconds == 0
    assert np.abs(result.probabilities - first_result.probabilities).max() > 1e-3


def test_validation_equals_the_saved_model(context, first_result):
    model = build_inference_model(context, first_result.params, first_result.weights)
    probabilities, _ = predict(model, context.inputs[context.folds == 0])
    np.testing.assert_allclose(probabilities, first_result.probabilities, atol=1e-5)
    assert "fbeta_tuner" not in model.to_json()


def test_optimizer_checkpoint_of_another_layout_is_ignored(context, first_result):
    request = TrainingRequest(first_result.params, 0, TrainingLimits(64), 0, (0.5, 0.6))
    request = replace(request, weights=first_result.weights)
    released = serialize_arrays({"0": np.int64(50), "1": np.float32(0.01), "2": np.ones(3)})
    expected, actual = train(context, request), train(context, replace(request, optimizer=released))
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)


def test_refit_continues_a_job_and_trains_on_the_validation_rows(context, first_result):
    # Only the validation rows have the digit 0, so a model that predicts it has trained on them.
    labels = np.where((context.folds < 0) & (context.labels == 0), 1, context.labels)
    context, params = replace(context, labels=labels), get_default_params(context)
    first = train(context, TrainingRequest(params, 0, TrainingLimits(640), span=(0, 0.3)))
    request = TrainingRequest(
        params, 0, TrainingLimits(4000), 0, (0.3, 1), first.weights, first.optimizer
    )
    held_out, refitted = train(context, request), train(context, replace(request, is_refit=True))
    is_zero = labels[context.folds == 0] == 0
    assert held_out.probabilities[is_zero, 0].mean() < 0.05
    assert refitted.probabilities[is_zero, 0].mean() > 0.1
    assert refitted.has_loaded_weights and refitted.timings.compile_seconds == 0


def test_weights_of_another_architecture_are_ignored(context, first_result):
    request = TrainingRequest(first_result.params, 0, TrainingLimits(1920))
    result = train(context, replace(request, weights=serialize_arrays({"0": np.ones(3)})))
    assert not result.has_loaded_weights
    np.testing.assert_array_equal(result.probabilities, first_result.probabilities)


def test_job_stops_at_its_time_limit(context, first_result):
    limits = TrainingLimits(10**9, target_seconds=60, max_seconds=0.6)
    start_time = time.monotonic()
    result = train(context, TrainingRequest(first_result.params, 0, limits))
    assert 0.4 < time.monotonic() - start_time < 1.1
    assert result.timings.example_count > 10 * 64


def test_streamed_float_inputs_equal_resident_integer_inputs(first_result, monkeypatch):
    monkeypatch.setattr(batches, "MAX_CPU_RESIDENT_BYTES", 0)
    monkeypatch.setattr(batches, "CPU_BLOCK_BYTES", 3 * 64 * 64 * 2)
    context = create_context(dtype="float16")
    inputs = batches.DeviceInputs(context.inputs)
    assert not inputs.is_resident and inputs.get_max_steps(64) == 3
    result = run_job(context, 1920, **AUGMENTED)
    np.testing.assert_array_equal(result.probabilities, first_result.probabilities)


def test_bfloat16_trains_and_validates_in_float32(monkeypatch):
    monkeypatch.setattr(backends, "has_bfloat16", lambda: True)
    context = create_context()
    result = run_job(context, 1280, filters=4, residual_blocks=1, mix=0.5, dense_units=0)
    assert compute_accuracy(context, result) > 0.5
    model = build_inference_model(context, result.params, result.weights)
    probabilities, _ = predict(model, context.inputs[context.folds == 0])
    np.testing.assert_allclose(probabilities, result.probabilities, atol=1e-5)


def test_out_of_memory_halves_the_batch_size(monkeypatch):
    def compile_within_memory(context, built_model, inputs):
        if built_model.params["batch_size"] > max_batch_size:
            raise MemoryError
        return CompiledModel(context, built_model, inputs)

    monkeypatch.setattr(model_cache, "CompiledModel", compile_within_memory)
    context, max_batch_size = create_context(), 20
    params = get_default_params(context) | context.model.get_minimal_params()
    result = run_job(context, 160, **params)
    assert result.params == params | {"batch_size": 16}
    assert result.compiled_keys == {context.model.get_compile_key(result.params)}
    max_batch_size = 0
    with pytest.raises(TrialError, match="out of memory at a batch size of 1"):
        run_job(context, 160, **params | {"batch_size": 2})


def test_failed_background_compilation_is_reported_and_recurs_in_its_job():
    context = replace(create_context(), max_parameters=10)
    params, cache = get_default_params(context), model_cache.get_model_cache(context)
    cache.precompile_models([params])
    assert wait_until(cache.get_compile_keys) == {context.model.get_compile_key(params)}
    with pytest.raises(TrialError, match="max_parameters"):
        run_job(context)


def test_cache_evicts_the_least_recently_used_model(monkeypatch):
    monkeypatch.setattr(model_cache, "MAX_CACHED_MODELS", 2)
    context = create_context()
    small = context.model.get_minimal_params() | {"normalization": "none", "optimizer": "sgd"}
    results = [run_job(context, 64, **small | {"filters": filters}) for filters in (1, 2, 1, 3)]
    assert results[-1].compiled_keys == {
        context.model.get_compile_key(result.params) for result in results[2:]
    }
