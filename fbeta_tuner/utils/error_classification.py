"""Classify an exception from building or training a model, by its type and its origin.

The origin is read from the traceback, so Keras's traceback filtering must be off.
`translate_user_errors` turns it off; `keras.backend.clear_session` turns it back on.
"""

import enum
import errno
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from fbeta_tuner.utils import keras_internals
from fbeta_tuner.utils.errors import InputError

_PROGRAMMING_ERRORS = (
    AttributeError,
    FileNotFoundError,
    ImportError,
    IsADirectoryError,
    NameError,
    NotADirectoryError,
    PermissionError,
    RecursionError,
    SyntaxError,
    "keras_tuner.errors:FatalError",
)
_MEMORY_ERRORS = (MemoryError, "tensorflow.errors:ResourceExhaustedError", "torch:OutOfMemoryError")
_ENVIRONMENT_ERRORS = (
    OSError,
    "jax.errors:JaxRuntimeError",
    "tensorflow.errors:InternalError",
    "tensorflow.errors:UnavailableError",
    "tensorflow.errors:UnknownError",
    "torch:AcceleratorError",
)
_HIDDEN_PACKAGES = {
    "contextlib",
    "fbeta_tuner",
    "jax",
    "keras",
    "keras_tuner",
    "tensorflow",
    "torch",
}


class ErrorKind(enum.Enum):
    """The cause of a failed job."""

    USER_CODE = "programming error"  # would fail every trial, so it stops the run
    CANDIDATE = "candidate failure"  # these parameters fail, and others may not
    OUT_OF_MEMORY = "out of memory"
    ENVIRONMENT = "environment failure"  # a device, driver, disk or network


def classify_error(error: BaseException) -> ErrorKind:
    """Return the cause of an exception that was raised while a custom model was built or run.

    An exception that matches no rule, such as a `ValueError` from shape inference, is a
    candidate failure: it is recorded with its message, and the search continues.
    """
    if is_out_of_memory(error):
        return ErrorKind.OUT_OF_MEMORY
    if isinstance(error, InputError):
        return ErrorKind.USER_CODE
    error = _unwrap_error(error)
    if _is_instance(error, _PROGRAMMING_ERRORS):
        return ErrorKind.USER_CODE
    if _is_instance(error, _ENVIRONMENT_ERRORS):
        return ErrorKind.ENVIRONMENT
    frames = _get_frames(error)
    if isinstance(error, TypeError | LookupError):
        # JAX reports incompatible shapes as a TypeError, and an index out of range is a shape too.
        is_backend_error = frames and keras_internals.is_backend_frame(frames[-1])
        return ErrorKind.CANDIDATE if is_backend_error else ErrorKind.USER_CODE
    # Keras raises ValueError for a misspelt name as for a shape mismatch.
    if isinstance(error, ValueError) and (
        any(map(keras_internals.is_name_validator, frames))
        or (frames and _get_package(frames[-1]) == "keras_tuner")
    ):
        return ErrorKind.USER_CODE
    return ErrorKind.CANDIDATE


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or its explicit cause, reports exhausted host or device memory."""
    original = _unwrap_error(error)
    return (
        _is_instance(original, _MEMORY_ERRORS)
        or (isinstance(original, OSError) and original.errno == errno.ENOMEM)
        or (
            _is_instance(original, ("jax.errors:JaxRuntimeError",))
            and getattr(original, "error_code_string", None) == "RESOURCE_EXHAUSTED"
        )
        or (original.__cause__ is not None and is_out_of_memory(original.__cause__))
    )


def raise_if_user_error(error: Exception) -> None:
    """Raise `InputError`, with the user's frames of the traceback, for a programming error.

    Call it only for an exception from a custom model. It returns for any other kind of error.
    """
    if isinstance(error, InputError):
        raise error
    if classify_error(error) is not ErrorKind.USER_CODE:
        return
    frames = traceback.StackSummary.extract(
        (frame, line_number)
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if _get_package(frame) not in _HIDDEN_PACKAGES
    )
    text = "".join([*frames.format(), *traceback.format_exception_only(error)]).rstrip()
    raise InputError(f"model: its code raised an exception:\n{text}") from None


@contextmanager
def translate_user_errors() -> Iterator[None]:
    """Run a custom model's code, and raise its programming errors as `InputError`.

    Other exceptions propagate unchanged. This imports Keras.
    """
    import keras

    was_filtering = keras.config.is_traceback_filtering_enabled()
    keras.config.disable_traceback_filtering()
    try:
        yield
    except Exception as error:
        raise_if_user_error(error)
        raise
    finally:
        if was_filtering:
            keras.config.enable_traceback_filtering()


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the original of an exception that Keras recreated with a longer message.

    The copy has the original's type and innermost frame, but loses attributes such as `errno`.
    """
    while (
        error.__context__ is not None
        and isinstance(error, type(error.__context__) | RuntimeError)
        and _get_frames(error)[-1:] == _get_frames(error.__context__)[-1:]
    ):
        error = error.__context__
    return error


def _is_instance(error: BaseException, types: tuple[type | str, ...]) -> bool:
    """Check against types, or "module:name" references that count only if already imported."""
    for error_type in types:
        if isinstance(error_type, str):
            module_name, name = error_type.split(":")
            package_name, _, submodule_name = module_name.partition(".")
            module = sys.modules.get(package_name)
            resolved = getattr(getattr(module, submodule_name, module), name, ())
        else:
            resolved = error_type
        if isinstance(error, resolved):
            return True
    return False


def _get_frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _get_package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
