"""The built-in optimizers.

They compute the same updates as Keras's, which take weight decay and momentum as Python constants
and so would need a new compilation for each trial.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.training.muon import compute_muon_update

SLOT_COUNTS = {"muon": 1, "adamw": 2, "adam": 2, "sgd": 1, "rmsprop": 1}
ADAM_BETA_1 = 0.9
ADAM_BETA_2 = {"adamw": 0.99, "adam": 0.999}
RMSPROP_RHO = 0.9
EPSILON = 1e-7
MIN_MUON_WIDTH = 16
# Smaller variables are concatenated and updated together, which takes far fewer operations.
MAX_CONCATENATED_SIZE = 16_384


@dataclass(frozen=True)
class _Group:
    """Variables that are updated as one tensor."""

    method: str
    scale: float
    has_decay: bool
    indices: list[int]
    slots: list[keras.Variable]


class Optimizer:
    """Updates variables with hyperparameters that are tensors. Weight decay is decoupled.

    Args:
        name: A key of `SLOT_COUNTS`. Under "muon", vectors, narrow matrices and the output layer
            use "adamw".
        trainable: The variables to update.
        scales: Pairs of a variable and the factor on its learning rate.
        dtype: The precision of Muon's orthogonalization.
        undecayed: The variables without weight decay. Under "muon", they use "adamw".

    Attributes:
        variables: The state, which is initially zero: the step count, then each group's slots.
    """

    def __init__(
        self,
        name: str,
        trainable: Sequence[keras.Variable],
        scales: Sequence[tuple[keras.Variable, float]] = (),
        dtype: str = "float32",
        undecayed: Sequence[keras.Variable] = (),
    ) -> None:
        self._trainable, self._dtype = trainable, dtype
        scale_by_id = {id(variable): scale for variable, scale in scales}
        undecayed_ids = set(map(id, undecayed))
        has_decay = [id(variable) not in undecayed_ids for variable in trainable]
        matrices = [
            i for i, variable in enumerate(trainable) if variable.ndim >= 2 and has_decay[i]
        ]
        grouped = defaultdict(list)
        for index, variable in enumerate(trainable):
            is_hidden_matrix = index in matrices[:-1] and variable.shape[-1] >= MIN_MUON_WIDTH
            method = "adamw" if name == "muon" and not is_hidden_matrix else name
            is_separate = method == "muon" or math.prod(variable.shape) > MAX_CONCATENATED_SIZE
            scale = scale_by_id.get(id(variable), 1.0)
            grouped[method, scale, has_decay[index], index if is_separate else None].append(index)
        self._groups = []
        for (method, scale, is_decayed, _), indices in grouped.items():
            size = sum(math.prod(trainable[index].shape) for index in indices)
            shape = trainable[indices[0]].shape if len(indices) == 1 else (size,)
            slots = [_create_slot(shape) for _ in range(SLOT_COUNTS[method])]
            self._groups.append(_Group(method, scale, is_decayed, indices, slots))
        self._step_count = _create_slot(())
        self.variables = [self._step_count, *(s for group in self._groups for s in group.slots)]

    def apply_gradients(
        self,
        gradients: Sequence[Tensor],
        learning_rate: Tensor,
        weight_decay: Tensor,
        momentum: Tensor,
    ) -> None:
        """Update each variable by its gradient. Only "sgd" uses `momentum`."""
        step_count = self._step_count.assign(self._step_count.value + 1)
        for group in self._groups:
            variables = [self._trainable[index] for index in group.indices]
            gradient = _concatenate([ops.cast(gradients[i], "float32") for i in group.indices])
            rate = learning_rate * group.scale
            change = self._compute_change(group, gradient, rate, momentum, step_count)
            values = _concatenate([ops.cast(variable.value, "float32") for variable in variables])
            values = (values * (1 - rate * weight_decay) if group.has_decay else values) - change
            for variable, value in zip(variables, _split(values, variables), strict=True):
                variable.assign(variable.constraint(value) if variable.constraint else value)

    def _compute_change(
        self, group: _Group, gradient: Tensor, rate: Tensor, momentum: Tensor, step_count: Tensor
    ) -> Tensor:
        """Update the slots of `group`, and return what to subtract from its variables."""
        slot = group.slots[0]
        if group.method == "muon":
            update, velocity = compute_muon_update(gradient, slot.value, self._dtype)
            slot.assign(velocity)
            return update * rate
        if group.method == "sgd":
            return slot.assign(slot.value * momentum + gradient * rate)
        if group.method == "rmsprop":
            square = _update_average(slot, gradient * gradient, RMSPROP_RHO)
            return gradient * rate * ops.rsqrt(square + EPSILON)
        beta_2 = ADAM_BETA_2[group.method]
        mean = _update_average(slot, gradient, ADAM_BETA_1)
        square = _update_average(group.slots[1], gradient * gradient, beta_2)
        correction = ops.sqrt(1 - beta_2**step_count) / (1 - ADAM_BETA_1**step_count)
        return mean * (rate * correction) / (ops.sqrt(square) + EPSILON)


def _create_slot(shape: tuple[int, ...]) -> keras.Variable:
    return keras.Variable(np.zeros(shape, "float32"), trainable=False, autocast=False)


def _update_average(average: keras.Variable, value: Tensor, decay: float) -> Tensor:
    return average.assign(average.value * decay + value * (1 - decay))


def _concatenate(tensors: list[Tensor]) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    return ops.concatenate([ops.reshape(tensor, (-1,)) for tensor in tensors])


def _split(values: Tensor, variables: list[keras.Variable]) -> list[Tensor]:
    """Invert `_concatenate`."""
    if len(variables) == 1:
        return [values]
    ends = np.cumsum([math.prod(variable.shape) for variable in variables]).tolist()
    return [
        ops.reshape(values[start:end], variable.shape)
        for variable, start, end in zip(variables, [0, *ends], ends, strict=False)
    ]
