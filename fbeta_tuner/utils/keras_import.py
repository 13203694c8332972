"""Imports Keras without TensorFlow's start-up messages, and without unused libraries."""

import importlib.util
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BACKENDS = ("tensorflow", "jax", "torch")


def import_keras(*unused_modules: str) -> Any:
    """Import Keras under its configured back end or, if that is missing, an installed one.

    Args:
        unused_modules: Optional dependencies to hide during the import, because Keras and
            TensorFlow import them if they can.

    Returns:
        The `keras` module.
    """
    if "keras" not in sys.modules:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        if _select_backend() == "tensorflow":
            unused_modules += ("jax",)
        with _discard_stderr(), _hide_modules(unused_modules):
            import keras
    import keras

    return keras


def _select_backend() -> str:
    """Return the back end's name, and set KERAS_BACKEND if Keras's default is not installed."""
    if name := os.environ.get("KERAS_BACKEND"):
        return name
    path = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    try:
        name = json.loads(path.read_bytes()).get("backend", BACKENDS[0])
    except (OSError, ValueError):  # Keras also uses its default then
        name = BACKENDS[0]
    installed = next(filter(importlib.util.find_spec, (name, *BACKENDS)), name)
    if installed != name:
        os.environ["KERAS_BACKEND"] = installed
    return installed


@contextmanager
def _hide_modules(names: Sequence[str]) -> Iterator[None]:
    hidden: dict[str, Any] = {name: None for name in names if name not in sys.modules}
    sys.modules.update(hidden)
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def _discard_stderr() -> Iterator[None]:
    """Redirect the descriptor, since C++ code logs before any log level is read."""
    original = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
