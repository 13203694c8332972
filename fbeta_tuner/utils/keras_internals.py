"""Every use of a private Keras interface. tests/utils/test_keras_internals.py checks each one.

Importing this module does not import Keras.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import keras

# The functions, by module and qualified name, that reject an unknown keyword or identifier.
_NAME_VALIDATORS = frozenset(
    {
        ("keras.src.layers.layer", "Layer.__init__"),
        ("keras.src.optimizers.base_optimizer", "BaseOptimizer.__init__"),
        ("keras.src.backend.common.standardization", "standardize_data_format"),
        ("keras.src.backend.config", "standardize_data_format"),
        ("keras.src.utils.argument_validation", "standardize_padding"),
        ("keras.src.utils.argument_validation", "validate_string_arg"),
        ("keras.src.activations", "get"),
        ("keras.src.constraints", "get"),
        ("keras.src.dtype_policies", "get"),
        ("keras.src.initializers", "get"),
        ("keras.src.losses", "get"),
        ("keras.src.metrics", "get"),
        ("keras.src.optimizers", "get"),
        ("keras.src.regularizers", "get"),
    }
)

# A layer lists what it owns in attributes with these names, after an underscore.
_TRACKED_STORES = ("trainable_variables", "non_trainable_variables", "layers", "seed_generators")
# Attributes that tie a layer to its own identity, call history or compilation.
_UNCOPIED_ATTRIBUTES = frozenset(
    {f"_{name}" for name in _TRACKED_STORES}
    | {"build", "_tracker", "_tracked", "_metrics", "_inbound_nodes", "_outbound_nodes"}
    | {"_losses", "_loss_ids", "_losses_override", "_modules", "_parameters", "_torch_params"}
    | {"compiled", "optimizer", "_compile_loss", "_compile_metrics", "_compile_config"}
    | {"_loss_tracker"}
    | {"_compiled_trainable_state", "train_function", "test_function", "predict_function"}
)


def flatten_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Return `layer` and every layer nested in it, at any depth, once each."""
    return list(layer._flatten_layers())


def get_source_operation(tensor: keras.KerasTensor) -> keras.Operation:
    """Return the layer or operation whose output is the symbolic `tensor`."""
    return tensor._keras_history.operation


def allocate_layer(layer: keras.Layer) -> keras.Layer:
    """Return an empty instance of the class of `layer`, without running that class's `__init__`."""
    import keras

    layer_class: Any = type(layer)
    empty_layer = layer_class.__new__(layer_class)
    base_class = keras.Model if isinstance(layer, keras.Model) else keras.Layer
    base_class.__init__(empty_layer, name=layer.name)
    return empty_layer


def copy_layer_state(
    source: keras.Layer, target: keras.Layer, convert: Callable[[Any], Any]
) -> None:
    """Give `target`, from `allocate_layer`, the variables, sublayers and attributes of `source`.

    Every value passes through `convert`. Weights keep their order. Compilation is not copied.
    """
    for store_name in _TRACKED_STORES:
        for value in getattr(source, f"_{store_name}"):
            target._tracker.add_to_store(store_name, convert(value))
    for name, value in get_layer_attributes(source).items():
        setattr(target, name, convert(value))


def get_layer_attributes(layer: keras.Layer) -> dict[str, Any]:
    """Return the instance attributes of `layer` that a copy of it needs."""
    return {
        name: value
        for name, value in vars(layer).items()
        if name not in _UNCOPIED_ATTRIBUTES and not name.startswith("_self_")  # TensorFlow's
    }


def copy_variable(variable: keras.Variable) -> keras.Variable:
    """Return an independent variable with the same value, path and settings."""
    import keras

    copy = keras.Variable(
        keras.ops.convert_to_numpy(variable).copy(),
        dtype=variable.dtype,
        trainable=variable.trainable,
        autocast=variable._autocast,
        aggregation=variable.aggregation,
        name=variable.name,
    )
    copy._path = variable.path
    copy.regularizer, copy.constraint = variable.regularizer, variable.constraint
    return copy


def copy_compilation(source: keras.Model, target: keras.Model) -> None:
    """Compile `target` with the loss of `source`, a copy of its optimizer, and no metrics."""
    import keras

    options = source._compile_config.config | {"metrics": None, "weighted_metrics": None}
    options["optimizer"] = source.optimizer and _copy_optimizer(source.optimizer)
    keras.Model.compile(target, **options)  # an override may take other arguments


def _copy_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return an unbuilt optimizer with the same settings, schedule and weight-decay exclusions."""
    import keras

    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return _copy_optimizer(optimizer.inner_optimizer)  # compile wraps it again
    learning_rate = optimizer._learning_rate
    has_schedule = not isinstance(learning_rate, keras.Variable)
    if has_schedule:  # it need not be serializable, so it bypasses the config
        vars(optimizer)["_learning_rate"] = keras.Variable(0.0)
    try:
        copy = type(optimizer).from_config(optimizer.get_config())
    finally:
        vars(optimizer)["_learning_rate"] = learning_rate
    if has_schedule:
        copy.learning_rate = learning_rate
    copy._exclude_from_weight_decay_pattern = getattr(
        optimizer, "_exclude_from_weight_decay_pattern", None
    )
    return copy


def reserve_layer_names(names: Iterable[str]) -> None:
    """Keep Keras from generating `names` again, as it would after `clear_session`."""
    from keras.src.backend.common.global_state import get_global_attribute

    counts = get_global_attribute("object_name_uids", collections.defaultdict(int), True)
    for name in names:
        prefix, _, suffix = name.rpartition("_")
        prefix, index = (prefix, int(suffix)) if suffix.isdecimal() else (name, 0)
        counts[prefix] = max(counts[prefix], index + 1)


def is_name_validator(frame: FrameType) -> bool:
    """Return whether `frame` runs Keras's check of keyword names or of a string identifier."""
    return (frame.f_globals.get("__name__"), frame.f_code.co_qualname) in _NAME_VALIDATORS


def is_backend_frame(frame: FrameType) -> bool:
    """Return whether `frame` belongs to a back end, or to Keras's wrappers of its operations."""
    module_name = f"{frame.f_globals.get('__name__')}."
    backends = ("jax.", "tensorflow.", "torch.")
    return module_name.removeprefix("keras.src.backend.").startswith(backends)
