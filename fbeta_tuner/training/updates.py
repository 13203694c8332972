"""The loss and the optimizer of a step: the built-in ones, or those of a compiled model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import keras
import numpy as np
from keras import ops

from fbeta_tuner.models.base import BuiltModel
from fbeta_tuner.tasks.base import Task, Tensor
from fbeta_tuner.training import backends
from fbeta_tuner.training.backends.base import Variables
from fbeta_tuner.training.config import RuntimeParams, TrainingConfig
from fbeta_tuner.training.optimizers import SLOT_COUNTS, Optimizer
from fbeta_tuner.utils.errors import InputError, format_suggestion

type WeightedLabels = Sequence[tuple[Tensor, Tensor]]  # several pairs if the images are mixed


class UpdateRule(Protocol):
    """Trains a model on one batch.

    Attributes:
        variables: The optimizer's state.
        is_compilable: Whether `apply_batch` may be traced.
    """

    variables: Variables
    is_compilable: bool

    def apply_batch(
        self, inputs: Tensor, targets: WeightedLabels, rate_scale: Tensor, params: RuntimeParams
    ) -> Tensor:
        """Update the weights at `rate_scale` times the peak learning rate. Return the loss."""

    def finalize_weights(self) -> None:
        """Give the model its final weights, such as their moving average."""


def create_update_rule(
    built_model: BuiltModel, task: Task, config: TrainingConfig, model_variables: Variables
) -> UpdateRule:
    """Return the rule for `built_model`, whose forward pass may assign `model_variables`.

    Raises:
        InputError: If `config` or the model cannot be used for training.
    """
    model = built_model.model
    if not model.trainable_variables:
        raise InputError("model: it has no trainable weights. Set trainable=True on a layer.")
    if model.compiled:
        return _CompiledUpdateRule(built_model, task, model_variables)
    if _overrides_train_step(model):
        raise InputError(
            f"model: {type(model).__name__} overrides train_step, which needs an optimizer. "
            "Call model.compile(optimizer, loss) before returning the model."
        )
    if config.optimizer not in SLOT_COUNTS:
        suggestion = format_suggestion(str(config.optimizer), SLOT_COUNTS)
        raise InputError(f"space.optimizer: {config.optimizer!r} is unknown. {suggestion}")
    return _BuiltInUpdateRule(built_model, task, config.optimizer, model_variables)


class _BuiltInUpdateRule:
    """The task's loss and a built-in optimizer."""

    is_compilable = True

    def __init__(
        self, built_model: BuiltModel, task: Task, optimizer: str, model_variables: Variables
    ) -> None:
        self._built_model, self._task, self._model_variables = built_model, task, model_variables
        self._trainable = built_model.model.trainable_variables
        self._optimizer = Optimizer(
            optimizer,
            self._trainable,
            built_model.learning_rate_scales,
            keras.config.dtype_policy().compute_dtype,
            built_model.undecayed_variables,
        )
        self.variables: Variables = self._optimizer.variables

    def apply_batch(
        self, inputs: Tensor, targets: WeightedLabels, rate_scale: Tensor, params: RuntimeParams
    ) -> Tensor:
        model = self._built_model.model

        def compute_loss() -> Tensor:
            outputs = ops.cast(model(inputs, training=True), "float32")
            losses = [self._compute_loss(outputs, *target, params) for target in targets]
            penalties = [ops.sum(ops.cast(penalty, "float32")) for penalty in model.losses]
            penalties += [
                params.sparsity * ops.sum(ops.abs(variable))
                for variable in self._built_model.sparse_variables
            ]
            return sum([*losses[1:], *penalties], losses[0])

        loss, gradients = backends.get_backend().compute_gradients(
            compute_loss, self._trainable, self._model_variables
        )
        rate = params.learning_rate * rate_scale
        self._optimizer.apply_gradients(gradients, rate, params.weight_decay, params.momentum)
        return loss

    def finalize_weights(self) -> None:
        pass

    def _compute_loss(
        self, outputs: Tensor, labels: Tensor, weights: Tensor, params: RuntimeParams
    ) -> Tensor:
        if len(outputs.shape) == 3:  # each member gets its own loss
            batch_size, member_count, width = outputs.shape
            rows = np.repeat(np.arange(batch_size, dtype="int32"), member_count)
            outputs, labels = ops.reshape(outputs, (-1, width)), ops.take(labels, rows, axis=0)
        logits = self._task.compute_logits(outputs, self._built_model.outputs == "logits")
        return ops.mean(self._task.compute_loss(labels, logits, params.loss) * weights)


class _CompiledUpdateRule:
    """The model's own loss and optimizer, whose constant rate becomes the schedule's peak."""

    def __init__(self, built_model: BuiltModel, task: Task, model_variables: Variables) -> None:
        self._model = model = built_model.model
        self._task, self._model_variables = task, model_variables
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        self.variables: Variables = model.optimizer.variables
        self.is_compilable = not (model.run_eagerly or _overrides_train_step(model))
        self._has_schedule = not isinstance(model.optimizer.learning_rate, keras.Variable)
        self._encode_targets = _select_target_encoding(built_model, task)

    def apply_batch(
        self, inputs: Tensor, targets: WeightedLabels, rate_scale: Tensor, params: RuntimeParams
    ) -> Tensor:
        model, optimizer = self._model, self._model.optimizer
        if not self._has_schedule:
            optimizer.learning_rate.assign(params.learning_rate * rate_scale)
        ((labels, _),) = targets  # only built-in models mix images
        y = self._encode_targets(labels)
        weights = self._task.compute_row_weights(labels, params.loss)
        if _overrides_train_step(model):
            return self._call_train_step(inputs, y, weights)

        def compute_loss() -> Tensor:
            outputs = model(inputs, training=True)
            return optimizer.scale_loss(model.compute_loss(inputs, y, outputs, weights))

        loss, gradients = backends.get_backend().compute_gradients(
            compute_loss, model.trainable_variables, self._model_variables
        )
        optimizer.apply(gradients, model.trainable_variables)
        return ops.cast(loss, "float32")

    def finalize_weights(self) -> None:
        self._model.optimizer.finalize_variable_values(self._model.trainable_weights)

    def _call_train_step(self, inputs: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """Let Keras run an overridden `train_step`, which may not accept sample weights."""
        sample_weight = None if bool(ops.all(weights == 1)) else weights
        self._model.reset_metrics()
        logs = self._model.train_on_batch(inputs, y, sample_weight, return_dict=True)
        return ops.convert_to_tensor(logs.get("loss", 0.0), "float32")


def _overrides_train_step(model: keras.Model) -> bool:
    return type(model).train_step is not keras.Model.train_step


def _select_target_encoding(built_model: BuiltModel, task: Task) -> Callable[[Tensor], Tensor]:
    """Return the conversion of labels for the model's loss: to indicators if it accepts them."""
    width = built_model.columns
    assert width
    if width == 1:  # the indicator of the second of two classes
        return lambda labels: task.encode_targets(labels)[:, -1:]
    loss = keras.tree.flatten(built_model.model.loss)[0]
    if loss is None:
        return task.encode_targets
    # One row more than the number of classes, so that no wrong shape is broadcast.
    outputs = ops.full((width + 1, width), 1 / width, "float32")
    try:
        keras.losses.get(loss)(ops.eye(width + 1, width, dtype="float32"), outputs)
    except Exception:  # if the labels themselves fail too, the first step reports the error
        return lambda labels: labels
    return task.encode_targets
