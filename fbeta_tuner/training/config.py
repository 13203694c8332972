"""How a candidate is trained: its optimizer, schedule, loss and class balancing."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.base import BuiltModel
from fbeta_tuner.tasks.base import LossParams, Task, Tensor
from fbeta_tuner.training.augmentation import Augmentation
from fbeta_tuner.utils.errors import InputError

MAX_DROPOUT = 0.99


class RuntimeParams(NamedTuple):
    """The hyperparameters that the compiled step takes as float32 tensors."""

    learning_rate: Tensor
    is_constant_schedule: Tensor
    weight_decay: Tensor
    momentum: Tensor
    dropout: Tensor
    sparsity: Tensor
    loss: LossParams


@dataclass(frozen=True)
class TrainingConfig:
    """The training parameters. The defaults apply where a search space does not have them."""

    batch_size: int
    optimizer: str = "adamw"
    learning_rate: float = 3e-3
    momentum: float = 0.9
    weight_decay: float = 0.01
    schedule: str = "linear"
    dropout: float = 0.0
    sparsity: float = 0.0
    smoothing: float = 0.0
    balance: str = "none"
    balance_power: float = 0.5
    shift: float = 0.0
    rotation: float = 0.0
    zoom: float = 0.0
    contrast: float = 0.0
    erase: float = 0.0
    mix: float = 0.0
    flip: str = "none"

    @classmethod
    def from_params(cls, built_model: BuiltModel, profile: DatasetProfile) -> "TrainingConfig":
        """Read the parameters of `built_model`.

        A build(hp) function applies those that it declares itself, except `batch_size`.

        Raises:
            InputError: If the parameters need a loss that a compiled model does not have.
        """
        names = {field.name for field in fields(cls)} - (set(built_model.declared) - {"batch_size"})
        if built_model.layout:  # a custom model may give these names any meaning
            names -= {"dropout", "mix", "sparsity"}
        values = {name: value for name, value in built_model.params.items() if name in names}
        if values.get("balance") == "logit" and built_model.model.compiled:
            raise InputError(
                "space.balance: a compiled model keeps its loss, so 'logit' cannot be applied. "
                "Use 'weights' or 'resample'."
            )
        if built_model.own_learning_rate is not None:
            values["learning_rate"] = built_model.own_learning_rate
        return cls(**{"batch_size": profile.batch_size, **values})

    @property
    def augmentation(self) -> Augmentation:
        magnitudes = (self.shift, self.rotation, self.zoom, self.contrast, self.erase)
        flips = (0.5 * (self.flip != "none"), 0.5 * (self.flip == "both"))
        return Augmentation(*magnitudes, self.mix, *flips)

    def compute_sampling_rates(self, task: Task, labels: np.ndarray) -> np.ndarray:
        """Return the expected number of times that each training row occurs in an epoch."""
        if self.balance == "resample":
            return task.compute_sampling_rates(labels, self.balance_power)
        return np.ones(len(labels))

    def create_runtime_params(self, task: Task, labels: np.ndarray) -> RuntimeParams:
        """Return the step's hyperparameters as float32 arrays, for the training rows' `labels`."""
        return RuntimeParams(
            np.float32(self.learning_rate),
            np.float32(self.schedule == "constant"),
            np.float32(self.weight_decay),
            np.float32(self.momentum),
            np.float32(min(self.dropout, MAX_DROPOUT)),
            np.float32(self.sparsity),
            task.create_loss_params(labels, self.smoothing, self.balance, self.balance_power),
        )
