"""The training step, written once in `keras.ops` for every back end."""

from typing import NamedTuple

import keras
from keras import ops

from fbeta_tuner.models.base import BuiltModel
from fbeta_tuner.tasks.base import Task, Tensor
from fbeta_tuner.training import backends
from fbeta_tuner.training.augmentation import (
    CPU_GROUP_SIZE,
    Augmentation,
    augment_images,
    mix_images,
)
from fbeta_tuner.training.config import RuntimeParams, TrainingConfig
from fbeta_tuner.training.updates import create_update_rule

WARMUP_FRACTION = 0.1


class StepBlock(NamedTuple):
    """What changes between the calls of one job.

    Attributes:
        rows: Each step's indices into the inputs, shape (max_steps, batch_size).
        labels: The labels of those rows.
        schedule: The index of the call's first step, the position in the learning-rate schedule
            at step 0, and its change in each step, shape (3,).
        augmentation: The fields of `Augmentation`, as one vector.
    """

    rows: Tensor
    labels: Tensor
    schedule: Tensor
    augmentation: Tensor


class TrainingStep:
    """Gathers a batch, augments it and updates the model.

    Args:
        built_model: The model. Its dropout layers are modified, so it must not be saved.
        task: Defines the loss.
        config: Only its optimizer, and whether `mix` is above 0, are read here.
        has_augmentation: Whether to include the augmentation operations.

    Attributes:
        seed_state: The random state of the augmentation and of the tensor-rate dropout.
        update_rule: Holds the optimizer.
        variables: Everything that a step reads or assigns.
    """

    def __init__(
        self, built_model: BuiltModel, task: Task, config: TrainingConfig, has_augmentation: bool
    ) -> None:
        self._built_model, self._has_augmentation = built_model, has_augmentation
        self._has_mixing = has_augmentation and config.mix > 0
        self._seed = keras.random.SeedGenerator(0)
        self.seed_state = self._seed.state
        self._dropout: Tensor = None
        for layer in built_model.dropout_layers:
            layer.call = self._apply_dropout
        model_variables = [*built_model.model.variables, self._seed.state]
        self.update_rule = create_update_rule(built_model, task, config, model_variables)
        self.variables = [*model_variables, *self.update_rule.variables]

    def __call__(
        self, index: Tensor, data: Tensor, block: StepBlock, params: RuntimeParams
    ) -> Tensor:
        """Take step `index` of `block` on rows of `data`, and return the loss."""
        inputs, labels = ops.take(data, block.rows[index], axis=0), block.labels[index]
        targets = [(labels, 1.0)]
        if self._has_augmentation:
            augmentation = Augmentation(*ops.unstack(block.augmentation))
            group_size = 1 if backends.is_gpu() else CPU_GROUP_SIZE
            inputs = augment_images(inputs, augmentation, self._seed, group_size)
        if self._has_mixing:
            inputs, weights = mix_images(inputs, augmentation.mix, self._seed)
            targets = [(labels, 1 - weights), (ops.roll(labels, 1, axis=0), weights)]
        inputs = ops.cast(inputs, "float32")
        if adapt_inputs := self._built_model.adapt_inputs:
            inputs = adapt_inputs(inputs)
        first_step, offset, slope = ops.unstack(block.schedule)
        position = offset + (first_step + ops.cast(index, "float32") + 0.5) * slope
        scale = ops.maximum(compute_learning_rate_scale(position), params.is_constant_schedule)
        self._dropout = params.dropout
        return self.update_rule.apply_batch(inputs, targets, scale, params)

    def _apply_dropout(self, inputs: Tensor, training: bool = False) -> Tensor:
        """Stand in for `Dropout.call`, which compares its rate with 0 in Python."""
        if not training:
            return inputs
        draws = keras.random.uniform(inputs.shape, dtype="float32", seed=self._seed)
        mask = ops.cast(draws >= self._dropout, "float32") * (1 / (1 - self._dropout))
        return inputs * ops.cast(mask, inputs.dtype)


def compute_learning_rate_scale(position: Tensor) -> Tensor:
    """Rise linearly from 0 to 1 during the warm-up, then fall to 0 at a `position` of 1."""
    return ops.minimum(position / WARMUP_FRACTION, (1 - position) / (1 - WARMUP_FRACTION))
