"""A model with its compiled training and validation functions, which many jobs can reuse."""

import functools
import math
import time
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from fbeta_tuner.models.base import BuiltModel, draw_glorot_uniform
from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.training import backends, inference
from fbeta_tuner.training.augmentation import Augmentation
from fbeta_tuner.training.backends.base import Variables
from fbeta_tuner.training.batches import DeviceInputs
from fbeta_tuner.training.config import RuntimeParams, TrainingConfig
from fbeta_tuner.training.constraints import enforce_limits
from fbeta_tuner.training.latency import measure_latency_ms
from fbeta_tuner.training.messages import TrainingContext
from fbeta_tuner.training.operations import count_training_operations
from fbeta_tuner.training.step import StepBlock, TrainingStep
from fbeta_tuner.utils.files import deserialize_arrays, serialize_arrays
from fbeta_tuner.utils.keras_internals import flatten_layers

MAX_SEED = 2**30


class CompiledModel:
    """Compiles the functions of a built model. Call `warm_up` before the first job.

    Args:
        context: The search.
        built_model: The model, built under the current dtype policy.
        inputs: What the model trains on.
        is_eager: Whether to run the training step without compiling it.

    Raises:
        ConstraintViolationError: If the model exceeds a limit. That is known before the training
            step is compiled.

    Attributes:
        is_shared: Whether the model serves all the trials with its compile key.
        batch_size: The number of examples in a step.
        max_steps: The largest number of steps in a call.
        step_seconds: The latest measured time of a step, or None.
        prediction_seconds: The latest measured time to predict one input once.
        operation_count: The estimated operations of training on one example.
    """

    def __init__(
        self,
        context: TrainingContext,
        built_model: BuiltModel,
        inputs: DeviceInputs,
        is_eager: bool = False,
    ) -> None:
        self.built_model, self.inputs, model = built_model, inputs, built_model.model
        self.parameter_count = int(model.count_params())
        self._backend = backend = backends.get_backend()
        self.is_shared = context.model.get_compile_key(built_model.params) is not None
        config = TrainingConfig.from_params(built_model, context.profile)
        self.operation_count = count_training_operations(model)
        enforce_limits(context, built_model)
        probability_model = self._build_probability_model(context)
        self._view_latency_ms = None
        # It needs a compilation of its own, for the CPU.
        if context.max_latency_ms or (context.reports_latency and not backends.is_gpu()):
            self._view_latency_ms = measure_latency_ms(probability_model, is_eager)
        enforce_limits(context, built_model, self.get_latency_ms(config))
        min_row_count = len(context.folds) - np.bincount(context.folds + 1)[1:].max(initial=0)
        self.batch_size = min(config.batch_size, int(min_row_count))
        self.max_steps = inputs.get_max_steps(self.batch_size)
        self.step_seconds: float | None = None
        has_augmentation = len(inputs.row_shape) == 3 and (
            self.is_shared or any(config.augmentation)
        )
        self._step = backend.build_model(
            lambda: TrainingStep(built_model, context.task, config, has_augmentation)
        )
        arrays = backend.read_variables(self._step.variables)
        self._initial_values = dict(zip(map(id, self._step.variables), arrays, strict=True))
        backend.write_variables(self._step.variables, arrays)  # moves them to the device
        backend.optimize_layers(model)

        rows = np.zeros(self.batch_size, int)
        params = backend.copy_to_device(config.create_runtime_params(context.task, context.labels))
        self._example_call = (rows, context.labels[rows], (0, 0, 0), Augmentation(), params)
        data, block = self._create_block(*self._example_call[:-1])
        self._run_steps: Callable[..., Tensor] = functools.partial(backend.run_steps, self._step)
        if self._step.update_rule.is_compilable and not is_eager:
            use_xla = built_model.prefers_xla and context.is_long_search
            self._run_steps = backend.compile_steps(
                self._step, self._step.variables, (data, block, params), self.max_steps, use_xla
            )
        self._compile_validation(context, probability_model, is_eager)

    def has_flip(self, config: TrainingConfig) -> bool:
        """Return whether predictions under `config` average both mirror images."""
        return config.flip != "none" and len(self.inputs.row_shape) == 3

    def get_latency_ms(self, config: TrainingConfig) -> float | None:
        """Return the time of all views of one input on one CPU thread, if it was measured."""
        return self._view_latency_ms and self._view_latency_ms * (1 + self.has_flip(config))

    def warm_up(self) -> None:
        """Call each function, so that its errors and the set-up of its kernels precede the job."""
        self.train_steps(*self._example_call)
        for _ in range(2):  # the second call measures `prediction_seconds`
            self.predict(np.zeros(self._validation_batch_size, int), has_flip=False)

    def copy_initial_weights(self, built_model: BuiltModel) -> None:
        """Start the next jobs from the weights of another build of the same architecture."""
        arrays = self._backend.read_variables(built_model.model.weights)
        self._initial_values.update(
            zip(map(id, self.built_model.model.weights), arrays, strict=True)
        )

    def reset_state(self, seed: int, weights: bytes | None, optimizer: bytes | None) -> bool:
        """Set every variable, so that a job does not depend on the jobs before it.

        Args:
            seed: Seeds the random state, and the weights of a shared model if none are loaded.
            weights: The serialized weights, or None. They are ignored if their shapes do not fit.
            optimizer: The serialized optimizer state. It is ignored likewise, and with `weights`.

        Returns:
            Whether `weights` were loaded.
        """
        model, variables = self.built_model.model, self._step.variables
        rng = np.random.default_rng([seed, 1])
        values = dict(self._initial_values)
        for variable in variables:
            if variable.name == self._step.seed_state.name:
                values[id(variable)] = np.array([rng.integers(MAX_SEED), 0], variable.dtype)
        if loaded_weights := _match_arrays(model.weights, weights):
            values |= loaded_weights | _match_arrays(self._step.update_rule.variables, optimizer)
        elif self.is_shared:
            values |= _draw_weights(self.built_model, rng)
        self._backend.write_variables(variables, [values[id(variable)] for variable in variables])
        return bool(loaded_weights)

    def train_steps(
        self,
        rows: np.ndarray,
        labels: np.ndarray,
        schedule: tuple[float, float, float],
        augmentation: Augmentation,
        params: RuntimeParams,
    ) -> np.ndarray:
        """Train on consecutive batches of `rows` in one call, and return the loss of each step."""
        step_count = len(rows) // self.batch_size
        data, block = self._create_block(rows, labels, schedule, augmentation)
        count, block = self._backend.copy_to_device((np.int32(step_count), block))
        losses = self._backend.copy_to_host(self._run_steps(count, data, block, params))
        return np.array(losses[:step_count])

    def save_state(self, is_final: bool) -> tuple[bytes, bytes | None]:
        """Return the serialized weights and, unless training `is_final`, the optimizer state."""
        rule, weights = self._step.update_rule, self.built_model.model.weights
        rule.finalize_weights()
        arrays = self._backend.read_variables([*weights, *(() if is_final else rule.variables)])
        optimizer = None if is_final else _save_arrays(arrays[len(weights) :])
        return _save_arrays(arrays[: len(weights)]), optimizer

    def predict(self, rows: np.ndarray, has_flip: bool) -> np.ndarray:
        """Return probabilities for `rows`, averaged over both mirror images if `has_flip`."""
        start_time, size = time.monotonic(), self._validation_batch_size
        for target, source in self._weight_copies:
            target.assign(source.value)
        outputs = []
        for first in range(0, len(rows), size):
            data, indices = self.inputs.load_rows(rows[first : first + size], size)
            indices = self._backend.copy_to_device(indices)
            outputs.append([self._forward(data, indices, f) for f in self._flips[: 1 + has_flip]])
            if not self.inputs.is_resident:  # waits, so that only one block is on the device
                outputs[-1] = self._backend.copy_to_host(outputs[-1])
        outputs = self._backend.copy_to_host(outputs)
        padded_count = len(outputs) * size * (1 + has_flip)
        self.prediction_seconds = (time.monotonic() - start_time) / padded_count
        return np.concatenate([np.mean(views, axis=0) for views in outputs])[: len(rows)]

    def estimate_prediction_seconds(self, row_count: int, has_flip: bool) -> float:
        """Return the expected time of `predict`."""
        size = self._validation_batch_size
        return self.prediction_seconds * math.ceil(row_count / size) * size * (1 + has_flip)

    def _create_block(
        self,
        rows: np.ndarray,
        labels: np.ndarray,
        schedule: tuple[float, float, float],
        augmentation: Augmentation,
    ) -> tuple[Tensor, StepBlock]:
        shape = (self.max_steps, self.batch_size)
        data, indices = self.inputs.load_rows(rows, math.prod(shape))
        padded_labels = np.zeros((len(indices), *labels.shape[1:]), "int32")
        padded_labels[: len(labels)] = labels
        return data, StepBlock(
            indices.reshape(shape),
            padded_labels.reshape(*shape, *labels.shape[1:]),
            np.array(schedule, "float32"),
            np.array(augmentation, "float32"),
        )

    def _build_probability_model(self, context: TrainingContext) -> keras.Model:
        """Build the float32 model that best.keras contains, on a copy if training is not."""
        backend, float32_model = self._backend, self.built_model
        self._weight_copies = []
        if any(layer.compute_dtype != "float32" for layer in flatten_layers(float32_model.model)):
            float32_model = inference.build_float32_model(context, self.built_model.params)
            backend.optimize_layers(float32_model.model)
            backend.move_variables(float32_model.model.variables)
            weights = (float32_model.model.weights, self.built_model.model.weights)
            self._weight_copies = list(zip(*weights, strict=True))
        with inference.use_dtype_policy(bfloat16=False):
            model = inference.add_probability_head(context, float32_model, self.inputs.row_shape)
        if float32_model.layout:
            inference.check_portable(model)
        return model

    def _compile_validation(
        self, context: TrainingContext, model: keras.Model, is_eager: bool
    ) -> None:
        backend = self._backend

        def compute_probabilities(data: Tensor, indices: Tensor, is_flipped: Tensor) -> Tensor:
            batch = ops.take(data, indices, axis=0)
            if len(batch.shape) == 4:
                batch = ops.cond(is_flipped, lambda: ops.flip(batch, axis=2), lambda: batch)
            return model(ops.cast(batch, "float32"), training=False)

        row_count = max(int(np.count_nonzero(context.folds == 0)), 1)
        batch_count = math.ceil(row_count / inference.get_batch_size(model))
        self._validation_batch_size = size = math.ceil(row_count / batch_count)
        self._flips = backend.copy_to_device([np.False_, np.True_])
        example_args = (*self.inputs.load_rows(np.zeros(1, int), size), self._flips[0])
        self._forward: Callable[..., Tensor] = compute_probabilities
        if not is_eager:
            self._forward = backend.compile_forward(
                compute_probabilities, model.variables, example_args
            )


def _draw_weights(built_model: BuiltModel, rng: np.random.Generator) -> dict[int, np.ndarray]:
    """Draw a trial's random weights in NumPy, which needs no compilation."""
    samplers = [
        (layer.kernel, draw_glorot_uniform)
        for layer in built_model.model.layers
        if isinstance(getattr(layer, "kernel_initializer", None), keras.initializers.GlorotUniform)
    ]
    return {
        id(variable): draw(rng, tuple(variable.shape)).astype(variable.dtype)
        for variable, draw in (*samplers, *built_model.weight_samplers)
    }


def _save_arrays(arrays: list[np.ndarray]) -> bytes:
    return serialize_arrays({str(index): array for index, array in enumerate(arrays)})


def _match_arrays(variables: Variables, serialized: bytes | None) -> dict[int, np.ndarray]:
    """Return the serialized arrays by variable id, or none unless all shapes and dtypes match."""
    arrays = list(deserialize_arrays(serialized).values()) if serialized else []
    if [(v.shape, v.dtype) for v in variables] != [(a.shape, a.dtype.name) for a in arrays]:
        return {}
    return dict(zip(map(id, variables), arrays, strict=True))
