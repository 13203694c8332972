"""Contexts and jobs for tests that train in this process."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fbeta_tuner.data.column_profile import profile_columns
from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import ModelFactory
from fbeta_tuner.models.cnn import CnnFactory
from fbeta_tuner.models.custom import CustomModelFactory
from fbeta_tuner.models.mlp import MlpFactory
from fbeta_tuner.records import DeviceInfo, TrainingLimits
from fbeta_tuner.spaces.parameters import Space
from fbeta_tuner.training.messages import MappedArrayView, TrainingContext, TrainingRequest
from fbeta_tuner.training.trainer import train
from tests.helpers import load_shuffled_digits

VALIDATION_ROW_COUNT = 400


def create_context(model=None, labels=None, directory=".", dtype="uint8"):
    """Return a context on 8x8 digits for a factory, a custom build function, or the CNN."""
    images, digits = load_shuffled_digits()
    labels = digits if labels is None else labels
    path = Path(directory, f"images-{dtype}.npy").absolute()
    np.save(path, images[..., None].astype(dtype))
    if not isinstance(model, ModelFactory):
        model = CustomModelFactory(model) if model else CnnFactory()
    return _create_context(model, DatasetProfile((8, 8, 1), (), 70, 90, False), path, labels)


def create_table_context(matrix, cardinalities, labels, model=None, directory="."):
    """Return a context on a table for a custom build function, or the MLP."""
    path = Path(directory, "table.npy").absolute()
    np.save(path, matrix)
    columns = profile_columns(matrix, np.arange(VALIDATION_ROW_COUNT, len(labels)), cardinalities)
    model = CustomModelFactory(model) if model else MlpFactory()
    return _create_context(
        model, DatasetProfile(matrix.shape[1:], (), columns=columns), path, labels
    )


def _create_context(model, profile, path, labels):
    rows, is_multilabel = np.arange(len(labels)), labels.ndim == 2
    counts = tuple((labels.sum(axis=0) if is_multilabel else np.bincount(labels)).tolist())
    return TrainingContext(
        model,
        replace(profile, class_counts=counts, row_count=len(rows), is_multilabel=is_multilabel),
        MappedArrayView(path, rows),
        labels,
        np.where(rows < VALIDATION_ROW_COUNT, 0, -1),
    )


def get_default_params(context, device=None):
    space = context.model.get_search_space(context.profile, None, device or DeviceInfo())
    return Space(space).fill_defaults({})


def run_job(context, example_count=8000, seed=0, **params):
    """Train the default candidate, with `params` overridden."""
    params = {"learning_rate": 0.03} | get_default_params(context) | params
    return train(context, TrainingRequest(params, seed, TrainingLimits(example_count)))


def compute_accuracy(context, result):
    np.testing.assert_allclose(result.probabilities.sum(axis=1), 1, atol=1e-5)
    return np.mean(result.probabilities.argmax(axis=1) == context.labels[:VALIDATION_ROW_COUNT])
