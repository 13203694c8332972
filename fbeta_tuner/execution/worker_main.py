"""The program that a worker process runs: read a call, execute it, write the reply.

The first message is the `DeviceInfo`. Each later one is a pair of a value and an exception.
"""

import gc
import importlib
import os
import pickle
import pkgutil
import queue
import re
import sys
import threading
from typing import Any, BinaryIO

from fbeta_tuner.execution.base import CandidateRejectedError, JobFailedError
from fbeta_tuner.models.base import ConstraintViolationError, TrialError
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.utils.error_classification import is_out_of_memory
from fbeta_tuner.utils.errors import InputError, RunError
from fbeta_tuner.utils.keras_import import import_keras

# Keras and TensorFlow import these if they can, which takes a second, and a worker needs none.
UNUSED_MODULES = ("matplotlib", "sklearn", "pandas", "IPython", "scipy.signal")
# Over 30 characters of numbers after a bracket. A shape is shorter.
PRINTED_TENSOR = re.compile(r"\[[-+\d\s.,e\[\]]{30,}")
PRELOADED_MODULES = ("fbeta_tuner.training.trainer", "fbeta_tuner.models.cnn")


def serve_calls(thread_count: int) -> None:
    """Execute the calls that arrive on standard input, until it closes."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the user's code prints must not reach the pipe
    pending: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_read_requests, args=(requests, pending), daemon=True).start()
    reply: Any = _initialize_backend(thread_count)
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        reply = _execute_call(pending.get())


def _read_requests(requests: BinaryIO, pending: queue.Queue[bytes]) -> None:
    """The pipe closes when the coordinator ends, however it ends, and so does this process."""
    try:
        while True:
            pending.put(pickle.load(requests))
    finally:
        os._exit(0)


def import_libraries() -> None:
    """Import Keras and the modules that calls will need, without starting the back end."""
    gc.disable()  # imports create many objects and no garbage
    import_keras(*UNUSED_MODULES)
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _initialize_backend(thread_count: int) -> DeviceInfo:
    import_libraries()
    from fbeta_tuner.training import backends

    backends.configure(thread_count)
    # A user's module may create random weights on import, which must be equal in every worker.
    import_keras().utils.set_random_seed(0)
    return backends.describe_device()


def _execute_call(message: bytes) -> tuple[Any, Exception | None]:
    """Errors are rebuilt from text, since the coordinator may be unable to import their types."""
    try:
        function, args = pickle.loads(message)
        if isinstance(function, str):
            function = pkgutil.resolve_name(function)
        return function(*args), None
    except InputError as error:
        return None, InputError(str(error))
    except Exception as error:
        is_rejection = isinstance(error, ConstraintViolationError)
        return None, (CandidateRejectedError if is_rejection else JobFailedError)(
            _format_error(error), 0.0, getattr(error, "declared_parameters", None)
        )


def _format_error(error: Exception) -> str:
    """Return the reason that the run directory stores, which must hold no pixel values."""
    text = re.sub(r"\x1b\[\d+m", "", str(error))  # Keras colors its messages
    text = PRINTED_TENSOR.sub("[...]", text)
    if isinstance(error, TrialError | RunError):
        return text
    kind = "out of memory" if is_out_of_memory(error) else type(error).__name__
    return f"{kind}: {' '.join(text.split()):.400}"


if __name__ == "__main__":
    serve_calls(thread_count=int(sys.argv[1]))
