"""The private Keras interfaces that the integrations use, and per-instance method overrides.

tests/integrations/test_internals.py checks each one against Keras.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras


@contextmanager
def override_attribute(instance: object, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one instance temporarily, bypassing Keras's attribute tracking."""
    attributes = vars(instance)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(previous)


def find_calling_callback_list() -> keras.callbacks.CallbackList | None:
    """Return the `CallbackList` that is calling a callback, or None in a custom training loop."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname.startswith("CallbackList."):
            return frame.f_locals["self"]
    return None


def get_compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return the objects that `model` was compiled with, which need not be serializable."""
    return dict(model._compile_config.config)
