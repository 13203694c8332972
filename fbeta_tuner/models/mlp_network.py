"""The layers of the built-in tabular network. All are stock layers, in float32."""

import functools
import math

import keras
import numpy as np
from keras import layers, ops

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import BuiltModel, WeightSampler, draw_glorot_uniform
from fbeta_tuner.models.table_encoding import FeatureBlock, TableEncoder, concatenate_blocks
from fbeta_tuner.spaces.parameters import Params
from fbeta_tuner.tasks import create_task
from fbeta_tuner.tasks.base import Tensor

# A column with more categories gets an embedding. The smaller limit applies once the one-hot
# features of a table would be wider than MAX_ONE_HOT_WIDTH.
ONE_HOT_LIMITS, MAX_ONE_HOT_WIDTH = (64, 8), 1024
EMBEDDING_WIDTH, EMBEDDING_STD = 8, 0.02  # near 0, so that an unseen category is neutral
# Larger bin features let sharp functions of a column fit faster, which only many rows support.
MIN_BIN_GAIN, MAX_BIN_GAIN, ROWS_PER_BIN_GAIN = 0.35, 2.0, 10_000
GATE_LEARNING_RATE_SCALE = 2.0  # so that a gate can close within a short training
MEMBER_BIAS_STD, OUTPUT_GAIN = 0.1, 0.3


def build_network(params: Params, profile: DatasetProfile) -> BuiltModel:
    """Return a model from the table's matrix to logits of shape (N, members, class_count).

    A learned gate scales each column's features, and an L1 penalty closes those of useless
    columns. The members share the dense layers, and differ in the scales and biases after the
    first one and in their output layers, as in TabM (Gorishniy et al., 2025).
    """
    member_count, units = params["members"], params["units"]
    matrix = keras.Input(profile.shape, dtype="float32")
    samplers: list[tuple[keras.Variable, WeightSampler]] = []
    one = ops.ones_like(matrix[:1, :1])

    def create_parameter(shape: tuple[int, ...], draw: WeightSampler) -> Tensor:
        """A dense layer on a constant 1 is the stock layer that outputs its own kernel."""
        layer = layers.Dense(math.prod(shape), None, False, "zeros", dtype="float32")
        values = ops.reshape(layer(one), shape)
        samplers.append((layer.kernel, draw))
        return values

    def apply_dense(x: Tensor, use_bias: bool) -> Tensor:
        layer = layers.Dense(units, None, use_bias, "zeros", dtype="float32")
        x = layer(x)
        samplers.append((layer.kernel, draw_glorot_uniform))
        decayed.append(layer.kernel)
        return x

    def activate(x: Tensor) -> Tensor:
        dropout_layers.append(layers.Dropout(min(params["dropout"], 0.99), dtype="float32"))
        return dropout_layers[-1](ops.relu(x))

    decayed: list[keras.Variable] = []
    dropout_layers: list[layers.Dropout] = []
    encoder = TableEncoder(profile.columns)
    one_hot_indices, embedded_indices = _split_categorical_columns(profile)
    blocks = encoder.encode_numbers(matrix) + encoder.encode_one_hot(matrix, one_hot_indices)
    bin_gain = min(max(profile.row_count / ROWS_PER_BIN_GAIN, MIN_BIN_GAIN), MAX_BIN_GAIN)
    blocks += encoder.encode_bins(matrix, params["bins"], bin_gain)
    if embedded_indices:
        row_count = sum(profile.columns[index].category_count for index in embedded_indices)
        embedding = layers.Embedding(row_count, EMBEDDING_WIDTH, "zeros", dtype="float32")
        values = embedding(encoder.encode_codes(matrix, embedded_indices))
        column_indices = np.repeat(embedded_indices, EMBEDDING_WIDTH)
        blocks.append(FeatureBlock(ops.reshape(values, (-1, len(column_indices))), column_indices))
        samplers.append((embedding.embeddings, functools.partial(_draw_normal, EMBEDDING_STD)))
        decayed.append(embedding.embeddings)

    gates = create_parameter(profile.shape, lambda rng, shape: np.ones(shape))
    gate_variable = samplers[-1][0]
    column_indices = np.concatenate([block.column_indices for block in blocks]).astype("int32")
    x = apply_dense(concatenate_blocks(blocks) * ops.take(gates, column_indices), use_bias=False)
    shape = (member_count, units)
    x = ops.expand_dims(x, 1) * create_parameter(shape, _draw_signs)
    x = x + create_parameter(shape, functools.partial(_draw_normal, MEMBER_BIAS_STD))
    x = activate(ops.reshape(x, (-1, units)))
    for _ in range(params["depth"] - 1):
        x = activate(apply_dense(x, use_bias=True))

    output_shape = (member_count, profile.class_count)
    head = layers.EinsumDense(
        "bmu,muc->bmc", output_shape, kernel_initializer="zeros", dtype="float32"
    )
    logits = head(ops.reshape(x, (-1, *shape)))
    samplers.append((head.kernel, _draw_output_kernel))
    decayed.append(head.kernel)
    prior_logits = _compute_prior_logits(profile)
    logits += create_parameter(output_shape, lambda rng, shape: np.resize(prior_logits, shape))
    model = keras.Model(matrix, logits)
    decayed_ids = set(map(id, decayed))
    return BuiltModel(
        model,
        params,
        learning_rate_scales=[(gate_variable, GATE_LEARNING_RATE_SCALE)],
        dropout_layers=dropout_layers,
        weight_samplers=samplers,
        undecayed_variables=[v for v in model.trainable_variables if id(v) not in decayed_ids],
        sparse_variables=[gate_variable],
        prefers_xla=True,
    )


def _split_categorical_columns(profile: DatasetProfile) -> tuple[list[int], list[int]]:
    """Return the indices of the columns to encode one-hot, and of those to embed."""
    counts = np.array([column.category_count for column in profile.columns])
    is_narrow = counts[counts <= ONE_HOT_LIMITS[0]].sum() <= MAX_ONE_HOT_WIDTH
    is_embedded = counts > ONE_HOT_LIMITS[0 if is_narrow else 1]
    return np.flatnonzero((counts > 0) & ~is_embedded).tolist(), np.flatnonzero(
        is_embedded
    ).tolist()


def _compute_prior_logits(profile: DatasetProfile) -> np.ndarray:
    """Starting at the class frequencies saves a short training the steps to learn them."""
    fractions = (np.array(profile.class_counts) + 1) / (profile.row_count + 2)
    task = create_task(profile.class_count, profile.is_multilabel)
    return ops.convert_to_numpy(task.compute_logits(fractions[None].astype("float32"), False))


def _draw_normal(std: float, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.normal(0, std, shape)


def _draw_signs(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.choice((-1, 1), shape)


def _draw_output_kernel(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return OUTPUT_GAIN * np.stack([draw_glorot_uniform(rng, shape[1:]) for _ in range(shape[0])])
