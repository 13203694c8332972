"""Tables on the compiled path: the built-in MLP, its input encoding, and custom models."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from fbeta_tuner import InputError
from fbeta_tuner.data.column_profile import profile_columns
from fbeta_tuner.models.table_encoding import TableEncoder, concatenate_blocks
from fbeta_tuner.training.inference import build_inference_model
from fbeta_tuner.utils.files import deserialize_arrays
from tests.training.helpers import (
    VALIDATION_ROW_COUNT,
    compute_accuracy,
    create_table_context,
    run_job,
)

ROW_COUNT = 3000
CARDINALITIES = (0, 0, 4, 101, 0, 0, 0)
NOISE_COLUMN = 4


def create_matrix():
    """Columns: skewed, incomplete, 3 and 100 categories, noise, constant, and always missing."""
    rng = np.random.default_rng(0)
    columns = [
        1e6 * rng.lognormal(0, 2, ROW_COUNT),
        np.where(rng.random(ROW_COUNT) < 0.15, np.nan, rng.normal(50, 0.01, ROW_COUNT)),
        rng.integers(1, 4, ROW_COUNT),
        rng.integers(1, 101, ROW_COUNT),
        rng.normal(size=ROW_COUNT),
        np.full(ROW_COUNT, 7),
        np.full(ROW_COUNT, np.nan),
    ]
    return np.stack(columns, axis=1).astype("float32")


MATRIX = create_matrix()
# Each kind of column decides some rows: a narrow interval, a missing value, or a category.
LABELS = (
    ((MATRIX[:, 0] > 3e5) & (MATRIX[:, 0] < 7e5))
    | (np.isnan(MATRIX[:, 1]) & (MATRIX[:, 2] == 2))
    | (MATRIX[:, 3] % 7 == 0)
).astype(int)


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    return create_table_context(MATRIX, CARDINALITIES, LABELS, directory=directory)


@pytest.fixture(scope="module")
def result(context):
    return run_job(context, 40_000)


def test_mlp_learns_from_every_kind_of_column(context, result):
    assert compute_accuracy(context, result) > 0.975


def test_mlp_closes_the_gate_of_a_noise_column(result):
    arrays = deserialize_arrays(result.weights).values()
    (gates,) = next(array for array in arrays if array.shape == (1, len(CARDINALITIES)))
    assert abs(gates[NOISE_COLUMN]) < 0.1 * np.abs(gates[:NOISE_COLUMN]).min()


def test_mlp_trials_share_one_compilation_and_repeat_from_their_seed(context, result):
    first, other, again = (
        run_job(context, 512, seed, epochs=1 + seed, sparsity=0.0) for seed in (0, 1, 0)
    )
    assert first.timings.compile_seconds == other.timings.compile_seconds == 0
    np.testing.assert_array_equal(first.probabilities, again.probabilities)
    assert np.abs(first.probabilities - other.probabilities).max() > 0.01


def test_mlp_loads_in_safe_mode_and_accepts_extreme_values(context, result, tmp_path):
    model = build_inference_model(context, result.params, result.weights)
    assert "fbeta_tuner" not in model.to_json()
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    extremes = np.repeat(np.float32([[np.nan], [np.inf], [-3e38], [0]]), MATRIX.shape[1], axis=1)
    outputs = ops.convert_to_numpy(model(np.vstack([MATRIX[:VALIDATION_ROW_COUNT], extremes])))
    np.testing.assert_allclose(outputs[:VALIDATION_ROW_COUNT], result.probabilities, atol=1e-5)
    np.testing.assert_allclose(outputs[VALIDATION_ROW_COUNT:].sum(axis=1), 1, atol=1e-5)


def encode_numeric_matrix(matrix):
    encoder = TableEncoder(profile_columns(matrix, np.arange(len(matrix)), [0] * matrix.shape[1]))
    blocks = encoder.encode_numbers(matrix) + encoder.encode_bins(matrix, 8)
    return ops.convert_to_numpy(concatenate_blocks(blocks))


def test_encoding_does_not_depend_on_the_unit_of_a_column():
    matrix = MATRIX[:, [0, NOISE_COLUMN]]
    np.testing.assert_allclose(
        encode_numeric_matrix(matrix * np.float32([1e-12, 1e20])),
        encode_numeric_matrix(matrix),
        atol=1e-4,
    )


def test_bins_resolve_the_rare_values_of_a_sparse_column():
    column = np.concatenate([np.zeros(990), np.arange(1, 11)]).astype("float32")
    assert encode_numeric_matrix(column[:, None]).shape[1] >= 8


def build_dense_model(*first_layers):
    return keras.Sequential([*first_layers, layers.Dense(32, "relu"), layers.Dense(1, "sigmoid")])


def test_custom_model_gets_scaled_and_one_hot_features_inside_the_saved_model():
    shapes = []

    def build(params, shape, class_count):
        shapes.append(shape)
        return build_dense_model(keras.Input(shape))

    context = create_table_context(MATRIX, CARDINALITIES, LABELS, build)
    result = run_job(context, 10_000)
    assert set(shapes) == {(5 + 2 + 3 + 100,)}
    assert compute_accuracy(context, result) > 1 - LABELS.mean() + 0.1
    model = build_inference_model(context, result.params, result.weights)
    outputs = ops.convert_to_numpy(model(MATRIX[:VALIDATION_ROW_COUNT]))
    np.testing.assert_allclose(outputs, result.probabilities, atol=1e-5)


@pytest.mark.parametrize("has_normalization", [False, True])
def test_model_with_one_input_for_each_column_is_scaled_once(has_normalization):
    def build(hp):
        normalization = layers.Normalization(mean=1.0, variance=4.0) if has_normalization else None
        return build_dense_model(keras.Input(MATRIX.shape[1:]), normalization or layers.Identity())

    context = create_table_context(MATRIX, CARDINALITIES, LABELS, build)
    inputs = ops.convert_to_numpy(
        context.model.build_model({}, context.profile).adapt_inputs(MATRIX)
    )
    assert inputs.shape == MATRIX.shape and np.isfinite(inputs).all()
    if has_normalization:
        np.testing.assert_array_equal(inputs[~np.isnan(MATRIX)], MATRIX[~np.isnan(MATRIX)])
    else:
        assert np.abs(inputs).max() <= 3 and inputs[:, 1].std() > 0.5


def test_other_input_width_is_refused_with_both_valid_widths():
    context = create_table_context(
        MATRIX, CARDINALITIES, LABELS, lambda hp: build_dense_model(keras.Input((9,)))
    )
    with pytest.raises(InputError, match="7 features, or 110 with one-hot"):
        run_job(context)
