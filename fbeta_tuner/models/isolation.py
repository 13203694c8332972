"""Keep the jobs of one process from sharing state through a custom model's function.

The function may return layers, a whole model or an optimizer that outlive the call, in a global,
a closure, an attribute or a cache. Training those would carry one trial's weights into the next.
So the function is called twice: whatever both results hold is shared, and is replaced by a copy.
The user's own objects are never trained.
"""

import gc
import random
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import keras

from fbeta_tuner.models import model_copy
from fbeta_tuner.utils import keras_internals

# Each layer's flag before a function first ran, since one candidate may freeze a shared layer.
# It outlives the isolators: every job has its own, but the user's module is imported once.
_initial_trainable_flags: weakref.WeakKeyDictionary[keras.Layer, bool] = weakref.WeakKeyDictionary()


@contextmanager
def use_fixed_seed() -> Iterator[None]:
    """Create the weights that outlive a job from seed 0, so that they are equal in every worker.

    The generators are then reseeded from their earlier state, whatever the block consumed.
    """
    next_seed = random.getrandbits(31)
    keras.utils.set_random_seed(0)
    try:
        yield
    finally:
        keras.utils.set_random_seed(next_seed)


class ModelIsolator:
    """Builds the models of one function. Create it after importing that function's module."""

    def __init__(self) -> None:
        for obj in gc.get_objects():
            if _is_initialized_layer(obj):
                _initial_trainable_flags.setdefault(obj, obj.trainable)
        self._unshared_keys: set[Hashable] = set()

    def build_model(self, build: Callable[[], keras.Model], key: Hashable) -> keras.Model:
        """Return the result of `build`, with a private copy of whatever it shares.

        Args:
            build: Returns a model whose variables all exist.
            key: Equal for calls in which `build` takes the same branches. A key that shared
                nothing is not checked again.
        """
        keras_internals.reserve_layer_names(layer.name for layer in _initial_trainable_flags)
        first_objects: list[object] = []
        with use_fixed_seed():
            if key not in self._unshared_keys:
                first_model = build()
                first_objects = model_copy.get_stateful_objects(first_model)
                _restore_trainable_flags(first_model)
        model = build()
        shared_ids = set(map(id, first_objects))
        shared_ids &= set(map(id, model_copy.get_stateful_objects(model)))
        if not shared_ids:
            self._unshared_keys.add(key)
            return model
        for layer in keras_internals.flatten_layers(model):
            if id(layer) in shared_ids:
                _initial_trainable_flags.setdefault(layer, layer.trainable)
        return model_copy.copy_shared_state(model, shared_ids)


def _restore_trainable_flags(model: keras.Model) -> None:
    layers = [x for x in keras_internals.flatten_layers(model) if x in _initial_trainable_flags]
    model_copy.set_trainable_flags([(x, _initial_trainable_flags[x]) for x in layers])


def _is_initialized_layer(obj: object) -> bool:
    # isinstance would read `__class__`, which runs the code of proxies and lazy modules.
    return issubclass(type(obj), keras.Layer) and hasattr(obj, "trainable") and hasattr(obj, "name")
