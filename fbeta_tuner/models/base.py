"""The interface between the search and a kind of model. Only building a model imports Keras."""

import abc
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.records import DeviceInfo, TrainingLength
from fbeta_tuner.spaces.builtin import TRAINING
from fbeta_tuner.spaces.parameters import Choice, Parameter, Params, Range, Space

# The trainer passes these to the compiled step as tensors, so they are in no compile key.
TENSOR_PARAMS = frozenset(TRAINING) - {"optimizer", "batch_size"} | {"dropout", "mix", "sparsity"}

type WeightSampler = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class BuiltModel:
    """A Keras model, with the format of its inputs and outputs.

    Attributes:
        model: The `keras.Model`. Its output has shape (N, class_count), or (N, members,
            class_count) for an ensemble whose members each get their own loss.
        params: The hyperparameters that the model used.
        declared: The parameters that a build(hp) function declared.
        adapt_inputs: Converts a float32 batch of stored inputs to what a custom model takes, with
            `keras.ops` alone. None for built-in models.
        outputs: "logits" or "probabilities".
        columns: The output width, if it may be 1 for two classes.
        layout: The shape in which a custom model takes one input. None for built-in models.
        learning_rate_scales: Pairs of a variable and the factor on its learning rate and weight
            decay. Other variables have the factor 1.
        dropout_layers: The stock `Dropout` layers whose rate is the `dropout` parameter. Training
            replaces their rate with a tensor, so they must be present even if the rate is 0.
        static_params: For a factory without a compile key, the parameters that determined the
            graph, the loss and the optimizer. None stands for all of `params`.
        weight_samplers: Pairs of a variable and the function that draws its value for each trial.
        undecayed_variables: Scales and biases, which get no weight decay and no Muon update.
        sparse_variables: Variables under an L1 penalty whose factor is the `sparsity` parameter.
        own_learning_rate: The rate of a compiled model's optimizer, unless `learning_rate` is a
            parameter that its function did not read, which then replaces it.
        prefers_xla: Whether XLA runs the model faster on a CPU, as it does small dense networks.
    """

    model: Any
    params: Params
    declared: dict[str, Parameter] = field(default_factory=dict)
    adapt_inputs: Callable[[Any], Any] | None = None
    outputs: str = "logits"
    columns: int | None = None
    layout: tuple[int, ...] | None = None
    learning_rate_scales: Sequence[tuple[Any, float]] = ()
    dropout_layers: Sequence[Any] = ()
    static_params: Params | None = None
    weight_samplers: Sequence[tuple[Any, WeightSampler]] = ()
    undecayed_variables: Sequence[Any] = ()
    sparse_variables: Sequence[Any] = ()
    own_learning_rate: float | None = None
    prefers_xla: bool = False


DeclaredParameters = tuple[Params, dict[str, Parameter]]


@contextmanager
def attach_declared_params(get_declared: Callable[[], DeclaredParameters]) -> Iterator[None]:
    """Store the parameters used and declared so far in the `declared_parameters` of any error.

    A build(hp) function whose defaults fail would otherwise never reveal its search space.
    """
    try:
        yield
    except Exception as error:
        vars(error).setdefault("declared_parameters", get_declared())
        raise


class TrialError(Exception):
    """This candidate failed, but others may succeed."""


class DivergenceError(TrialError):
    """The candidate's loss or predictions are not finite."""


class ConstraintViolationError(TrialError):
    """The candidate exceeds a limit of the search, such as `search.max_parameters`.

    Attributes:
        excess_ratio: The measured value divided by the limit.
    """

    def __init__(self, message: str, excess_ratio: float = 1.0) -> None:
        super().__init__(message)
        self.excess_ratio = excess_ratio


class ModelFactory(abc.ABC):
    """Defines a search space, and builds the model for each point in it."""

    @property
    @abc.abstractmethod
    def signature(self) -> str:
        """A string that changes whenever the model's definition does."""

    @abc.abstractmethod
    def get_search_space(
        self, profile: DatasetProfile, seconds: float | None, device: DeviceInfo
    ) -> dict[str, Parameter]:
        """Return the parameters by name.

        So that a run can be extended, domains depend only on `profile` and `device.kind`.
        Defaults may also depend on the time budget `seconds` and, unless it is None, on
        `device.flops`.
        """

    @abc.abstractmethod
    def build_model(self, params: Params, profile: DatasetProfile) -> BuiltModel:
        """Build an untrained model under the current dtype policy."""

    def get_static_params(self, params: Params) -> Params | None:
        """Return the subset of `params` that changes the compiled function.

        The other parameters must be in `TENSOR_PARAMS`. A worker builds such a model once. For
        each trial it redraws `BuiltModel.weight_samplers` and the Glorot-uniform kernels of the
        model's top-level layers from the trial's seed, and restores every other weight, such as
        those of a nested backbone.

        Returns:
            The static parameters, or None to build the model again for each trial. It then
            shares a compiled function with models of equal `BuiltModel.static_params`.
        """
        return None

    def get_compile_key(self, params: Params) -> str | None:
        """Return a key that is equal for candidates that share one compiled function."""
        static_params = self.get_static_params(params)
        return None if static_params is None else json.dumps(static_params, sort_keys=True)

    def register_custom_objects(self) -> None:  # noqa: B027
        """Register any custom layers with Keras, so that a saved model can be loaded."""

    def get_minimal_params(self) -> Params:
        """Return the overrides of the defaults that give the fewest weights."""
        return {}

    def get_initial_params(self, profile: DatasetProfile, space: Space) -> list[Params]:
        """Return the overrides of the defaults that the search tries first."""
        return []

    def get_training_length(self, params: Params, profile: DatasetProfile) -> TrainingLength | None:
        """Return the length at which the candidate is fully trained.

        A factory for which longer training is better returns None, for all `params`.
        """
        return None

    def uses_features(self, params: Params) -> bool:
        """Return whether the candidate takes the backbone's features instead of pixels."""
        return False

    def build_backbone(self, profile: DatasetProfile) -> Any:
        """Build the frozen Keras model from pixels to features."""
        raise NotImplementedError


def remove_tensor_params(params: Params) -> Params:
    """Return `params` without those that the compiled step takes as tensors."""
    return {name: value for name, value in params.items() if name not in TENSOR_PARAMS}


def draw_glorot_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return a kernel whose last two axes are its inputs and its outputs."""
    *window, fan_in, fan_out = shape
    limit = math.sqrt(6 / (math.prod(window) * (fan_in + fan_out)))
    return (rng.random(shape, "float32") - 0.5) * (2 * limit)


def create_choice(*values: Any, default: Any, **when: Any) -> Parameter:
    """Return a categorical parameter. `when` maps a parent's name to its activating values."""
    return Parameter(Choice(values), {k: Choice(v) for k, v in when.items()}, default)


def create_range(
    low: float, high: float, default: float, log: bool = False, **when: Any
) -> Parameter:
    """Return a real parameter. `when` maps a parent's name to its activating values."""
    return Parameter(Range(low, high, log), {k: Choice(v) for k, v in when.items()}, default)


def get_balance_space(profile: DatasetProfile) -> dict[str, Parameter]:
    """Return the class-balancing parameters, which are fixed to "none" for balanced classes."""
    methods = ("logit", "weights", "resample")
    if max(profile.class_counts) < 2 * min(profile.class_counts):
        balance = create_choice("none", default="none")
    else:
        balance = create_choice("none", *methods, default="logit")
    return {"balance": balance, "balance_power": create_range(0.2, 1.0, 0.5, balance=methods)}
