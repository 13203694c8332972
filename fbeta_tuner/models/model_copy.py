"""Copy the parts of a built Keras model that it shares with other objects.

`keras.models.clone_model` alone cannot: it recreates a layer from its config, so a layer class
that takes a shared base in its constructor, or reads it from a global, shares that base again.
"""

import copy
import functools
import types
from collections.abc import Collection
from typing import Any

import keras

from fbeta_tuner.utils import keras_internals


def get_stateful_objects(model: keras.Model) -> list[object]:
    """Return the layers, variables and optimizer of `model`: all that training may modify."""
    optimizers = [model.optimizer] if getattr(model, "optimizer", None) else []
    return [*keras_internals.flatten_layers(model), *model.variables, *optimizers]


def copy_shared_state(model: keras.Model, shared_ids: Collection[int]) -> keras.Model:
    """Return a model equal to `model` that holds none of the objects in `shared_ids`.

    Args:
        model: A built model. The result takes over its unshared layers.
        shared_ids: The `id` of each layer, variable or optimizer to replace with a copy.

    Returns:
        A model with the same class, weights, weight order and trainable flags. If `model` is
        compiled, so is the result, with the same loss, an unbuilt optimizer and no metrics.
    """
    result = _Copier(shared_ids).copy_value(model)
    if model.compiled:
        keras_internals.copy_compilation(model, result)
    return result


class _Copier:
    """Replaces shared objects, and every layer or container that refers to one, once each."""

    def __init__(self, shared_ids: Collection[int]) -> None:
        self._shared_ids = shared_ids
        self._copies: dict[int, Any] = {}

    def copy_value(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        match value:
            case keras.Layer() if self._holds_shared_state(value):
                is_graph = isinstance(value, keras.Function | keras.Sequential)
                return self._copy_graph(value) if is_graph else self._copy_layer(value)
            case keras.Variable() if id(value) in self._shared_ids:
                return self._register(value, keras_internals.copy_variable(value))
            case keras.random.SeedGenerator() if id(value.state) in self._shared_ids:
                generator = self._register(value, copy.copy(value))
                generator.state = self.copy_value(value.state)
                return generator
            case list() | tuple() | dict():
                return self._copy_container(value)
            case types.MethodType():
                return types.MethodType(value.__func__, self.copy_value(value.__self__))
            case functools.partial():
                function, args, keywords = self.copy_value((value.func, value.args, value.keywords))
                return functools.partial(function, *args, **keywords)
            case types.FunctionType() if value.__closure__:
                return self._copy_closure(value)
        return value

    def _register(self, original: object, replacement: Any) -> Any:
        self._copies[id(original)] = replacement
        return replacement

    def _holds_shared_state(self, layer: keras.Layer) -> bool:
        parts = [*keras_internals.flatten_layers(layer), *layer.variables]
        return any(id(part) in self._shared_ids for part in parts)

    def _copy_layer(self, layer: keras.Layer) -> keras.Layer:
        result = self._register(layer, keras_internals.allocate_layer(layer))
        keras_internals.copy_layer_state(layer, result, self.copy_value)
        return result

    def _copy_graph(self, model: keras.Model) -> keras.Model:
        # clone_model would recompile from a config, which fails for a loss that is a lambda.
        was_compiled, model.compiled = model.compiled, False
        try:
            result = keras.models.clone_model(model, clone_function=self.copy_value)
        finally:
            model.compiled = was_compiled
        self._register(model, result)
        object.__setattr__(result, "__class__", type(model))  # a subclass may override train_step
        for name, value in keras_internals.get_layer_attributes(model).items():
            if name not in vars(result):
                setattr(result, name, self.copy_value(value))
        if not model.trainable:
            flags = get_trainable_flags(result)[1:]
            result.trainable = False
            set_trainable_flags(flags)
        return result

    def _copy_container(self, container: Any) -> Any:
        if isinstance(container, dict):
            return {key: self.copy_value(value) for key, value in container.items()}
        items = [self.copy_value(item) for item in container]
        if isinstance(container, list):
            return items
        return container._make(items) if hasattr(container, "_make") else tuple(items)

    def _copy_closure(self, function: types.FunctionType) -> types.FunctionType:
        """Rebind a closure such as `lambda x: self.dense(x)` to the copied layers."""
        cells = tuple(
            types.CellType(self.copy_value(cell.cell_contents))
            if cell != types.CellType() and isinstance(cell.cell_contents, keras.Layer)
            else cell
            for cell in function.__closure__ or ()
        )
        if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
            return function
        result = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, cells
        )
        result.__kwdefaults__ = function.__kwdefaults__
        return result


def get_trainable_flags(layer: keras.Layer) -> list[tuple[Any, bool]]:
    """Return each layer and weight in `layer` with its `trainable` flag, parents first."""
    parts = [*keras_internals.flatten_layers(layer), *layer.weights]
    return [(part, part.trainable) for part in parts]


def set_trainable_flags(flags: list[tuple[Any, bool]]) -> None:
    """Restore the result of `get_trainable_flags`. A layer's flag propagates to its children."""
    for part, is_trainable in flags:
        if part.trainable != is_trainable:
            part.trainable = is_trainable
